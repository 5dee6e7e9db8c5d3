"""Launches `router.cu`."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from deepinfer_nvidia.csrc import matmul
from deepinfer_nvidia.csrc.driver import (
    MAX_SHARED_BYTES,
    ROW_BYTES,
    Module,
    aligned,
    pack,
    tensor_map,
)
from deepinfer_nvidia.kernels.launch import cdiv

BLOCKS, MAX_EXPERTS, MAX_TOP_K = 8, 256, 32
# Small tiles end sooner, as long as all their clusters run at once.
FEW_TOKENS, MANY_TOKENS, FEW_TILES = 16, 64, 8


def _sizes(weight: Tensor, tokens: int) -> tuple[int, int, int]:
    """Return the groups, the runs, and the bytes of shared memory."""
    groups, runs = cdiv(len(weight), 64), cdiv(weight.shape[1], 64 * BLOCKS)
    return groups, runs, runs * (64 * groups + tokens) * ROW_BYTES + 4 * tokens * 64 * groups + 16


def fits(weight: Tensor, bias: Tensor | None, top_k: int) -> bool:
    """A cluster keeps the whole weight in its shared memory."""
    small = len(weight) <= MAX_EXPERTS and _sizes(weight, MANY_TOKENS)[2] <= MAX_SHARED_BYTES
    return small and top_k <= MAX_TOP_K and matmul.fits(weight, bias, gated=False)


@cache
def module(groups: int, runs: int, tokens: int) -> Module:
    return Module("router.cu", {"GROUPS": groups, "RUNS": runs, "TOKENS": tokens}, [tokens])


@cache
def _most_clusters(kernel: Module, device: torch.device, groups: int, shared_bytes: int) -> int:
    return kernel.most_clusters("hopper_router", 128 * groups, shared_bytes, BLOCKS)


def hopper_router(
    x: Tensor, weight: Tensor, bias: Tensor | None, top_k: int, *, renormalize: bool
) -> tuple[Tensor, Tensor]:
    """Like `kernels.experts.route` after the product, for a weight that `fits`."""
    (rows, inner), experts = x.shape, len(weight)
    ids = x.new_empty(rows, top_k, dtype=torch.int32)
    weights = x.new_empty(rows, top_k, dtype=torch.float32)
    if not rows:
        return ids, weights
    x = aligned(x)

    tokens = FEW_TOKENS if rows <= FEW_TILES * FEW_TOKENS else MANY_TOKENS
    groups, runs, shared_bytes = _sizes(weight, tokens)
    kernel = module(groups, runs, tokens)
    kernel.launch(
        "hopper_router",
        tensor_map(x.data_ptr(), (inner, rows), (x.stride(0),), (64, tokens)),
        tensor_map(weight.data_ptr(), (inner, experts), (inner,), (64, 64 * groups)),
        pack("3P4i", bias, ids, weights, rows, experts, top_k, renormalize),
        blocks=BLOCKS
        * min(cdiv(rows, tokens), _most_clusters(kernel, x.device, groups, shared_bytes)),
        threads=128 * groups,
        shared_bytes=shared_bytes,
        cluster=BLOCKS,
    )
    return ids, weights
