"""Tells a step that hangs from one that is only slow."""

from __future__ import annotations

import sys
import traceback

# However busy it looks, a step that lasts this many times the limit counts as hung.
LONGEST_STEP = 10


class Watchdog:
    """Another thread asks it, now and then, whether the stepping thread has moved.

    A large step on a CPU, or one that compiles its kernels, can take minutes, but it moves through
    Python code meanwhile. One that waits for a device, a rank or a lock stays at one instruction.
    """

    def __init__(self, thread_id: int, checks_in_limit: int) -> None:
        self.rounds = 0
        """The stepping thread counts each turn of its loop."""
        self._thread_id, self._most_checks = thread_id, LONGEST_STEP * checks_in_limit
        self._seen_rounds, self._checks = -1, 0
        self._position: list[tuple[object, int]] = []

    def has_moved(self) -> bool:
        if self.rounds != self._seen_rounds:
            self._seen_rounds, self._checks, self._position = self.rounds, 0, []
            return True
        self._checks += 1
        stack = traceback.walk_stack(sys._current_frames().get(self._thread_id))
        before, self._position = self._position, [(f.f_code, f.f_lasti) for f, _ in stack]
        return self._position != before and self._checks < self._most_checks
