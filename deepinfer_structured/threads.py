"""A pool of threads that does not keep the program from ending.

The standard one makes an exiting program wait for its tasks, before anything can interrupt them.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Threads(Generic[T]):
    """Has a thread only while there is a task for it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._running = 0
        self._waiting: deque[tuple[Callable[[], T], Future[T]]] = deque()
        self._changed = threading.Condition()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._waiting.append((task, future))
            if self._running < self._limit:
                threading.Thread(target=self._work, name=__name__, daemon=True).start()
                self._running += 1
        return future

    def join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running)

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._running -= 1
                    self._changed.notify_all()
                    return
                task, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except BaseException as error:  # A panic in Rust is not an `Exception`.
                    future.set_exception(error)
