"""Queues a plan's work on the device. Nothing here waits for it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_core.api import Batch, Draws, Hidden, Model, Platform, Sampler, SamplingNeeds
from deepinfer_core.engine.graphs import Graphs, padded_size
from deepinfer_core.engine.logprobs import LogprobReports
from deepinfer_core.engine.media import MediaVectors
from deepinfer_core.engine.rows import DeviceRows
from deepinfer_core.engine.scheduler import Capacity
from deepinfer_core.engine.sequence import Plan, Sequence

# A graph serves contexts up to a power of two, and at least this long.
MIN_GRAPH_CONTEXT = 1024


class Forward(NamedTuple):
    batch: Batch
    hidden: Hidden


@dataclass(frozen=True)
class Launched:
    """A step whose forward pass is queued."""

    plan: Plan
    drawing: list[Sequence]
    forward: Forward
    graph_key: Hashable | None = None
    drawing_outputs: Tensor | None = None
    """Which of the batch's outputs a token is drawn after. None: all."""


class Sampled:
    """A step whose results are on their way to the host."""

    def __init__(
        self, platform: Platform, launched: Launched, drawn: list[Tensor], reports: LogprobReports
    ) -> None:
        self.drawing = launched.drawing
        self.reports = reports
        self._download = platform.download([*drawn, *reports.tensors])

    def wait(self) -> tuple[list[int], list[float]]:
        """Return each drawing sequence's token and its log-probability, and fill in `reports`.

        This is the only place where the host waits for the device.
        """
        token_ids, logprobs, *reported = self._download()
        self.reports.receive(reported)
        return token_ids.tolist(), logprobs.tolist()


class Runner:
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
    ) -> None:
        self.rows = DeviceRows(platform, capacity, model.state, vocab_size)
        self.graphs = Graphs(platform) if graphs else None
        self._model = model
        self._sampler = sampler
        self._platform = platform
        self._max_length = capacity.max_length
        self._media = MediaVectors(model, self.rows)
        # Graphs read their inputs from these fixed addresses.
        size, device = padded_size(capacity.max_num_seqs), platform.device
        self._layout = torch.zeros(size + 1, 2, dtype=torch.int64, device=device)
        self._masks = torch.zeros(size, -(-vocab_size // 32), dtype=torch.int32, device=device)

    def forward(self, plan: Plan) -> Launched | None:
        self.rows.update(plan)
        if not plan.runs_model:
            return None
        if self.graphs and not plan.prefills:
            return self._replay_decode(plan, self.graphs)
        return self._run_eagerly(plan)

    def sample(self, launched: Launched, masks: NDArray[np.int32] | None) -> Sampled:
        samplings = [sequence.sampling for sequence in launched.drawing]
        needs = SamplingNeeds(*map(any, zip(*{each.needs for each in samplings}, strict=True)))
        if masks is not None:
            self._masks[: len(masks)] = self.rows.upload(masks, np.int32)
        reports = LogprobReports(self._model, self._sampler, self.rows)
        reports.score_prompts(launched.plan, launched.forward.hidden.final)
        wants_top = any(each.params.logprobs is not None for each in samplings)

        def draw() -> list[Tensor]:
            token_ids, logits = self._draw(launched, needs, masked=masks is not None)
            if wants_top:
                reports.score_draws(launched.drawing, logits, token_ids)
            return [token_ids, self._sampler.score(logits, token_ids, 0).chosen]

        if not launched.drawing:
            drawn = [launched.forward.batch.token_ids[:0]] * 2
        elif self.graphs and launched.graph_key and not wants_top:
            drawn = self.graphs.run((launched.graph_key, needs, masks is not None), draw)
        else:
            drawn = draw()
        return Sampled(self._platform, launched, drawn, reports)

    def close(self) -> None:
        """Let go of the weights, the cache and the graphs, whoever still holds the engine."""
        if self.graphs:
            self.graphs.clear()
        del self._model, self._media, self.rows

    def _replay_decode(self, plan: Plan, graphs: Graphs) -> Launched:
        size = padded_size(len(plan.decodes))
        longest = max(sequence.launched for sequence in plan.decodes)
        context = min(max(1 << (longest - 1).bit_length(), MIN_GRAPH_CONTEXT), self._max_length)
        layout = self._layout[: size + 1]
        layout.copy_(self.rows.upload(_lay_out(plan, size)))

        def forward() -> Forward:
            rows, counts = layout.T.contiguous()
            batch = self.rows.gather(
                rows,
                counts,
                size,
                num_decodes=size,
                num_decode_tokens=size,
                chunks=(),
                max_seq_len=context,
            )
            return self._run_model(batch)

        key = (size, context)
        return Launched(plan, plan.decodes, graphs.run(key, forward), graph_key=key)

    def _run_eagerly(self, plan: Plan) -> Launched:
        decodes, sequences = len(plan.decodes), plan.decodes + [p.sequence for p in plan.prefills]
        outputs, drawing_outputs, num_tokens = list(range(decodes)), list(range(decodes)), decodes
        for _, chunk, draws, scores in plan.prefills:
            num_tokens += chunk.length
            outputs += range(num_tokens - (chunk.length if scores else draws), num_tokens)
            drawing_outputs += [len(outputs) - 1] * draws

        rows, counts = self.rows.upload(_lay_out(plan, len(sequences)).T)
        batch = self.rows.gather(
            rows,
            counts,
            num_tokens,
            num_decodes=decodes,
            num_decode_tokens=decodes,
            chunks=tuple(prefill.chunk for prefill in plan.prefills),
            max_seq_len=max(sequence.launched for sequence in sequences),
            outputs=self.rows.upload(outputs) if len(outputs) < num_tokens else None,
        )
        launched = Launched(plan, plan.drawing, self._run_model(self._media.add(batch, plan)))
        if len(drawing_outputs) < len(outputs):
            return replace(launched, drawing_outputs=self.rows.upload(drawing_outputs))
        return launched

    def _run_model(self, batch: Batch) -> Forward:
        hidden = self._model.forward(batch)
        self.rows.advance(batch)
        return Forward(batch, hidden)

    def _draw(
        self, launched: Launched, needs: SamplingNeeds, *, masked: bool
    ) -> tuple[Tensor, Tensor]:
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
        self.rows.append(rows, positions, token_ids)
        return token_ids, logits


def _lay_out(plan: Plan, size: int) -> NDArray[np.int64]:
    """Return [size + 1, 2]: each sequence's row and number of tokens, and then zeros."""
    layout = np.zeros((size + 1, 2), np.int64)
    decodes = len(plan.decodes)
    layout[:decodes, 0] = [sequence.row for sequence in plan.decodes]
    layout[:decodes, 1] = 1
    for index, prefill in enumerate(plan.prefills, decodes):
        layout[index] = prefill.sequence.row, prefill.chunk.length
    return layout
