"""Structured output in a tensor group.

Compiling and matching have time limits, which one rank might meet and another miss. So only the
first rank does either, and tells the others what came of it.
"""

from __future__ import annotations

from collections import abc
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from deepinfer_core.api import ConstraintEngine, RequestError
from deepinfer_core.engine.peers import Peers
from deepinfer_core.engine.request import RequestState
from deepinfer_core.engine.sequence import Sequence
from deepinfer_core.engine.structured_output.constraints import Constraints

T = TypeVar("T")


class SharedConstraints(Constraints):
    """On the other ranks the parent has no guides, and sees only to thinking budgets."""

    def __init__(self, engine: ConstraintEngine | None, vocab_size: int, peers: Peers) -> None:
        super().__init__(engine, vocab_size)
        self._peers, self._leads = peers, peers.rank == 0
        self._pending: dict[RequestState, None] = {}
        self._refused: dict[RequestState, str | None] = {}
        self._guided: set[Sequence] = set()
        self._verdicts: list[str | None] | None = None
        """Within `following`, the failure that each token of a guided sequence met, if any."""
        self._failure = ""

    @property
    def active(self) -> bool:
        return bool(self._guided) or super().active

    def compile(self, request: RequestState) -> None:
        self._pending[request] = None
        try:
            if self._leads:
                super().compile(request)
        except RequestError as error:
            self._refused[request] = str(error)

    def compiled(self, *, idle: bool) -> abc.Iterator[tuple[RequestState, str | None]]:
        ours, self._refused = self._refused | dict(super().compiled(idle=idle)), {}
        if not (pending := list(self._pending)):
            return
        ended = [(index, ours[request]) for index, request in enumerate(pending) if request in ours]
        for index, error in self._peers.first(ended):
            del self._pending[request := pending[index]]
            self._guided.update(generation.sequence for generation in request.generations)
            yield request, error

    def masks(
        self, drawing: list[Sequence], drafts: abc.Sequence[abc.Sequence[int]] | None = None
    ) -> NDArray[np.int32] | None:
        masks = super().masks(drawing, drafts)
        return masks if self._guided.isdisjoint(drawing) else self._peers.first(masks)

    def following(self, tokens: abc.Iterable[T]) -> abc.Iterator[T]:
        """One message then serves a whole step."""
        if not self._guided:
            yield from tokens
            return
        self._verdicts = [] if self._leads else self._peers.first([])[::-1]
        yield from tokens
        if self._leads:
            self._peers.first(self._verdicts)
        self._verdicts = None

    def advance(self, sequence: Sequence, token_id: int) -> bool:
        failure = None if super().advance(sequence, token_id) else super().failure(sequence)
        if sequence not in self._guided:
            pass
        elif self._verdicts is None:
            failure = self._peers.first(failure)
        elif self._leads:
            self._verdicts.append(failure)
        else:
            failure = self._verdicts.pop()
        self._failure = failure or ""
        return failure is None

    def failure(self, sequence: Sequence) -> str:
        return self._failure

    def forget(self, request: RequestState, sequence: Sequence) -> None:
        super().forget(request, sequence)
        self._pending.pop(request, None)
        self._guided.discard(sequence)
