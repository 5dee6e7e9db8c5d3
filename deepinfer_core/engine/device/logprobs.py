"""Brings log-probabilities to the host: those of drawn tokens, of the likeliest, and of prompts.

Each method queues its work and the copies, and returns a function that waits for them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deepinfer_core.api import Model, Platform, Scores
from deepinfer_core.engine.device.sampling import Asked, Outputs, TokenSampler, is_long
from deepinfer_core.engine.device.states import SequenceStates, unmarked
from deepinfer_core.engine.sequence import SchedulerOutput, Sequence

Logprobs = dict[int, float]
Array = NDArray[Any]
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
        self, asked: Asked, owners: Callable[[], list[Sequence]], token_ids: Tensor, scores: Scores
    ) -> Callable[[], Iterable[DrawnToken]]:
        """`owners` gives the sequence of each draw, for which it may have to wait."""
        counts = [count for count in asked if count is not None]
        tops = [scores.top_ids, scores.top] if counts else []
        download = self._platform.download([token_ids, scores.chosen, *tops])

        def wanting(count: int) -> list[int]:
            return [i for i, each in enumerate(owners()) if each.sampling.params.logprobs == count]

        # Those who want long lists have their draws scored again.
        long_lists = {
            count: self._score(
                self._sampler.outputs(len(token_ids)), wanting(count), count, drawn=True
            )
            for count in filter(is_long, counts)
        }

        def receive() -> Iterable[DrawnToken]:
            ids, chosen, *short_lists = (tensor.numpy() for tensor in download())
            logprobs = chosen.tolist()
            likeliest: list[Logprobs | None] = [None] * len(ids)
            for count in counts:
                rows = wanting(count)
                if count in long_lists:
                    _, again, top_ids, top = map(
                        np.concatenate, zip(*long_lists[count], strict=True)
                    )
                    for row, logprob in zip(rows, again.tolist(), strict=True):
                        logprobs[row] = logprob
                else:
                    top_ids, top = (array[rows, :count] for array in short_lists)
                for row, listed in zip(rows, _dicts(top_ids, top), strict=True):
                    likeliest[row] = listed
            if self._sampler.processes:
                likeliest = [listed and _possible(listed) for listed in likeliest]
            return zip(owners(), ids.tolist(), logprobs, likeliest, strict=True)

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
        slices = {top_k: self._score(outputs, picked[top_k], top_k) for top_k in spans}

        def receive() -> list[PromptLogprobs]:
            reports = []
            for top_k, its_spans in spans.items():
                logprobs = chain.from_iterable(starmap(_with_own, slices[top_k]))
                for sequence, start, end in its_spans:
                    reports.append(
                        PromptLogprobs(sequence, start, [*islice(logprobs, end - start)])
                    )
            return reports

        return receive

    def _score(
        self, outputs: Outputs, picked: list[int], top_k: int, *, drawn: bool = False
    ) -> Iterator[list[Array]]:
        """Score the tokens that follow some outputs in the history, a slice of logits at a time.

        Each item waits for one slice: its tokens, their log-probabilities, the likeliest tokens
        and theirs.
        """
        sampler, downloads = self._sampler, []
        rows = sampler.logit_rows // (LONG_LIST_COST if is_long(top_k) else 1)
        top_k = top_k if 0 <= top_k < sampler.vocab_size else sampler.vocab_size
        for part in self._states.upload(picked).split(rows):
            hidden, owners, positions = outputs.pick(part)
            token_ids = unmarked(self._states.history[owners, positions].long())
            draws = sampler.last_draws(part) if drawn and sampler.processes else None
            scores = sampler.score(self._model.logits(hidden), token_ids, top_k, draws)
            scored = [token_ids, scores.chosen, scores.top_ids, scores.top]
            downloads.append(self._platform.download(scored))
        return ([tensor.numpy() for tensor in download()] for download in downloads)


def _dicts(token_ids: Array, logprobs: Array) -> Iterator[Logprobs]:
    """Make one of each row. A list for each row would set the garbage collector to work."""
    rows, width = token_ids.shape
    pairs = zip(token_ids.ravel().tolist(), logprobs.ravel().tolist(), strict=True)
    return map(dict, map(islice, repeat(pairs, rows), repeat(width)))


def _with_own(token_ids: Array, chosen: Array, top_ids: Array, top: Array) -> Iterator[Logprobs]:
    return _dicts(np.column_stack([token_ids, top_ids]), np.column_stack([chosen, top]))


def _possible(logprobs: Logprobs) -> Logprobs:
    return {token_id: value for token_id, value in logprobs.items() if value > -math.inf}
