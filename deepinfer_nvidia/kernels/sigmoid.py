"""The grouped sigmoid router, and the sigmoid gate."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from deepinfer_core.api import GroupedRouting
from deepinfer_nvidia.kernels.experts import ordered_bits
from deepinfer_nvidia.kernels.launch import await_inputs_briefly, cdiv, launch, power_of_two

# Below the `ordered_bits` of every float.
TAKEN = tl.constexpr(-(2**31))


@triton.jit
def _first_of_best(keys: tl.tensor, indices: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return a mask of the largest key along an axis. Of equals, the lowest index wins."""
    tied = tl.where(keys == tl.max(keys, AXIS, keep_dims=True), indices, 2**30)
    return indices == tl.min(tied, AXIS, keep_dims=True)


@triton.jit
def _route_grouped(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    await_inputs_briefly()
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    members = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    real, experts = (groups < GROUPS) & (members < SIZE), groups * SIZE + members
    scores = tl.div_rn(1.0, 1 + tl.exp(-tl.load(logits + token * GROUPS * SIZE + experts, real, 0)))
    biased = scores + tl.load(bias + experts, real, 0.0)
    keys = tl.where(real, ordered_bits(biased), TAKEN)
    if TOP_GROUPS < GROUPS:
        first = _first_of_best(keys, members, 1)
        pair = first | _first_of_best(tl.where(first, TAKEN, keys), members, 1)
        sums = tl.sum(tl.where(pair, biased, 0.0), 1, keep_dims=True)
        ranks = tl.where(groups < GROUPS, ordered_bits(sums), TAKEN)
        for _ in tl.static_range(TOP_GROUPS):
            ranks = tl.where(_first_of_best(ranks, groups, 0), TAKEN, ranks)
        keys = tl.where(ranks == TAKEN, keys, TAKEN)
    slots = tl.full(keys.shape, -1, tl.int32)
    for slot in tl.static_range(TOP_K):
        best = real & (experts == tl.min(tl.where(keys == tl.max(keys), experts, GROUPS * SIZE)))
        slots, keys = tl.where(best, slot, slots), tl.where(best, TAKEN, keys)
    if RENORMALIZE:
        scores = tl.div_rn(scores, tl.sum(tl.where(slots >= 0, scores, 0.0)) + 1e-20)
    tl.store(expert_ids + token * TOP_K + slots, experts, slots >= 0)
    tl.store(weights + token * TOP_K + slots, scores * scale, slots >= 0)


def route_grouped(
    logits: Tensor, top_k: int, bias: Tensor, rule: GroupedRouting
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = logits.new_empty(tokens, top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, top_k)
    launch(
        _route_grouped,
        (tokens,),
        *(logits.contiguous(), bias, ids, weights, float(rule.scale)),
        *(rule.groups, experts // rule.groups, rule.top_groups, top_k, rule.renormalize),
        num_warps=1,
        enable_fp_fusion=False,
    )
    return ids, weights


@triton.jit
def _sigmoid_gate(
    x: tl.tensor,
    logits: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    logits_stride: tl.tensor,
    D: tl.constexpr,
    EACH_CHANNEL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs_briefly()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + columns, columns < D).to(tl.float32)
    if EACH_CHANNEL:
        gate = tl.load(logits + row * logits_stride + columns, columns < D)
    else:
        gate = tl.load(logits + row * logits_stride)
    tl.store(out + row * D + columns, values * tl.sigmoid(gate.to(tl.float32)), columns < D)


def sigmoid_gate(x: Tensor, logits: Tensor) -> Tensor:
    rows, d = x.shape
    out, block = x.new_empty(rows, d), min(power_of_two(d), 1024)
    arguments = x, logits, out, x.stride(0), logits.stride(0), d, logits.shape[1] > 1, block
    launch(_sigmoid_gate, (rows, cdiv(d, block)), *arguments)
    return out
