"""Kernels for DeepSeek-V4.1: FP8 and FP4 products, sparse attention, and the residual streams.

Hopper's tensor cores cannot apply a scale to each run of 32 values, and their FP8 sums are short
of bits. Every quantised value of this model is exact in bfloat16, though. So weights and caches
stay packed in memory, are widened in registers, and are multiplied as bfloat16.

No sum's order depends on the batch, so these kernels are invariant in every mode.
"""
