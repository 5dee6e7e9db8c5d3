"""From the model's outputs to tokens, with their log-probabilities.

The forward pass leaves its outputs at a fixed address. So sampling has graphs of its own, which
serve every kind of step.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    Draws,
    Hidden,
    Model,
    Platform,
    Sampler,
    SamplingNeeds,
    Scores,
    StartupError,
)
from deepinfer_core.api.settings import LogprobsMode
from deepinfer_core.engine.device.graphs import GraphBuffer, Graphs
from deepinfer_core.engine.device.sampling_table import SamplingTableWriter
from deepinfer_core.engine.device.states import SequenceStates
from deepinfer_core.engine.sequence import Sequence, needs_of

# Up to this many likeliest tokens are found for every draw of a step, if any sequence wants them.
MAX_SHORT_TOP = 32
# Logits are made for so many rows at a time as fit in this share of the device's memory.
LOGITS_SHARE = 0.01
MIN_LOGIT_ROWS, MAX_LOGIT_ROWS = 128, 2048
# To process logits again sorts them, which takes about this many times the memory of a draw.
PROCESSING_COST = 4

Asked = set[int | None]
"""The values of `logprobs` among the sequences that draw."""


class Outputs(NamedTuple):
    """Final hidden states, each with the row and the position of the token that it predicts."""

    hidden: Tensor
    rows: Tensor
    positions: Tensor

    @classmethod
    def of(cls, batch: Batch, hidden: Hidden) -> Outputs:
        rows, positions = batch.token_rows, batch.positions + 1
        if batch.outputs is None:
            return cls(hidden.final, rows, positions)
        return cls(hidden.final, rows[batch.outputs], positions[batch.outputs])

    def pick(self, which: Tensor | slice) -> Outputs:
        return Outputs(self.hidden[which], self.rows[which], self.positions[which])


class SamplingShape(NamedTuple):
    draws: int
    context: int
    needs: SamplingNeeds
    masked: bool
    top_k: int
    """How many of the likeliest tokens are reported."""


def logit_rows(platform: Platform, vocab_size: int) -> int:
    """Return how many rows of logits are made at a time. Each time reads the head's weight."""
    rows = int(LOGITS_SHARE * platform.memory().total) // (4 * vocab_size)
    return min(max(rows - rows % MIN_LOGIT_ROWS, MIN_LOGIT_ROWS), MAX_LOGIT_ROWS)


