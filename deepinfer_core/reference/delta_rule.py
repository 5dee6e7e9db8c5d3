"""The gated delta rule, one token after another. So prefill and decode have the same bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepinfer_core.api import Batch, DeltaInputs, DeltaLayer, DeltaRule, DeltaRuleSpec, StateSpec
from deepinfer_core.reference.invariant import normalize, sigmoid, silu, softplus


class _Run(NamedTuple):
    """One sequence's tokens of a step."""

    tokens: slice
    start: int
    folded: int
    """How many positions its matrices hold."""
    folded_after: int
    matrices: Tensor
    ring: Tensor


class ReferenceDeltaRule(DeltaRule):
    """The ring has the inputs as they came, before the convolution."""

    def __init__(self, spec: DeltaRuleSpec, dtype: torch.dtype) -> None:
        self.spec, self._dtype, heads = spec, dtype, spec.num_value_heads
        self._ring_size = max(1, spec.rollback + spec.conv_width - 1)
        matrices = spec.num_layers, heads, spec.key_dim, spec.value_dim
        ring = spec.num_layers, self._ring_size, sum(spec.widths) + 2 * heads
        self.state = {
            "matrices": StateSpec(matrices, torch.float32, paged=False, recurrent=True),
            "ring": StateSpec(ring, dtype, paged=False, recurrent=True),
            "folded": StateSpec((1,), torch.int32, paged=False, recurrent=True),
        }

    def plan(self, batch: Batch, state: Mapping[str, Tensor]) -> list[_Run]:
        # This waits for the device, which is why the reference cannot be captured.
        numbers = batch.query_starts, batch.rows, batch.seq_lens, state["folded"][batch.rows, 0]
        firsts, *others = (tensor.tolist() for tensor in numbers)
        runs = []
        for first, last, row, end, stored in zip(firsts, firsts[1:], *others, strict=False):
            if row and last > first:
                start = end - (last - first)
                folded = stored if start else 0
                assert start - self.spec.rollback <= folded <= start, "it has gone back too far"
                state["folded"][row] = after = max(folded, end - self.spec.rollback)
                held = state["matrices"][row], state["ring"][row]
                runs.append(_Run(slice(first, last), start, folded, after, *held))
        return runs

    def run(self, inputs: DeltaInputs, layer: DeltaLayer, plan: Any) -> Tensor:
        spec, gates = self.spec, inputs.gates
        kept = inputs.queries, inputs.keys, inputs.values, inputs.strengths, inputs.steps
        joined = torch.cat([part.flatten(1) for part in kept], dim=1)
        heads = gates.new_zeros(len(gates), spec.num_value_heads, spec.value_dim)
        for run in plan:
            window = self._window(joined[run.tokens], run.ring[layer.number], run)
            heads[run.tokens] = self._recur(window.float(), layer, run)
        normed = normalize(heads, layer.gain, spec.eps).flatten(1)
        return (normed * silu(gates.flatten(1).float())).to(gates.dtype)

    def _window(self, new: Tensor, ring: Tensor, run: _Run) -> Tensor:
        """Return all the inputs that the step needs, and put the last of them into the ring."""
        first, end = run.folded - (self.spec.conv_width - 1), run.start + len(new)
        positions = torch.arange(first, end, device=ring.device)
        window = torch.cat([ring[positions[: run.start - first] % self._ring_size], new])
        window[: max(0, -first)] = 0
        latest = min(len(new), self._ring_size)
        ring[positions[-latest:] % self._ring_size] = new[-latest:]
        return window

    def _recur(self, window: Tensor, layer: DeltaLayer, run: _Run) -> Tensor:
        """Run the tokens from `run.folded` on, and return the new ones' heads."""
        spec, heads = self.spec, self.spec.num_value_heads
        count = len(window) - (spec.conv_width - 1)
        channels, strengths, steps = window.split([sum(spec.widths), heads, heads], dim=1)
        shifted = (channels[at : at + count] * tap for at, tap in enumerate(layer.taps))
        mixed = silu(sum(shifted, window.new_zeros(())))
        pairs = mixed[:, : 2 * spec.widths[0]].unflatten(1, (2, -1, spec.key_dim))
        pairs = pairs * torch.rsqrt((pairs * pairs).sum(dim=-1, keepdim=True) + 1e-6)
        pairs[:, 0] *= spec.key_dim**-0.5
        pairs, mixed = (each.to(self._dtype).float() for each in (pairs, mixed))
        queries, keys = pairs.repeat_interleave(spec.group, dim=2)[..., None].unbind(1)
        values = mixed[:, 2 * spec.widths[0] :].unflatten(1, (heads, 1, -1))
        rates = torch.exp(layer.log_rate) * softplus(steps[-count:] + layer.step_bias)
        decays = torch.exp(-rates)[..., None, None]
        strengths = sigmoid(strengths[-count:])[..., None, None]

        stored = run.matrices[layer.number]
        matrices, outputs = stored.clone() if run.folded else torch.zeros_like(stored), []
        for index, position in enumerate(range(run.folded, run.folded + count)):
            # No `matmul`, whose bits depend on the number of heads and on their place in memory.
            recalled = (matrices.mul_(decays[index]) * keys[index]).sum(dim=1, keepdim=True)
            matrices.addcmul_(keys[index], (values[index] - recalled) * strengths[index])
            if position >= run.start:
                outputs.append((matrices * queries[index]).sum(dim=1))
            if position + 1 == run.folded_after:
                stored.copy_(matrices)
        return torch.stack(outputs)
