"""The gated delta rule, under each way in which the engine may cut up, roll back and copy a run."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepinfer_core.api import AttentionBackend, DeltaInputs, DeltaLayer, DeltaRuleSpec
from deepinfer_core.testing.kit import Cache, Kit, Suite, shapes
from deepinfer_core.testing.steps import StepLayout

ROLLBACK = 6


@dataclass(frozen=True)
class _Step(StepLayout):
    refused: int = 0
    """The first run ends in so many wrong drafts, which are then taken back."""


def _ragged_steps(length: int) -> list[_Step]:
    """Bring rows 1 to 3 to `length`, 40 and 9 tokens. Drafts pass positions 16 and 32."""
    return [
        _Step([(1, length - 5), (3, 1), (2, 14)]),
        _Step([(2, 1 + ROLLBACK), (3, 1)], decodes=2, padding=3, refused=ROLLBACK),
        _Step([(2, 2), (3, 3), (1, 1)], decodes=3, refused=1),
        _Step([(1, 1), (2, 15)], decodes=1),
        _Step([(2, 8), (3, 4), (1, 3)], padding=2, captured=True, refused=5),
        _Step([(2, 6)], decodes=1),
    ]


class DeltaRuleSuite(Suite):
    kinds = ("attention",)
    features = frozenset({"delta_rule"})

    @shapes(
        small=[(1, 2, 24, 48, 4, 41)],
        real=[(16, 32, 128, 128, 4, 300), (16, 48, 128, 128, 4, 70)],
    )
    def test_delta_rule(self, kit: Kit, shape: tuple[int, int, int, int, int, int]) -> None:
        key_heads, heads, key_dim, value_dim, width, length = shape
        spec = DeltaRuleSpec(2, key_heads, heads, key_dim, value_dim, width, 1e-6, ROLLBACK)
        lengths = {1: length, 2: 40, 3: 9}
        inputs = {row: kit.random(n, key_heads, sum(_widths(spec))) for row, n in lengths.items()}
        # The norm would magnify the roundings of a head that sums to nearly zero, so channels
        # and taps are mostly positive.
        inputs = {row: 1 + tokens for row, tokens in inputs.items()}
        # A repeated token gives equal keys, for which a chunk's equations are hardest to solve.
        inputs[1][8:28, :, key_dim : 2 * key_dim] = inputs[1][7, :, key_dim : 2 * key_dim]
        taps = (1 + kit.random(width, sum(spec.widths), dtype=torch.float32)) / width
        # The first head forgets next to nothing, and the last within a few tokens.
        log_rate = torch.linspace(-6, -1, heads, device=kit.device)
        step_bias, gain = (kit.random(n, dtype=torch.float32) for n in (heads, value_dim))
        layer = DeltaLayer(1, taps, log_rate, step_bias, 1 + gain / 5)
        whole = [_Step(list(lengths.items()))]

        expected = _run(kit, kit.reference.attention, spec, layer, inputs, whole)
        at_once = _run(kit, kit.backends.attention, spec, layer, inputs, whole)
        ragged = _run(kit, kit.backends.attention, spec, layer, inputs, _ragged_steps(length))
        kit.assert_close(at_once, expected)
        kit.assert_close(ragged, expected)
        assert not kit.invariant or torch.equal(ragged, at_once)


def _widths(spec: DeltaRuleSpec) -> list[int]:
    """Those of `DeltaInputs`, and a rest that keeps the heads aligned."""
    pairs = spec.key_dim, spec.group * spec.value_dim, spec.group
    return [*(width for width in pairs for _ in range(2)), -2 * spec.group % 16]


def _run(
    kit: Kit,
    backend: AttentionBackend,
    spec: DeltaRuleSpec,
    layer: DeltaLayer,
    inputs: dict[int, Tensor],
    steps: list[_Step],
) -> Tensor:
    """Return the outputs of all the sequences, one after the other."""
    rule = backend.delta_rule(spec)
    cache = Cache(kit, rule.state, 16, rows=3, length=max(map(len, inputs.values())))
    unread = dict(inputs)
    outputs: dict[int, list[Tensor]] = {row: [] for row in inputs}
    for step in steps:
        pieces, kept = [], []
        for index, (row, count) in enumerate(step.runs):
            kept.append(count - (0 if index else step.refused))
            drafts = kit.random(count - kept[-1], *unread[row].shape[1:])
            pieces.append(torch.cat([unread[row][: kept[-1]], drafts]))
            unread[row] = unread[row][kept[-1] :]
        pieces.append(pieces[0].new_full((step.padding, *pieces[0].shape[1:]), torch.nan))

        decodes = len(step.runs) if step.captured else step.decodes
        batch = cache.batch(step.runs, decodes=decodes, padding=step.padding)
        plan = rule.plan(replace(batch, unlisted_prompts=step.captured), batch.state)
        parts = torch.cat(pieces).split(_widths(spec), dim=2)
        out = rule.run(DeltaInputs(*parts[:6]), layer, plan).split([len(p) for p in pieces])
        cache.rows.lengths[step.runs[0][0]] -= step.refused
        for (row, _), piece, count in zip(step.runs, out, kept, strict=False):
            outputs[row].append(piece[:count])
    return torch.cat([piece for pieces in outputs.values() for piece in pieces])
