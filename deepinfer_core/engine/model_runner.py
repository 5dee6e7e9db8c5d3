"""Queues a plan's work on the device. Nothing here waits for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    Drafter,
    Draws,
    Hidden,
    Model,
    Platform,
    Sampler,
    SamplingNeeds,
)
from deepinfer_core.engine.graphs import Graphs, padded_context, padded_prompts, padded_size
from deepinfer_core.engine.logprobs import LogprobReports
from deepinfer_core.engine.media import MediaVectors
from deepinfer_core.engine.rows import DeviceRows
from deepinfer_core.engine.scheduler import Capacity
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence, needs_of
from deepinfer_core.engine.spec_decode.speculator import Speculator
from deepinfer_core.engine.spec_decode.verification import Verdict, Verification


class Forward(NamedTuple):
    batch: Batch
    hidden: Hidden


@dataclass(frozen=True)
class Launched:
    """A step whose forward pass is queued."""

    plan: SchedulerOutput
    drawing: list[Sequence]
    verification: Verification
    forward: Forward
    graph_key: Hashable | None = None
    drawing_outputs: Tensor | None = None
    """Which of the batch's outputs a token is drawn after. None: all."""

    def drafts(self) -> list[list[int]]:
        return self.verification.drafts(self.drawing)


class Sampled:
    """A step whose results are on their way to the host."""

    def __init__(
        self, platform: Platform, launched: Launched, drawn: list[Tensor], reports: LogprobReports
    ) -> None:
        self.reports = reports
        self._drawing, self._verification = launched.drawing, launched.verification
        self._num_drawn = len(drawn)
        self._download = platform.download([*drawn, *reports.tensors])

    def wait(self) -> tuple[list[int], list[float], Verdict]:
        """Return each draw's token and log-probability, and which stand. Fill in `reports`.

        This is the only place where the host waits for a step of the device to end.
        """
        tensors = self._download()
        token_ids, logprobs, *judged = tensors[: self._num_drawn]
        self.reports.receive(tensors[self._num_drawn :])
        verdict = self._verification.verdict(self._drawing, judged)
        return token_ids.tolist(), logprobs.tolist(), verdict


