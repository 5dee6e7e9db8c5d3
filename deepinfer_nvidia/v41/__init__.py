"""Kernels for DeepSeek-V4.1: FP8 and FP4 products, sparse attention, and the residual streams.

Weights and caches stay packed in memory. Every quantised value of this model is exact in bfloat16,
and these kernels widen them to that in registers. Hopper's products are in `csrc`, in FP8.

No sum's order depends on the batch, so these kernels are invariant in every mode.
"""
