"""Gated DeltaNet's mixing of tokens. The same kernels serve prefill, decode and drafts."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import Batch, DeltaInputs, DeltaLayer, DeltaRule, DeltaRuleSpec, StateSpec
from deepinfer_nvidia.csrc.driver import MAX_SHARED_BYTES, Module, pack
from deepinfer_nvidia.kernels import delta_rule, short_conv
from deepinfer_nvidia.kernels.launch import cdiv, is_hopper, launch, multiprocessors, power_of_two

CHUNK = delta_rule.CHUNK.value
# A graph that reads prompts is mostly empty sequences, so programs take the real ones in turns.
MAX_SEQUENCES_AT_ONCE = 64
# With this, a token's bits cannot depend on its place in a tile.
UNFUSED = {"enable_fp_fusion": False}
# Of a `Solution` in delta_rule.cuh.
SOLUTION_BYTES = 1280


class _Plan(NamedTuple):
    batch: Batch
    state: Mapping[str, Tensor]
    spans: Tensor
    owners: Tensor
    """The sequence of each chunk that the step may have, or the number of sequences."""
    live: Tensor

    def of_layer(self, layer: DeltaLayer) -> list[Tensor]:
        """Return the layer's state in row 0, from where a kernel finds the other rows'."""
        names = "matrices", "input_ring", "mixed_ring", "rate_ring"
        return [self.state[name][0, layer.number] for name in names]


class TritonDeltaRule(DeltaRule):
    """One ring has the convolution's inputs, and two have what the delta rule takes."""

    def __init__(self, spec: DeltaRuleSpec, dtype: torch.dtype) -> None:
        self._spec, layers, heads = spec, spec.num_layers, spec.num_value_heads
        self._input_ring = max(1, spec.conv_width - 1 + spec.rollback)
        self._ring = CHUNK - 1 + spec.rollback
        self._block = min(max(power_of_two(spec.value_dim), 16), 64)
        self._blocks = heads * cdiv(spec.value_dim, self._block)
        block = self._block * max(power_of_two(spec.key_dim), 16)
        recurrent = partial(StateSpec, paged=False, recurrent=True)
        self.state = {
            "matrices": recurrent((layers, self._blocks, block), torch.float32),
            "input_ring": recurrent((layers, self._input_ring, sum(spec.widths)), dtype),
            "mixed_ring": recurrent((layers, self._ring, sum(spec.widths[1:])), dtype),
            "rate_ring": recurrent((layers, self._ring, heads, 2), torch.float32),
            "folded": recurrent((1,), torch.int32),
        }
        self._shape = layers, spec.num_key_heads, spec.group, spec.key_dim, spec.value_dim
        self._precision = "ieee" if dtype == torch.float32 else "tf32"

    def plan(self, batch: Batch, state: Mapping[str, Tensor]) -> _Plan:
        count, rollback = len(batch.rows), self._spec.rollback
        empty = partial(torch.empty, dtype=torch.int32, device=batch.rows.device)
        spans, ends, live = empty(count, delta_rule.SPAN_FIELDS.value), empty(count), empty(1)
        sequences = batch.rows, batch.query_starts, batch.seq_lens, state["folded"]
        launch(delta_rule.find_spans, (1,), *sequences, spans, ends, live, count, rollback)
        most = (len(batch.positions) + count * (self._ring + CHUNK - 1)) // CHUNK
        chunks = torch.arange(most, dtype=torch.int32, device=ends.device)
        owners = torch.searchsorted(ends, chunks, right=True, out_int32=True)
        return _Plan(batch, state, spans, owners, live)

    def run(self, inputs: DeltaInputs, layer: DeltaLayer, plan: Any) -> Tensor:
        spec, batch, count = self._spec, plan.batch, len(inputs.queries)
        heads, chunks, sequences = spec.num_value_heads, len(plan.owners), len(plan.spans)
        matrices, input_ring, *rings = plan.of_layer(layer)
        empty, floats = inputs.queries.new_empty, layer.gain.new_empty
        mixed, rates = empty(count, sum(spec.widths)), floats(count, heads, 2)
        solved = empty(chunks, heads, 2, CHUNK, CHUNK), floats(chunks, heads, 2, CHUNK)
        out = empty(count, spec.widths[2])

        by_token = cdiv(count, short_conv.TOKENS.value), spec.num_key_heads, 2 + spec.group
        tokens = batch.token_rows, batch.positions, count
        strides = *inputs.keys.stride()[:2], *inputs.values.stride()[:2]
        launch(
            short_conv.convolve,
            by_token,
            *(*inputs[:3], inputs.strengths, inputs.steps),
            *(layer.taps, layer.log_rate, layer.step_bias, mixed, rates, input_ring),
            *(*tokens, *strides, *inputs.steps.stride()[:2]),
            *(*self._shape, spec.conv_width, self._input_ring),
            num_warps=2,
            **UNFUSED,
        )
        launch(
            delta_rule.solve,
            (chunks, spec.num_key_heads),
            *(mixed, rates, *rings, *solved, plan.spans, plan.owners, sequences),
            *(*self._shape, self._ring, self._precision),
            num_warps=1,
            num_stages=1,
        )
        launch(
            delta_rule.scan,
            (self._blocks, min(sequences, MAX_SEQUENCES_AT_ONCE)),
            *(mixed, rings[0], *solved, matrices, out, plan.spans, plan.live),
            *(*self._shape, self._ring, self._precision, self._block),
            STAGES=3 if self._precision == "tf32" else 1,
            num_warps=4,
            # So three programs fit a multiprocessor. Other chips would spill.
            maxnreg=168 if is_hopper(out.device) else None,
            num_stages=1,
        )
        launch(
            short_conv.gate_and_keep,
            by_token,
            *(*inputs[:4], layer.gain, mixed, rates, out, input_ring, *rings),
            *(*tokens, *strides, spec.eps),
            *(*self._shape, self._input_ring, self._ring),
            num_warps=2,
            **UNFUSED,
        )
        return out


