"""What is the same for every library: end tokens, and the limit on slow constraints."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from deepinfer_core.api import Constraint, Matcher, RequestError
from deepinfer_structured.backends import Cursor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Every request in a step waits for each mask and each advance. Together they ordinarily take well
# under 0.1 ms.
SECONDS_PER_TOKEN = 0.01
SPARE_SECONDS = 1.0
# The outputs of a request meet a slow place in their grammar together. Were each to use up its own
# spare time, a large `n` would hold up the others for minutes before it failed.
SHARED_SPARE_SECONDS = 10.0
# A sound grammar can have slow masks, but only an ambiguous one is slow to advance.
ADVANCE_WEIGHT = 10

A = TypeVar("A")
R = TypeVar("R")


class _Allowance:
    """Spare CPU time, of which each token gives some back."""

    def __init__(self, seconds: float) -> None:
        self.seconds = self._most = seconds
        self.watched = False
        """Time is counted only once some work has seemed slow."""

    def add(self, seconds: float) -> None:
        self.seconds = min(self.seconds + seconds, self._most)


@dataclass(frozen=True)
class CompiledConstraint(Constraint):
    start: Callable[[], Cursor]
    spellings: list[bytes]
    shared: _Allowance | None = None

    def matcher(self, end_token_ids: Collection[int]) -> Matcher:
        shared = self.shared or _Allowance(SHARED_SPARE_SECONDS)
        return _Matcher(self.start(), self.spellings, frozenset(end_token_ids), shared)

    def for_request(self) -> Constraint:
        return replace(self, shared=_Allowance(SHARED_SPARE_SECONDS))


class _Matcher(Matcher):
    def __init__(
        self, cursor: Cursor, spellings: list[bytes], ends: frozenset[int], shared: _Allowance
    ) -> None:
        self._cursor = cursor
        self._spellings = spellings
        self._ends = ends
        # A cursor allows an end token only as text, so one that spells nothing is never in its way.
        self._spelled_ends = [end for end in ends if self._is_spelled(end)]
        self._ends_taken = 0
        self._own, self._shared = _Allowance(SPARE_SECONDS), shared

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        if self._ends_taken:
            mask[:] = 0
        else:
            self._timed(self._cursor.fill_mask, mask)
        if self._cursor.complete():
            for end in self._ends:
                mask[end // 32] |= _bit(end % 32)
        else:
            for end in self._spelled_ends:
                mask[end // 32] &= ~_bit(end % 32)

    def advance(self, token_id: int) -> bool:
        if token_id in self._ends:
            complete = self._cursor.complete()
            self._ends_taken += complete
            return complete
        usable = self._is_spelled(token_id) and not self._ends_taken
        if self._shared.watched:
            self._add_time(SECONDS_PER_TOKEN)
        return usable and self._timed(self._cursor.advance, token_id, ADVANCE_WEIGHT)

    def rollback(self, count: int) -> None:
        ends = min(count, self._ends_taken)
        self._ends_taken -= ends
        for _ in range(count - ends):
            self._cursor.rollback()

    def _is_spelled(self, token_id: int) -> bool:
        return 0 <= token_id < len(self._spellings) and self._spellings[token_id] != b""

    def _timed(self, work: Callable[[A], R], argument: A, weight: int = 1) -> R:
        if not self._shared.watched:
            # The wall clock is cheaper to read, but a busy machine runs it up, so it only warns.
            started = time.perf_counter()
            result = work(argument)
            self._shared.watched = (time.perf_counter() - started) * weight > SECONDS_PER_TOKEN / 2
            return result
        if min(self._own.seconds, self._shared.seconds) < 0:
            raise RequestError(
                "the constraint takes so long for each token that it would hold up other requests; "
                "an ambiguous grammar is the usual cause"
            )
        started = time.thread_time()
        result = work(argument)
        seconds = time.thread_time() - started
        # One pause of the garbage collector must not count many times over.
        self._add_time(-min(seconds * weight, seconds + SPARE_SECONDS / 10))
        return result

    def _add_time(self, seconds: float) -> None:
        self._own.add(seconds)
        self._shared.add(seconds)


def _bit(index: int) -> int:
    """Return a word with one bit set, as a signed 32-bit integer."""
    return 1 << index if index < 31 else -(1 << 31)
