"""Launches `biased_router.cu`."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from deepinfer_nvidia.csrc import matmul
from deepinfer_nvidia.csrc.driver import ROW_BYTES, Module, aligned, pack, tensor_map
from deepinfer_nvidia.kernels.launch import cdiv

BLOCKS, MAX_EXPERTS, MAX_TOP_K = 8, 384, 32
TILES, STAGES_BYTES, BARRIER_BYTES = (16, 32, 80, 128), 224 * 1024, 256
# Small tiles end sooner, as long as all their clusters run at once.
FEW_TILES = 14


def fits(weight: Tensor, top_k: int) -> bool:
    small = len(weight) <= MAX_EXPERTS and top_k <= MAX_TOP_K
    return small and matmul.fits(weight, None, gated=False)


def choose_tile(tokens: int) -> int:
    """The choice changes no bit."""
    return next((tile for tile in TILES if tokens <= FEW_TILES * tile), TILES[-1])


def _stages(groups: int, runs: int, tile: int) -> tuple[int, int]:
    """Return how many there are, and the bytes of shared memory."""
    each = (128 * groups + tile) * ROW_BYTES
    stages = min(STAGES_BYTES // each, runs)
    return stages, max(stages * each, 4 * tile * 128 * groups) + BARRIER_BYTES


@cache
def module(groups: int, runs: int, tile: int) -> Module:
    constants = {"GROUPS": groups, "RUNS": runs, "TOKENS": tile}
    constants["STAGES"], constants["SHARED_BYTES"] = _stages(groups, runs, tile)
    return Module("biased_router.cu", constants, [tile])


def biased_router(
    x: Tensor, weight: Tensor, top_k: int, biases: Tensor, is_media: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Like `v41.router.route_biased` after the product, for a weight that `fits`."""
    (tokens, inner), experts = x.shape, len(weight)
    ids = x.new_empty(tokens, top_k, dtype=torch.int32)
    weights = x.new_empty(tokens, top_k, dtype=torch.float32)
    if not tokens:
        return ids, weights
    x = aligned(x)

    groups, runs, tile = cdiv(experts, 128), cdiv(inner, 64 * BLOCKS), choose_tile(tokens)
    tensors = weight, biases, is_media, ids, weights
    module(groups, runs, tile).launch(
        "biased_router",
        tensor_map(x.data_ptr(), (inner, tokens), (x.stride(0),), (64, tile)),
        tensor_map(weight.data_ptr(), (inner, experts), (inner,), (64, 128)),
        pack("5P4if", *tensors, tokens, experts, inner, top_k, scale),
        blocks=BLOCKS * cdiv(tokens, tile),
        threads=128 * groups,
        shared_bytes=_stages(groups, runs, tile)[1],
        cluster=BLOCKS,
    )
    return ids, weights
