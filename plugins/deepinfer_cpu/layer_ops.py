"""RMS norms in one pass."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import Target
from deepinfer_core.reference import ReferenceLayerOps
from deepinfer_cpu import library
from deepinfer_cpu.library import address


class AvxLayerOps(ReferenceLayerOps):
    def __init__(self, target: Target, lanes: int) -> None:
        super().__init__(target)
        self._kernels = library.load(lanes)

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        self._kernels.rms_norm(out.data_ptr(), address(x), address(gain), *_sizes(x, gain), eps)
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, eps: float, *, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        x, residual = x.contiguous(), residual.contiguous()
        if x.shape != residual.shape:
            raise ValueError(f"cannot add {x.shape} to {residual.shape}")
        out, total = torch.empty_like(x), torch.empty_like(x)
        inputs = address(x), address(residual), address(gain), *_sizes(x, gain)
        self._kernels.add_rms_norm(out.data_ptr(), total.data_ptr(), *inputs, eps, scale)
        return out, total


def _sizes(x: Tensor, gain: Tensor) -> tuple[int, int]:
    width = x.shape[-1]
    if gain.shape != (width,):
        raise ValueError(f"a gain of {gain.shape} does not fit rows of {width}")
    return x.numel() // width, width
