"""Products for Blackwell, whose tensor cores take FP8 and FP4 codes and their scales as they are.

On Hopper, Triton turns the same source into bfloat16 products. That is slow, but it lets that chip
check everything except the instruction itself.
"""
