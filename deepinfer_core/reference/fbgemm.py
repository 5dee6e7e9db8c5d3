"""Float32 products on the CPU, with weights that are kept in half the bytes.

A decode step takes as long as reading the weights. Checkpoints store them in 16 bits, so float16
can hold them, and FBGEMM widens them in registers. Inputs, sums and results stay float32.
"""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Layer, Target, Weight
from deepinfer_core.reference import onednn

# float16 rounds a bfloat16 that is below 2 ** -17. This is less than a float32 sum loses anyway.
MAX_RELATIVE_ERROR = 2**-22
ROWS_AT_ONCE = 128


def why_unsupported(target: Target) -> str | None:
    present = hasattr(torch.ops.quantized, "linear_prepack_fp16")
    if not present or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return "this build of PyTorch has no FBGEMM for this CPU"
    return onednn.why_unsupported(target)


class FbgemmGemm(onednn.OneDnnGemm):
    """A weight that float16 cannot hold is left to oneDNN."""

    def linear(
        self, weight: Weight, *, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Layer:
        if weight.format != "plain" or not _fits_float16(weight.data):
            return super().linear(weight, bias=bias, out_dtype=out_dtype)
        # PyTorch gives no access to the packed copy, so new weights replace the operation. The CPU
        # has no graphs that could refer to the old one.
        packed = torch.ops.quantized.linear_prepack_fp16(weight.data, bias)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, packed)


def _fits_float16(matrix: Tensor) -> bool:
    errors = [torch.dist(rows, rows.half()) for rows in matrix.split(ROWS_AT_ONCE)]
    return bool(torch.stack(errors).norm() <= MAX_RELATIVE_ERROR * matrix.norm())
