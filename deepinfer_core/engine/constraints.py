"""Holds constrained requests until their constraint is compiled, and then builds their masks."""

from __future__ import annotations

from collections import abc
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from deepinfer_core.api import Constraint, ConstraintEngine, Matcher, RequestError
from deepinfer_core.engine.request import Request
from deepinfer_core.engine.sequence import Sequence

# How long an engine with nothing else to do waits for a compiler before it returns to its caller.
IDLE_WAIT_SECONDS = 0.01


class _Guide:
    """Follows one output. The constraint starts where the reasoning, if any, ends."""

    def __init__(self, constraint: Constraint, request: Request) -> None:
        self._constraint = constraint
        self._request = request
        self._length = 0
        self._start = 0 if request.prompt.reasoning_end is None else None
        """The length of the output when the constraint began."""
        self.error: str | None = None

    @cached_property
    def _matcher(self) -> Matcher:
        return self._constraint.matcher(self._request.end_tokens)

    def fill_masks(self, masks: NDArray[np.int32], draft: abc.Sequence[int]) -> None:
        """Fill a row for the next token and for the one after each draft token, and stay put.

        No row is needed past a token that is not allowed, since the model cannot draw that.
        """
        length = self._length
        try:
            self._fill_mask(masks[0])
            for index, token_id in enumerate(draft, 1):
                if not self.advance(token_id):
                    break
                self._fill_mask(masks[index])
        except RequestError as error:
            self.error = str(error)
        finally:
            if self._length > length:
                self._rewind(length)

    def advance(self, token_id: int) -> bool:
        if self.error is not None:
            return False
        if self._start is not None:
            if not self._matcher.advance(token_id):
                return False
        elif token_id in self._request.end_tokens:
            return False
        elif token_id == self._request.prompt.reasoning_end:
            self._start = self._length + 1
        self._length += 1
        return True

    def _rewind(self, length: int) -> None:
        if self._start is not None:
            self._matcher.rollback(self._length - max(length, self._start))
            if self._start > length:
                self._start = None
        self._length = length

    def _fill_mask(self, mask: NDArray[np.int32]) -> None:
        ends, params = self._request.end_tokens, self._request.params
        if self._start is None:
            _forbid(mask, ends)  # To end while reasoning would leave the text empty.
            return
        self._matcher.fill_mask(mask)
        early = self._length < params.min_tokens
        if early or params.ignore_eos:
            # These put off the end only for as long as the constraint allows anything else.
            longer = mask.copy()
            _forbid(longer, ends if early else ends.difference(params.stop_token_ids))
            if longer.any():
                mask[:] = longer


def _forbid(mask: NDArray[np.int32], token_ids: abc.Iterable[int]) -> None:
    words = mask.view(np.uint32)
    for token_id in token_ids:
        words[token_id // 32] &= 0xFFFFFFFF ^ (1 << token_id % 32)


class Constraints:
    def __init__(self, engine: ConstraintEngine | None, vocab_size: int) -> None:
        self._engine = engine
        self._mask_words = -(-vocab_size // 32)
        self._compiling: dict[Request, Future[Constraint]] = {}
        self.guides: dict[Sequence, _Guide] = {}

    def compile(self, request: Request) -> None:
        if self._engine is None:
            raise RequestError(
                "structured output needs the `structured` plugin: in a clone of deepinfer, "
                'run pip install ".[structured]"'
            )
        if request.params.stop:
            raise RequestError("a stop string would cut structured output short; leave out `stop`")
        if not request.end_tokens:
            raise RequestError(
                "structured output needs an end token, and the model has none; give stop_token_ids"
            )
        self._compiling[request] = self._engine.compile(request.params)

    def compiled(self, *, idle: bool) -> abc.Iterator[tuple[Request, str | None]]:
        """Yield each request whose compilation has ended, with the error if it failed."""
        if idle and self._compiling:
            wait(set(self._compiling.values()), IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for request in [request for request, future in self._compiling.items() if future.done()]:
            future = self._compiling.pop(request)
            if (error := future.exception()) is None:
                for generation in request.generations:
                    self.guides[generation.sequence] = _Guide(future.result(), request)
                yield request, None
            elif isinstance(error, RequestError):
                yield request, str(error)
            else:
                yield request, f"the constraint could not be compiled: {error!r}"

    def masks(
        self, drawing: list[Sequence], drafts: abc.Sequence[abc.Sequence[int]] | None = None
    ) -> NDArray[np.int32] | None:
        """Return what each sequence may draw next, or None if all may draw anything.

        Given a draft for each sequence, a sequence's row is followed by one for each draft token.
        """
        if self.guides.keys().isdisjoint(drawing):
            return None
        drafts = drafts or [()] * len(drawing)
        masks = np.full((len(drawing) + sum(map(len, drafts)), self._mask_words), -1, np.int32)
        row = 0
        for sequence, draft in zip(drawing, drafts, strict=True):
            if guide := self.guides.get(sequence):
                guide.fill_masks(masks[row:], draft)
            row += 1 + len(draft)
        return masks

    def advance(self, sequence: Sequence, token_id: int) -> bool:
        """Follow a drawn token. If this returns False, the request fails with `failure`."""
        guide = self.guides.get(sequence)
        return guide is None or guide.advance(token_id)

    def failure(self, sequence: Sequence) -> str:
        return self.guides[sequence].error or (
            "the constraint allows no further token: the vocabulary cannot spell what must come "
            "next, or only with one of the stop_token_ids"
        )

    def forget(self, request: Request, sequence: Sequence) -> None:
        self._compiling.pop(request, None)
        self.guides.pop(sequence, None)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
