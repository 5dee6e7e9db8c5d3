"""Experts over several GPUs: the portable exchange, with our kernels at either end."""

from __future__ import annotations

from torch import Tensor

from deepinfer_core.reference import AllToAllDispatch
from deepinfer_nvidia.kernels.experts import sum_slots
from deepinfer_nvidia.v41.quantize import to_codes


class TritonAllToAll(AllToAllDispatch):
    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return to_codes(x, "fp8")

    def combine(self, outputs: Tensor, shared: Tensor | None) -> Tensor:
        return sum_slots(outputs, shared)
