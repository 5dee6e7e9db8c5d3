"""The log-probabilities that only some requests ask for: the likeliest tokens, and the prompt's."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from deepinfer_core.api import Model, Sampler
from deepinfer_core.engine.rows import DeviceRows
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

# A prompt's logits are made this many rows at a time, since all at once could take gigabytes.
PROMPT_ROWS = 128


class _Subject(NamedTuple):
    sequence: Sequence
    place: int
    """A position in its prompt, or else the index of one of the step's draws."""
    in_prompt: bool


class LogprobReports:
    """One step's reports: queued on the device, and then received on the host."""

    def __init__(self, model: Model, sampler: Sampler, rows: DeviceRows) -> None:
        self._model, self._sampler, self._rows = model, sampler, rows
        self._subjects: list[list[_Subject]] = []
        self.tensors: list[Tensor] = []
        self.top: dict[int, dict[int, float]] = {}
        """By the index of the draw."""
        self.prompt: list[tuple[Sequence, int, dict[int, float]]] = []

    def score_prompts(self, plan: SchedulerOutput, outputs: Tensor, offset: int) -> None:
        """`offset` is the number of outputs that belong to decoding sequences."""
        for sequence, chunk, draws, scores in plan.prefills:
            if scores:
                end = min(chunk.start + chunk.length + 1, sequence.prompt_length)
                for first in range(chunk.start + 1, end, PROMPT_ROWS):
                    positions = range(first, min(first + PROMPT_ROWS, end))
                    # A token is predicted by the output at the position before it.
                    hidden = outputs[offset + first - 1 - chunk.start :][: len(positions)]
                    self._score(
                        [_Subject(sequence, at, in_prompt=True) for at in positions],
                        self._model.logits(hidden),
                        self._rows.upload(sequence.tokens[first : positions.stop]),
                        sequence.sampling.params.prompt_logprobs or 0,
                    )
            offset += chunk.length if scores else draws

    def score_draws(self, drawing: list[Sequence], logits: Tensor, token_ids: Tensor) -> None:
        """`drawing` names the sequence of each draw."""
        by_count = defaultdict(list)
        for index, sequence in enumerate(drawing):
            if (count := sequence.sampling.params.logprobs) is not None:
                by_count[count].append(index)
        for count, indices in by_count.items():
            picked = self._rows.upload(indices)
            subjects = [_Subject(drawing[index], index, in_prompt=False) for index in indices]
            self._score(subjects, logits[picked], token_ids[picked], count)

    def receive(self, tensors: list[Tensor]) -> None:
        for index, subjects in enumerate(self._subjects):
            columns = (tensor.tolist() for tensor in tensors[3 * index : 3 * index + 3])
            for subject, chosen, ids, top in zip(subjects, *columns, strict=True):
                sequence, place, in_prompt = subject
                likeliest = dict(zip(ids, top, strict=True))
                if in_prompt:
                    own = {sequence.tokens[place]: chosen}
                    self.prompt.append((sequence, place, own | likeliest))
                else:
                    self.top[place] = likeliest

    def _score(self, subjects: list[_Subject], logits: Tensor, ids: Tensor, count: int) -> None:
        vocab_size = logits.shape[1]
        scores = self._sampler.score(logits, ids, count if 0 <= count < vocab_size else vocab_size)
        self._subjects.append(subjects)
        self.tensors += [scores.chosen, scores.top_ids, scores.top]
