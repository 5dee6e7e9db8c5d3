"""Triton kernels, each beside the function that launches it.

The order of every sum is fixed by the weights' shape and by absolute key positions, so a token's
bits do not depend on its batch. The one exception, split attention, is off in invariant mode.
"""