class TokenSampler:
    def __init__(
        self,
        model: Model,
        backend: Sampler,
        platform: Platform,
        states: SequenceStates,
        graphs: Graphs,
        vocab_size: int,
        max_draws: int,
        logprobs_mode: LogprobsMode,
    ) -> None:
        self.backend, self.vocab_size = backend, vocab_size
        self.processes = logprobs_mode.startswith("processed")
        if self.processes and type(backend).process is Sampler.process:
            raise StartupError(f"{type(backend).__name__} cannot report {logprobs_mode}")
        self._reports_logits = logprobs_mode.endswith("logits")
        cost = PROCESSING_COST if self.processes else 1
        self.logit_rows = logit_rows(platform, vocab_size) // cost
        self.parameters = SamplingTableWriter(platform, len(states.lengths), vocab_size)
        self._model, self._states, self._graphs = model, states, graphs

        zeros = partial(torch.zeros, dtype=torch.int64, device=platform.device)
        self._hidden = GraphBuffer(max_draws)
        self._rows, self._positions = zeros(max_draws), zeros(max_draws)
        self._masks = zeros(max_draws, -(-vocab_size // 32), dtype=torch.int32)
        self.token_ids = zeros(max_draws)
        self._logprobs = zeros(max_draws, dtype=torch.float32)
        self._top_ids = zeros(max_draws * MAX_SHORT_TOP)
        self._top = zeros(max_draws * MAX_SHORT_TOP, dtype=torch.float32)

    def write_outputs(self, outputs: Outputs) -> None:
        """Keep the outputs that tokens will be drawn after. Any padding comes last."""
        if count := len(outputs.rows):
            self._hidden.write(outputs.hidden)
            self._rows[:count] = outputs.rows
            self._positions[:count] = outputs.positions

    def outputs(self, count: int) -> Outputs:
        return Outputs(self._hidden.read(count), self._rows[:count], self._positions[:count])

    def draw(
        self, drawing: list[Sequence], count: int, masks: NDArray[np.int32] | None, asked: Asked
    ) -> tuple[Tensor, Scores]:
        """Draw after the first `count` outputs, and append each token to its row."""
        if not count:
            return self.token_ids[:0], self._scores(slice(0, 0), 0)
        self._last_shape = shape = self._shape(drawing, count, asked, masked=masks is not None)
        if masks is not None:
            self._masks[:count] = self._states.upload(masks, np.int32)
        if shape.draws > count:
            self._rows[count : shape.draws].zero_()
        self._graphs.run(shape, partial(self._draw, shape))
        return self.token_ids[:count], self._scores(slice(0, count), shape.top_k)

    def last_draws(self, which: Tensor) -> Draws:
        """Describe again some of the draws that were just made."""
        return self._draws(self._last_shape, self.outputs(self._last_shape.draws), which)

    def score(self, logits: Tensor, token_ids: Tensor, top_k: int, draws: Draws | None) -> Scores:
        """Return what `logprobs_mode` asks for. A prompt's tokens have no `draws`."""
        if draws and self.processes:
            logits = self.backend.process(logits, draws, token_ids)
        scores = self.backend.score(logits, token_ids, top_k)
        if not self._reports_logits:
            return scores
        chosen = logits.gather(1, token_ids[:, None])[:, 0]
        return Scores(chosen, scores.top_ids, logits.gather(1, scores.top_ids))

    def _shape(
        self, drawing: list[Sequence], count: int, asked: Asked, *, masked: bool
    ) -> SamplingShape:
        needs, context = needs_of(drawing), self._states.history.shape[1]
        if needs.penalties:  # Only they read the history.
            context = self._graphs.pad_context(max(each.launched for each in drawing), context)
        top_k = max((k for k in asked if k and not is_long(k)), default=0)
        draws = self._graphs.pad(count)
        return SamplingShape(draws, context, needs, masked, min(top_k, self.vocab_size))

    def _draw(self, shape: SamplingShape) -> None:
        outputs = self.outputs(shape.draws)
        for first in range(0, shape.draws, self.logit_rows):
            self._draw_part(shape, outputs, slice(first, min(first + self.logit_rows, shape.draws)))
        # Only now, since a draw replaces a draft that the next draw's penalties count.
        self._states.append(outputs.rows, outputs.positions, self.token_ids[: shape.draws])

    def _draws(self, shape: SamplingShape, outputs: Outputs, which: Tensor | slice) -> Draws:
        rows, positions = outputs.rows[which], outputs.positions[which]
        history = self._states.history[:, : shape.context]
        masks = self._masks[which] if shape.masked else None
        return Draws(rows, positions, self.parameters.table, history, shape.needs, masks)

    def _draw_part(self, shape: SamplingShape, outputs: Outputs, part: slice) -> None:
        draws, logits = self._draws(shape, outputs, part), self._model.logits(outputs.hidden[part])
        if self.processes or self._reports_logits:
            token_ids = self.backend.draw(logits, draws)
            scores = self.score(logits, token_ids, shape.top_k, draws)
        else:
            token_ids, scores = self.backend.draw_and_score(logits, draws, shape.top_k)

        kept = self._scores(part, shape.top_k)
        self.token_ids[part] = token_ids
        kept.chosen.copy_(scores.chosen)
        if shape.top_k:
            kept.top_ids.copy_(scores.top_ids)
            kept.top.copy_(scores.top)

    def _scores(self, part: slice, top_k: int) -> Scores:
        flat, shape = slice(part.start * top_k, part.stop * top_k), (part.stop - part.start, top_k)
        top_ids, top = self._top_ids[flat].view(shape), self._top[flat].view(shape)
        return Scores(self._logprobs[part], top_ids, top)


def is_long(top_k: int) -> bool:
    """Whether so many likeliest tokens are too many to find for every draw. -1 stands for all."""
    return not 0 <= top_k <= MAX_SHORT_TOP