class HopperDeltaRule(TritonDeltaRule):
    """Two CUDA kernels do the work of the four, on the same state."""

    @staticmethod
    def fits(spec: DeltaRuleSpec, dtype: torch.dtype) -> bool:
        heads = spec.key_dim == spec.value_dim == 128 and spec.group <= 8
        return heads and 2 <= spec.conv_width <= 4 and dtype == torch.bfloat16

    def modules(self) -> tuple[Module, Module]:
        return _modules(*self._shape[:3], self._spec.conv_width, self._input_ring, self._ring)

    def run(self, inputs: DeltaInputs, layer: DeltaLayer, plan: Any) -> Tensor:
        spec, count, empty = self._spec, len(inputs.queries), inputs.queries.new_empty
        heads, chunks, sequences = spec.num_value_heads, len(plan.owners), len(plan.spans)
        mixed, out = empty(count, sum(spec.widths)), empty(count, spec.widths[2])
        old_keys = empty(sequences, self._ring, spec.widths[1])
        solutions = empty(chunks, heads, SOLUTION_BYTES, dtype=torch.uint8)
        step = pack(
            "21P6qif",
            *(*inputs, *layer[1:], *plan.of_layer(layer), plan.spans, plan.owners, plan.live),
            *(mixed, old_keys, solutions, out),
            *(*inputs.keys.stride()[:2], *inputs.values.stride()[:2], *inputs.steps.stride()[:2]),
            *(sequences, spec.eps),
        )
        if count and sequences:
            solve, scan = self.modules()
            blocks = chunks * spec.num_key_heads
            solve.launch("delta_solve", step, blocks=blocks, threads=32 * (2 + spec.group))
            blocks = min(sequences * heads, multiprocessors(out.device))
            scan.launch(
                "delta_scan", step, blocks=blocks, threads=512, shared_bytes=MAX_SHARED_BYTES
            )
        return out


@cache
def _modules(*sizes: int) -> tuple[Module, Module]:
    names = "LAYERS", "KEY_HEADS", "GROUP", "WIDTH", "INPUT_RING", "RING"
    constants = dict(zip(names, sizes, strict=True))
    constants |= {"SHARED_BYTES": MAX_SHARED_BYTES, "SOLUTION_BYTES": SOLUTION_BYTES}
    return Module("delta_solve.cu", constants), Module("delta_scan.cu", constants, [32, 128])
