"""Rank 0's side of the talk with the workers: it sends each a command, and waits for its answer."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from deepinfer_core.api import EngineDeadError
from deepinfer_core.distributed import messages
from deepinfer_core.distributed.monitor import TimeLimit
from deepinfer_core.distributed.worker import Worker

T = TypeVar("T")

PING_INTERVAL_SECONDS = 1.0
PING_TIMEOUT_SECONDS = 30.0
"""An idle worker has nothing to compile or compute, so this can be far below `rank_timeout`."""


class Executor:
    """While the engine is idle a thread pings the workers, so that a loss shows before a step."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._parallel = worker, worker.parallel
        self.worker_ranks = range(1, self._parallel.world.size)
        self._talking = threading.Lock()
        self._last_talk = time.monotonic()
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._pinger = threading.Thread(target=self._ping, name="deepinfer-ping", daemon=True)
        self._pinger.start()

    def call(self, commands: Mapping[int, Any], meanwhile: Callable[[], T]) -> tuple[T, list[Any]]:
        """Return the result of rank 0's own share of the work, and the workers' answers."""
        with self._talk(self._parallel.step_limit):
            self._parallel.host.send(commands)
            return meanwhile(), self._parallel.host.receive(commands)

    def close(self) -> None:
        """End the workers, and close rank 0's own engine."""
        if os.getpid() != self._pid:  # A fork of rank 0 is ending.
            return
        if threading.current_thread() is self._pinger:  # The garbage collector runs on any thread.
            threading.Thread(target=self.close).start()
            return
        self._closed.set()
        try:
            with suppress(EngineDeadError):
                self._pinger.join()
                self._shut_down()
        finally:
            self._worker.close()

    def _shut_down(self) -> None:
        limit = self._idle_limit("a rank")
        with self._talk(limit):
            self._parallel.monitor.stop()
            commands = dict.fromkeys(self.worker_ranks, messages.SHUTDOWN)
            self._parallel.host.send(commands, timedelta(seconds=limit.seconds))

    def _ping(self) -> None:
        host = self._parallel.host
        with suppress(EngineDeadError):
            while not self._closed.wait(PING_INTERVAL_SECONDS):
                if self._talking.locked() or self._idle_seconds < PING_INTERVAL_SECONDS:
                    continue
                for rank in self.worker_ranks:
                    limit = self._idle_limit(f"rank {rank}")
                    with self._talk(limit):
                        host.send({rank: messages.PING}, timedelta(seconds=limit.seconds))
                        host.receive([rank], timedelta(seconds=limit.seconds))

    @property
    def _idle_seconds(self) -> float:
        return time.monotonic() - self._last_talk

    def _idle_limit(self, who: str) -> TimeLimit:
        seconds = min(PING_TIMEOUT_SECONDS, self._parallel.step_limit.seconds)
        return TimeLimit(seconds, f"{who} did not answer for {seconds:g} s while it was idle")

    @contextmanager
    def _talk(self, limit: TimeLimit) -> Iterator[None]:
        with self._talking, self._parallel.monitor.guard(limit):
            yield
            self._last_talk = time.monotonic()
