"""Holds constrained requests until their constraint is compiled, and then builds their masks."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

import numpy as np
from numpy.typing import NDArray

from deepinfer_core.api import Constraint, ConstraintEngine, Matcher, RequestError
from deepinfer_core.engine.request import Request
from deepinfer_core.engine.sequence import Sequence

# How long an engine with nothing else to do waits for a compiler before it returns to its caller.
IDLE_WAIT_SECONDS = 0.01


class _Guide:
    """Follows one output. The constraint starts where the reasoning, if any, ends."""

    def __init__(self, matcher: Matcher, reasoning_end: int | None) -> None:
        self._matcher = matcher
        self._reasoning_end = reasoning_end

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        if self._reasoning_end is None:
            self._matcher.fill_mask(mask)

    def advance(self, token_id: int) -> bool:
        if self._reasoning_end is None:
            return self._matcher.advance(token_id)
        if token_id == self._reasoning_end:
            self._reasoning_end = None
        return True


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
        self._compiling[request] = self._engine.compile(request.params)

    def compiled(self, *, idle: bool) -> Iterator[tuple[Request, str | None]]:
        """Yield each request whose compilation has ended, with the error if it failed."""
        if idle and self._compiling:
            wait(self._compiling.values(), IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for request in [request for request, future in self._compiling.items() if future.done()]:
            try:
                constraint = self._compiling.pop(request).result()
                for generation in request.generations:
                    matcher = constraint.matcher(request.end_tokens)
                    self.guides[generation.sequence] = _Guide(matcher, request.prompt.reasoning_end)
            except RequestError as error:
                yield request, str(error)
            else:
                yield request, None

    def masks(self, drawing: list[Sequence]) -> NDArray[np.int32] | None:
        """Return what each sequence may draw next, or None if all may draw anything."""
        if self.guides.keys().isdisjoint(drawing):
            return None
        masks = np.full((len(drawing), self._mask_words), -1, np.int32)
        for sequence, mask in zip(drawing, masks, strict=True):
            if guide := self.guides.get(sequence):
                guide.fill_mask(mask)
        return masks

    def advance(self, sequence: Sequence, token_id: int) -> bool:
        """Follow a drawn token. False if it breaks the constraint: then no token was allowed."""
        guide = self.guides.get(sequence)
        return guide is None or guide.advance(token_id)

    def forget(self, request: Request, sequence: Sequence) -> None:
        self._compiling.pop(request, None)
        self.guides.pop(sequence, None)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
