"""Ctrl-C on rank 0. The first waits for the end of the step, and a second ends the engine."""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

MAX_SIGNALS = 4096


class Interrupts:
    """Python runs no handler while the main thread waits in gloo or for a device.

    It does write each signal's number to a socket at once, where another thread can see it.
    """

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def count(self) -> int:
        """Return the presses since `counted` was entered. Any thread may call it."""
        try:
            return self._reader.recv(MAX_SIGNALS, socket.MSG_PEEK).count(signal.SIGINT)
        except OSError:
            return 0

    @contextmanager
    def counted(self) -> Iterator[None]:
        if not _handles_interrupts():
            yield
            return
        previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            with suppress(OSError):
                arrived = self._reader.recv(MAX_SIGNALS)
                if previous >= 0:  # An event loop learns of its signals in the same way.
                    os.write(previous, arrived)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C in the midst of a collective would leave the ranks out of step for good."""
    handler = signal.getsignal(signal.SIGINT)
    if not (_handles_interrupts() and callable(handler)):
        yield
        return
    frames: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if frames:  # The user insists.
            handler(number, frames.pop())
        frames.append(frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


def _handles_interrupts() -> bool:
    return threading.current_thread() is threading.main_thread()
