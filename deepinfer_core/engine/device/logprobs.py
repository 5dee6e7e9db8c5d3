"""Brings log-probabilities to the host: those of drawn tokens, of the likeliest, and of prompts.

Each method queues its work and the copies, and returns a function that waits for them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice, repeat
from typing import NamedTuple

from torch import Tensor

from deepinfer_core.api import Model, Platform, Scores
from deepinfer_core.engine.device.sampling import Outputs, TokenSampler, is_long
from deepinfer_core.engine.device.states import SequenceStates, unmarked
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

Logprobs = dict[int, float]
Scored = tuple[float, list[int], list[float]]
"""A token's log-probability, and then the likeliest tokens and theirs."""
DrawnToken = tuple[Sequence, int, float, Logprobs | None]
"""Its sequence, its id, its log-probability and, if they are wanted, the likeliest tokens."""

# Finding a long list takes several times the memory of the logits.
LONG_LIST_COST = 8


class PromptLogprobs(NamedTuple):
    sequence: Sequence
    start: int
    """The position of the first token."""
    logprobs: list[Logprobs]


class LogprobScorer:
    def __init__(
        self, model: Model, sampler: TokenSampler, platform: Platform, states: SequenceStates
    ) -> None:
        self._model, self._sampler, self._platform, self._states = model, sampler, platform, states

    def report_draws(
        self,
        drawing: list[Sequence],
        owners: Callable[[], list[Sequence]],
        token_ids: Tensor,
        scores: Scores,
    ) -> Callable[[], Iterable[DrawnToken]]:
        """`owners` gives the sequence of each draw, for which it may have to wait."""
        asked = {sequence.sampling.params.logprobs for sequence in drawing} - {None}
        tops = [scores.top_ids, scores.top] if asked else []
        download = self._platform.download([token_ids, scores.chosen, *tops])
        any_long = any(is_long(top_k or 0) for top_k in asked)
        long_lists = self._score_long_lists(owners()) if any_long else None

        def receive() -> Iterable[DrawnToken]:
            sequences = owners()
            ids, logprobs, *top = (tensor.tolist() for tensor in download())
            if not top:
                return zip(sequences, ids, logprobs, repeat(None))
            counts = [sequence.sampling.params.logprobs for sequence in sequences]
            likeliest = [
                None if count is None else dict(zip(top_ids[:count], values, strict=False))
                for count, top_ids, values in zip(counts, *top, strict=True)
            ]
            for index, (logprob, top_ids, values) in (long_lists() if long_lists else {}).items():
                logprobs[index], likeliest[index] = logprob, dict(zip(top_ids, values, strict=True))
            if self._sampler.processes:
                likeliest = [listed and _possible(listed) for listed in likeliest]
            return zip(sequences, ids, logprobs, likeliest, strict=True)

        return receive

    def score_prompts(
        self, scheduled: SchedulerOutput, outputs: Outputs, offset: int
    ) -> Callable[[], list[PromptLogprobs]]:
        """`offset` is the number of outputs that belong to decoding sequences."""
        spans: dict[int, list[tuple[Sequence, int, int]]] = defaultdict(list)
        picked: dict[int, list[int]] = defaultdict(list)
        for prefill in scheduled.prefills:
            # The output at each position predicts the token at the next.
            sequence, stop = prefill.sequence, prefill.chunk.start + prefill.chunk.length + 1
            params, first = sequence.sampling.params, stop - prefill.scores
            start, end = max(first, params.first_scored), min(stop, sequence.prompt_length)
            if start < end and (top_k := params.prompt_logprobs) is not None:
                spans[top_k].append((sequence, start, end))
                picked[top_k] += range(offset + start - first, offset + end - first)
            offset += prefill.num_outputs
        waits = {top_k: self._score(outputs, picked[top_k], top_k) for top_k in spans}

        def receive() -> list[PromptLogprobs]:
            reports = []
            for top_k, wait in waits.items():
                scored = iter(wait())
                for sequence, start, end in spans[top_k]:
                    pairs = zip(
                        sequence.tokens[start:end], islice(scored, end - start), strict=True
                    )
                    logprobs = [_with_own(token_id, *scores) for token_id, scores in pairs]
                    reports.append(PromptLogprobs(sequence, start, logprobs))
            return reports

        return receive

    def _score_long_lists(self, owners: list[Sequence]) -> Callable[[], dict[int, Scored]]:
        """Score again the draws of those who want long lists. `owners` has one for each draw."""
        picked = defaultdict(list)
        for index, sequence in enumerate(owners):
            if is_long(top_k := sequence.sampling.params.logprobs or 0):
                picked[top_k].append(index)
        outputs = self._sampler.outputs(len(owners))
        waits = {top_k: self._score(outputs, picked[top_k], top_k, drawn=True) for top_k in picked}
        return lambda: {
            index: scored
            for top_k, wait in waits.items()
            for index, scored in zip(picked[top_k], wait(), strict=True)
        }

    def _score(
        self, outputs: Outputs, picked: list[int], top_k: int, *, drawn: bool = False
    ) -> Callable[[], list[Scored]]:
        """Score the tokens that follow some outputs in the history, a slice of logits at a time."""
        sampler, downloads = self._sampler, []
        rows = sampler.logit_rows // (LONG_LIST_COST if is_long(top_k) else 1)
        top_k = top_k if 0 <= top_k < sampler.vocab_size else sampler.vocab_size
        for part in self._states.upload(picked).split(rows):
            hidden, owners, positions = outputs.pick(part)
            token_ids = unmarked(self._states.history[owners, positions].long())
            draws = sampler.last_draws(part) if drawn and sampler.processes else None
            scores = sampler.score(self._model.logits(hidden), token_ids, top_k, draws)
            downloads.append(self._platform.download([scores.chosen, scores.top_ids, scores.top]))
        return lambda: [
            scored
            for download in downloads
            for scored in zip(*(tensor.tolist() for tensor in download()), strict=True)
        ]


def _with_own(token_id: int, logprob: float, top_ids: list[int], top: list[float]) -> Logprobs:
    logprobs = {token_id: logprob}
    logprobs.update(zip(top_ids, top, strict=True))
    return logprobs


def _possible(logprobs: Logprobs) -> Logprobs:
    return {token_id: value for token_id, value in logprobs.items() if value > -math.inf}
