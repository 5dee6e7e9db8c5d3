"""Moves a backend's packed experts into a slot, with no knowledge of their layout."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import MovableExperts, StartupError

ALIGNMENT = 512  # As PyTorch's allocators give.


def move_into(slot: Tensor, experts: MovableExperts) -> list[Tensor]:
    """Move the experts' tensors into a slot, which grows if it must.

    Return the rows of each there, as [experts, bytes] uint8.
    """
    tensors = list({id(tensor): tensor for tensor in experts.tensors}.values())
    sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    if sum(sizes) > len(slot):
        slot.resize_(sum(sizes))
    moved, start = [], 0
    for tensor, size in zip(tensors, sizes, strict=True):
        values = _rows(tensor)
        offset = start // tensor.element_size()
        tensor.set_(slot.untyped_storage(), offset, tensor.shape, tensor.stride())
        moved.append(_rows(tensor).copy_(values))
        start += size
    return moved


def _rows(tensor: Tensor) -> Tensor:
    """Return each expert's bytes, in whatever order its other axes have in memory."""
    outermost_first = sorted(range(1, tensor.dim()), key=tensor.stride, reverse=True)
    ordered = tensor.permute(0, *outermost_first)
    if not ordered.is_contiguous():
        raise StartupError("the gemm backend does not keep each expert in one piece")
    return ordered.view(len(tensor), -1).view(torch.uint8)
