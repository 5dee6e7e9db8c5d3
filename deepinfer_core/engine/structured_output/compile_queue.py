"""The requests whose constraints are being compiled, or wait for their turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from deepinfer_core.api import Constraint, RequestError
from deepinfer_core.engine.request import RequestState

# A compiler has few places, and a slow constraint holds one until its deadline.
COMPILES_PER_OWNER = 3
# How long an engine with nothing else to do waits for a compiler before it returns to its caller.
IDLE_WAIT_SECONDS = 0.01

Start = Callable[[], Future[Constraint]]


class CompileQueue:
    """No owner can fill the compiler, and nothing is left queued for a request that has gone."""

    def __init__(self) -> None:
        self._held: dict[str, dict[RequestState, Start]] = {}
        self._begun: dict[str, set[Future[Constraint]]] = {}
        """By owner. A compile that cannot be cancelled counts until it ends."""
        self._futures: dict[RequestState, Future[Constraint]] = {}
        self._abandoned: set[Future[Constraint]] = set()

    def add(self, request: RequestState, start: Start) -> None:
        if request.owner:
            self._held.setdefault(request.owner, {})[request] = start
        else:
            self._futures[request] = start()

    def discard(self, request: RequestState) -> None:
        self._held.get(request.owner or "", {}).pop(request, None)
        if future := self._futures.pop(request, None):
            self._abandoned.add(future)

    def ended(self, *, idle: bool) -> Iterator[tuple[RequestState, Future[Constraint]]]:
        """Start what may start, and then take out each request whose compile has ended."""
        self._cancel_abandoned()
        self._start_held()
        if idle and (self._futures or self._held):
            pending = set(self._futures.values()).union(*self._begun.values())
            wait(pending, IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for request in [request for request, future in self._futures.items() if future.done()]:
            yield request, self._futures.pop(request)

    def _cancel_abandoned(self) -> None:
        if self._abandoned:  # Requests with one constraint share a future.
            for future in self._abandoned.difference(self._futures.values()):
                future.cancel()
            self._abandoned.clear()

    def _start_held(self) -> None:
        self._begun = {
            owner: running
            for owner, futures in self._begun.items()
            if (running := {future for future in futures if not future.done()})
        }
        for owner, held in list(self._held.items()):
            begun = self._begun.setdefault(owner, set())
            while held and len(begun) < COMPILES_PER_OWNER:
                request = next(iter(held))
                future = self._futures[request] = _started(held[request])
                del held[request]
                if not future.done():
                    begun.add(future)
            if not held:
                del self._held[owner]


def _started(start: Start) -> Future[Constraint]:
    try:
        return start()
    except RequestError as error:
        refused: Future[Constraint] = Future()
        refused.set_exception(error)
        return refused
