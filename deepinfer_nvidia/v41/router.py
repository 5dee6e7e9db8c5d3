"""The router that ranks experts by a score plus a bias."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_nvidia.kernels.experts import ordered_bits
from deepinfer_nvidia.kernels.launch import await_inputs, launch, prefetch


@triton.jit
def _softplus(z: tl.tensor) -> tl.tensor:
    # log(1 + v), by its series where the sum would lose v.
    v = tl.exp(-tl.abs(z))
    series = v * (1 - v * (1 / 2 - v * (1 / 3 - v * (1 / 4 - v * (1 / 5 - v * (1 / 6))))))
    return tl.maximum(z, 0.0) + tl.where(v < 1 / 16, series, tl.log(1 + v))


@triton.jit
def _route_biased(
    logits: tl.tensor,
    biases: tl.tensor,
    is_media: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    prefetch(biases + tl.minimum(32 * tl.arange(0, 32), EXPERTS - 1))
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    experts, slots = (
        tl.arange(0, triton.next_power_of_2(EXPERTS)),
        tl.arange(0, triton.next_power_of_2(TOP_K)),
    )
    real = experts < EXPERTS
    if is_media is not None:
        biases += tl.load(is_media + token).to(tl.int32) * EXPERTS
    scores = tl.sqrt_rn(_softplus(tl.load(logits + token * EXPERTS + experts, real, 0.0)))
    TAKEN: tl.constexpr = -(2**31)
    keys = tl.where(real, ordered_bits(scores + tl.load(biases + experts, real, 0.0)), TAKEN)
    ids = tl.zeros(slots.shape, tl.int32)
    for slot in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS))
        keys, ids = tl.where(experts == best, TAKEN, keys), tl.where(slots == slot, best, ids)
    # Scoring the few picks again is quicker than taking each out of all the scores.
    chosen = tl.sqrt_rn(_softplus(tl.load(logits + token * EXPERTS + ids)))
    chosen = tl.where(slots < TOP_K, chosen, 0.0)
    shares = tl.div_rn(chosen, tl.sum(chosen) + 1e-20) * scale
    tl.store(expert_ids + token * TOP_K + slots, ids, slots < TOP_K)
    tl.store(weights + token * TOP_K + slots, shares, slots < TOP_K)


def route_biased(
    logits: Tensor, top_k: int, biases: Tensor, is_media: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k)
    arguments = logits.contiguous(), biases, is_media, ids, weights, float(scale), experts, top_k
    launch(_route_biased, (tokens,), *arguments, num_warps=1, enable_fp_fusion=False)
    return ids, weights