class ModelRunner:
    """The forward pass and sampling are queued apart, so masks can be built in between."""

    def __init__(
        self,
        model: Model,
        sampler: Sampler,
        platform: Platform,
        capacity: Capacity,
        *,
        vocab_size: int,
        graphs: bool,
        drafter: Drafter | None = None,
    ) -> None:
        self.rows = DeviceRows(platform, capacity, model.state, vocab_size)
        self.graphs = Graphs(platform) if graphs else None
        self.captures_prompts = model.captures_prompts
        self._model = model
        self._sampler = sampler
        self._platform = platform
        self._max_length = capacity.max_length
        self._budget = capacity.max_num_batched_tokens
        self.media = MediaVectors(model, platform, self.rows)
        self.speculator = (
            Speculator(drafter, sampler, platform, self.rows, self.graphs) if drafter else None
        )
        self._graph_misses = 0
        # Graphs read their inputs from these fixed addresses.
        size, device = padded_size(capacity.max_num_seqs), platform.device
        self._layout = torch.zeros(size + 1, 2, dtype=torch.int64, device=device)
        draws = padded_size(capacity.max_num_seqs * (1 + capacity.max_drafts))
        self._masks = torch.zeros(draws, -(-vocab_size // 32), dtype=torch.int32, device=device)

    def forward(self, plan: SchedulerOutput) -> Launched | None:
        self.rows.update(plan)
        if not plan.runs_model:
            return None
        verification = self.speculator.propose(plan) if self.speculator else Verification()
        if self.graphs and not plan.prefills:
            return self._replay_decode(plan, verification, self.graphs)
        if self.graphs and (tokens := self._prompt_graph_size(plan)):
            return self._replay_prompts(plan, tokens, self.graphs)
        return self._run_eagerly(plan, verification)

    def sample(self, launched: Launched, masks: NDArray[np.int32] | None) -> Sampled:
        plan, (batch, hidden), needs = launched.plan, launched.forward, needs_of(launched.drawing)
        if masks is not None:
            self._masks[: len(masks)] = self.rows.upload(masks, np.int32)
        reports = LogprobReports(self._model, self._sampler, self.rows)
        reports.score_prompts(plan, hidden.final, batch.num_decode_tokens)
        wants_top = any(each.sampling.params.logprobs is not None for each in launched.drawing)

        def draw() -> list[Tensor]:
            token_ids, logits, judged = self._draw(launched, needs, masked=masks is not None)
            if wants_top:
                pairs = zip(launched.drawing, launched.drafts(), strict=True)
                owners = [sequence for sequence, drafts in pairs for _ in range(1 + len(drafts))]
                reports.score_draws(owners, logits, token_ids)
            return [token_ids, self._sampler.score(logits, token_ids, 0).chosen, *judged]

        if not launched.drawing:
            drawn = [batch.token_ids[:0]] * 2
        elif self.graphs and launched.graph_key and not wants_top:
            drawn = self.graphs.run((launched.graph_key, needs, masks is not None), draw)
        else:
            drawn = draw()
        misses = self.graphs.misses if self.graphs else 0
        launched.verification.finish(typical=not plan.prefills and misses == self._graph_misses)
        self._graph_misses = misses
        return Sampled(self._platform, launched, drawn, reports)

    def close(self) -> None:
        """Let go of the weights, the cache and the graphs, whoever still holds the engine."""
        if self.graphs:
            self.graphs.clear()
        del self._model, self.media, self.speculator, self.rows, self._layout, self._masks

    def _replay_decode(
        self, plan: SchedulerOutput, verification: Verification, graphs: Graphs
    ) -> Launched:
        key = self._graph_key(plan, verification)
        forward = graphs.run(key, self._padded_pass(plan, verification, *key))
        return Launched(plan, plan.decodes, verification, forward, graph_key=key)

    def _prompt_graph_size(self, plan: SchedulerOutput) -> int | None:
        plain = not any(p.scores or p.sequence.media or p.sequence.replayed for p in plan.prefills)
        if not (plain and self.captures_prompts):
            return None
        tokens = len(plan.decodes) + sum(prefill.chunk.length for prefill in plan.prefills)
        return padded_prompts(tokens, self._budget)

    def _replay_prompts(self, plan: SchedulerOutput, tokens: int, graphs: Graphs) -> Launched:
        """A graph takes any sequences and contexts, so that few are needed. The draw has none."""
        size, nothing = min(len(self._layout) - 1, tokens), Verification()
        work = self._padded_pass(plan, nothing, size, tokens, self._max_length)
        batch, hidden = graphs.run(("prompts", tokens), work)
        forward = Forward(replace(batch, max_seq_len=plan.longest), hidden)
        draws = [True] * len(plan.decodes) + [prefill.draws for prefill in plan.prefills]
        picked = self.rows.upload(np.flatnonzero(draws))
        return Launched(plan, plan.drawing, nothing, forward, drawing_outputs=picked)

    def _graph_key(self, plan: SchedulerOutput, verification: Verification) -> tuple[int, int, int]:
        size = padded_size(len(plan.decodes))
        tokens = padded_size(len(plan.decodes) + verification.count)
        return size, tokens, padded_context(plan.longest, self._max_length)

    def _padded_pass(
        self,
        plan: SchedulerOutput,
        verification: Verification,
        size: int,
        tokens: int,
        context: int,
    ) -> Callable[[], Forward]:
        layout = self._layout[: size + 1]
        layout.copy_(self.rows.upload(_lay_out(plan, size)))

        def forward() -> Forward:
            rows, counts = layout.T.contiguous()
            verification.widen(counts, size)
            batch = self.rows.gather(
                rows,
                counts,
                tokens,
                num_decodes=size,
                num_decode_tokens=tokens,
                chunks=(),
                max_seq_len=context,
            )
            if plan.prefills:
                batch = replace(batch, unlisted_prompts=True, outputs=batch.query_starts[1:] - 1)
            return self._run_model(batch)

        return forward

    def _run_eagerly(self, plan: SchedulerOutput, verification: Verification) -> Launched:
        decodes = len(plan.decodes)
        num_tokens = decode_tokens = decodes + verification.count
        outputs, drawing_outputs = list(range(num_tokens)), list(range(num_tokens))
        for _, chunk, draws, scores in plan.prefills:
            num_tokens += chunk.length
            outputs += range(num_tokens - (chunk.length if scores else draws), num_tokens)
            drawing_outputs += [len(outputs) - 1] * draws

        rows, counts = self.rows.upload(_lay_out(plan, decodes + len(plan.prefills)).T)
        verification.widen(counts, decodes)
        batch = self.rows.gather(
            rows,
            counts,
            num_tokens,
            num_decodes=decodes,
            num_decode_tokens=decode_tokens,
            chunks=tuple(prefill.chunk for prefill in plan.prefills),
            max_seq_len=plan.longest,
            outputs=self.rows.upload(outputs) if len(outputs) < num_tokens else None,
        )
        _spare_shared_pages(batch, plan)
        forward = self._run_model(self.media.add(batch, plan))
        launched = Launched(plan, plan.drawing, verification, forward)
        if len(drawing_outputs) < len(outputs):
            return replace(launched, drawing_outputs=self.rows.upload(drawing_outputs))
        return launched

    def _run_model(self, batch: Batch) -> Forward:
        hidden = self._model.forward(batch)
        self.rows.advance(batch)
        return Forward(batch, hidden)

    def _draw(
        self, launched: Launched, needs: SamplingNeeds, *, masked: bool
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        batch, hidden = launched.forward
        final, rows, positions = hidden.final, batch.token_rows, batch.positions + 1
        if batch.outputs is not None:
            rows, positions = rows[batch.outputs], positions[batch.outputs]
        if (picked := launched.drawing_outputs) is not None:
            final, rows, positions = final[picked], rows[picked], positions[picked]

        logits = self._model.logits(final)
        history = batch.history[:, : batch.max_seq_len]
        masks = self._masks[: len(rows)] if masked else None
        draws = Draws(rows, positions, self.rows.table, history, needs, masks)
        token_ids = self._sampler.draw(logits, draws)
        judged = launched.verification.judge(batch, token_ids)
        self.rows.append(rows, positions, token_ids)
        return token_ids, logits, judged


def _spare_shared_pages(batch: Batch, plan: SchedulerOutput) -> None:
    """Send the paged writes of replayed tokens to page 0."""
    offset = batch.num_decode_tokens
    for sequence, chunk, *_ in plan.prefills:
        if (replayed := min(sequence.replayed.stop - chunk.start, chunk.length)) > 0:
            batch.slots[offset : offset + replayed].zero_()
        offset += chunk.length


def _lay_out(plan: SchedulerOutput, size: int) -> NDArray[np.int64]:
    """Return [size + 1, 2]: each sequence's row and number of tokens, and then zeros."""
    layout = np.zeros((size + 1, 2), np.int64)
    decodes = len(plan.decodes)
    layout[:decodes, 0] = [sequence.row for sequence in plan.decodes]
    layout[:decodes, 1] = 1
    for index, prefill in enumerate(plan.prefills, decodes):
        layout[index] = prefill.sequence.row, prefill.chunk.length
    return layout
