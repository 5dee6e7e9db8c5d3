"""Launches `experts.cu`, and lays out its weights.

A matrix is cut into tiles of 128 rows by 64 columns, each of which lies in memory just as a stage
holds it. The tiles of a run of rows follow each other, so a block reads one long stretch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from deepinfer_core.api import GELU, SWIGLU, MlpWeights
from deepinfer_nvidia.csrc.driver import MAX_SHARED_BYTES, ROW_BYTES, Module, aligned, pack
from deepinfer_nvidia.csrc.tiling import BARRIER_BYTES
from deepinfer_nvidia.kernels.experts import PickLists, list_picks
from deepinfer_nvidia.kernels.launch import cdiv, multiprocessors
from deepinfer_nvidia.kernels.matmul import interleave

ROWS, COLUMNS, PICK_STEP, TILES_IN_FLIGHT = 128, 64, 16, 4
# A warp finds the tiles of so few picks by itself. The sums of more would not fit the registers.
LOOSE_PICKS, MAX_PICKS = 32, 192
# With more picks for each expert, most need a second tile, which should find the weights in L2.
STREAMING_PICKS = 160


def takes(weights: MlpWeights) -> bool:
    """Whether these plain experts have SwiGLU or GeGLU alone, and whole tiles cover them."""
    usual = weights.activation in (SWIGLU, GELU) and weights.limit is None and not weights.biases
    return usual and all(
        stack.dtype == torch.bfloat16
        and stack.is_contiguous()
        and not (stack.shape[1] % ROWS or stack.shape[2] % COLUMNS)
        for stack in (weights.gate_up.data, weights.down.data)
    )


def arrange(stack: Tensor) -> Tensor:
    """Reorder [experts, rows, columns] in place, so that a thread's four rows are neighbours."""
    place = torch.arange(ROWS, device=stack.device)[:, None]
    part, warp, half, line = place // 64, place // 16 % 4, place // 8 % 2, place % 8
    rows = 32 * warp + 4 * line + 2 * half + part
    swizzled = torch.arange(8, device=stack.device) ^ line
    # A tile's row is eight chunks of 16 bytes.
    tiles = stack.view(torch.int64).unflatten(2, (-1, 8, 2)).unflatten(1, (-1, ROWS))
    arranged = tiles.transpose(2, 3)[:, :, :, rows, swizzled]
    tiles.view(arranged.shape).copy_(arranged)
    return stack


@cache
def module(picks: int, gated: bool, gelu: bool) -> Module:
    constants = {"PICKS": picks, "GATED": gated, "GELU": gelu}
    return Module("experts.cu", constants, range(PICK_STEP, picks + 1, PICK_STEP))


class HopperExperts:
    """`Experts`, for weights that this module `takes`. It arranges them in place."""

    def __init__(self, weights: MlpWeights, expected_picks: Callable[[Tensor], int]) -> None:
        self.tensors = arrange(interleave(weights.gate_up.data)), arrange(weights.down.data)
        self._gelu, self._expected_picks = weights.activation == GELU, expected_picks
        self._claims = weights.down.data.new_zeros(1, dtype=torch.int32)

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        (gate_up, down), total = self.tensors, expert_ids.numel()
        if not total:
            return x.new_empty(*expert_ids.shape, x.shape[1])
        x = aligned(x)
        if total <= LOOSE_PICKS:
            lists = PickLists(expert_ids.reshape(1, total).contiguous(), None)
        else:
            lists = list_picks(expert_ids, len(down))
        streams = self._expected_picks(expert_ids) <= STREAMING_PICKS * len(down)
        # The second product reads the lists early, so no kernel may come between the two.
        activation = self._multiply(x, gate_up, lists, streams, weights.contiguous())
        return self._multiply(activation, down, lists, streams).view(*expert_ids.shape, -1)

    def _multiply(
        self,
        x: Tensor,
        stack: Tensor,
        lists: PickLists,
        streams: bool,
        factors: Tensor | None = None,
    ) -> Tensor:
        """Like `kernels.experts.expert_matmul`. A product with `factors` is gated."""
        (experts, rows, columns), total = stack.shape, lists.picks.shape[1]
        gated, across, steps = factors is not None, rows // ROWS, columns // COLUMNS
        out = x.new_empty(total, rows // 2 if gated else rows)

        picks = LOOSE_PICKS if total <= LOOSE_PICKS else MAX_PICKS
        room = min(cdiv(total, PICK_STEP) * PICK_STEP, picks)
        fixed = BARRIER_BYTES + TILES_IN_FLIGHT * (12 * picks + 16) + 8 * experts
        # A block takes all the shared memory, or two would at times land on one multiprocessor.
        stages = (MAX_SHARED_BYTES - fixed) // ((ROWS + room) * ROW_BYTES)
        pointers = x, stack, *lists, factors, out, self._claims
        sizes = experts, total, total // len(x), x.stride(0) // 8, across, steps, stages, room
        module(picks, gated, gated and self._gelu).launch(
            "hopper_experts",
            pack("7P9i", *pointers, *sizes, streams),
            blocks=min(lists.max_tiles(room) * across, multiprocessors(x.device)),
            threads=512,
            shared_bytes=MAX_SHARED_BYTES,
        )
        return out
