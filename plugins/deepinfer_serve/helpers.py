"""Helper processes, for the work on a request that takes long in Python.

Parsing, rendering, tokenising and decoding images hold the GIL, so on a thread they would still
stall the event loop or the engine's step. `ProcessPoolExecutor` can neither end one task nor
choose whose turn is next, and it breaks for everyone when one of its processes dies.

The pickles here pass only between this process and its own children.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple, cast

from deepinfer_serve import wire
from deepinfer_serve.child import Child, connect_to_parent, read_frames
from deepinfer_serve.errors import Refusal
from deepinfer_serve.served import ServedModel

Args = TypeVarTuple("Args")
T = TypeVar("T")

SMALL_BYTES = 16 << 10
"""Work on less than this takes about a millisecond, and may be done where it comes up."""
# Much small work adds up. Beyond this rate, and a burst of this many seconds, it is sent too.
SMALL_BYTES_PER_SECOND, BURST_SECONDS = 512 << 10, 4
HEAVY_BYTES = 1 << 20
"""Work on more than this may take seconds, and gets only half of the processes."""


@dataclass(frozen=True)
class Load:
    """Whose work it is, and how many bytes it is on."""

    client: str
    nbytes: int

    @property
    def heavy(self) -> bool:
        return self.nbytes > HEAVY_BYTES


class Helpers:
    """A process starts when it is first needed. Clients take turns."""

    def __init__(self, model: ServedModel, timeout: float, count: int | None = None) -> None:
        self.model, self._timeout = model, timeout
        count = count or max(2, min(8, (os.cpu_count() or 1) // 2))
        self._all = [_Helper(model) for _ in range(count)]
        self._free = self._all.copy()
        self._heavy_places = count // 2
        self._lines: dict[tuple[str, bool], deque[asyncio.Future[_Helper]]] = {}
        self._paid_until = 0.0
        self._tasks: set[asyncio.Task[Any]] = set()

    def may_stay(self, load: Load) -> bool:
        """Return whether some work may be done outside the helpers, and if so count it."""
        now = time.monotonic()
        paid_until = max(self._paid_until, now) + load.nbytes / SMALL_BYTES_PER_SECOND
        if load.nbytes > SMALL_BYTES or paid_until > now + BURST_SECONDS:
            return False
        self._paid_until = paid_until
        return True

    async def run(self, load: Load, function: Callable[[ServedModel, *Args], T], *args: *Args) -> T:
        if self.may_stay(load):
            return function(self.model, *args)
        return await self.send(load, function, *args)

    async def send(
        self, load: Load, function: Callable[[ServedModel, *Args], T], *args: *Args
    ) -> T:
        helper = await self._turn(load)
        # It goes on if its client leaves: a new process costs more than most work does.
        task = asyncio.create_task(helper.call((function, args), self._timeout))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)
        task.add_done_callback(lambda _: self._release(helper, load))
        outcome = await asyncio.shield(task)
        if isinstance(outcome, Refusal):
            raise outcome
        return cast(T, outcome)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        for helper in self._all:
            await helper.stop()

    async def _turn(self, load: Load) -> _Helper:
        turn: asyncio.Future[_Helper] = asyncio.Future()
        self._lines.setdefault((load.client, load.heavy), deque()).append(turn)
        self._deal()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._release(turn.result(), load)
            raise

    def _release(self, helper: _Helper, load: Load) -> None:
        self._free.append(helper)
        self._heavy_places += load.heavy
        self._deal()

    def _deal(self) -> None:
        while self._free:
            key = next((key for key in self._lines if self._heavy_places or not key[1]), None)
            if key is None:
                return
            line = self._lines.pop(key)
            if not (turn := line.popleft()).cancelled():
                turn.set_result(self._free.pop())
                self._heavy_places -= key[1]
            if line:
                self._lines[key] = line


class _Helper:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._child: Child | None = None

    async def call(self, work: object, timeout: float) -> object:
        """Return what the work returns, or a `Refusal`."""
        try:
            if self._child and self._child.reader.at_eof():  # It died while it had no work.
                await self.stop()
            if self._child is None:
                self._child = await Child.start(__name__)
                await self._ask(self._model)
            async with asyncio.timeout(timeout):
                return await self._ask(work)
        except TimeoutError:
            await self.stop()
            return Refusal(400, f"the request takes more than {timeout:g} s to prepare")
        except (EOFError, OSError):
            await self.stop()
            return Refusal(500, "the process that was preparing the request has died")

    async def stop(self) -> None:
        if child := self._child:
            self._child = None
            await child.stop(0)

    async def _ask(self, message: object) -> object:
        assert self._child
        self._child.writer.write(_frame(pickle.dumps(message)))
        return pickle.loads(await wire.read_frame(self._child.reader.readexactly))


def _frame(data: bytes) -> bytes:
    return len(data).to_bytes(wire.LENGTH_BYTES) + data


def _work(channel: socket.socket) -> None:
    frames = read_frames(channel)
    model: ServedModel = pickle.loads(next(frames))
    channel.sendall(_frame(pickle.dumps(None)))
    for frame in frames:
        try:
            function, args = pickle.loads(frame)
            outcome = pickle.dumps(function(model, *args))
        except Exception as error:
            outcome = pickle.dumps(Refusal.of(error))
        channel.sendall(_frame(outcome))


if __name__ == "__main__":
    os.nice(5)  # Where cores are few, the step and the streams come first.
    with suppress(ConnectionError, StopIteration):
        _work(connect_to_parent())
