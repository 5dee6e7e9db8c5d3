"""The server's end of its engine process."""

from __future__ import annotations

import asyncio
import itertools
import socket
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import msgspec

from deepinfer_core.api import RequestError, Settings, StartupError
from deepinfer_serve import wire

HEARTBEAT_SECONDS = 2.0
# The engine has this long to finish saving to a cache store.
EXIT_SECONDS = 8.0
READ_AHEAD_BYTES = 16 << 20


class EngineProcess:
    """Implements `wire.Backend`."""

    def __init__(
        self, ready: wire.Ready, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.ready = ready
        self._writer = writer
        self._numbers = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[wire.Event | None]] = {}
        self._routed: dict[int, wire.Job] = {}
        self.listener = asyncio.create_task(self._listen(reader))
        """Ends when the engine does."""

    @property
    def healthy(self) -> bool:
        return not self.listener.done()

    def run(self, job: wire.Job, *, routed: bool = False) -> AsyncGenerator[wire.Event, None]:
        """A routed job gets heartbeats, and can be moved."""
        return self._ask(wire.Run(job), job if routed else None)

    async def counters(self) -> dict[str, int]:
        return await self._counted(wire.Count())

    async def profile(self, seconds: float, path: str) -> None:
        await self._counted(wire.Profile(seconds, path))

    def move_routed_jobs(self) -> None:
        for number, job in self._routed.items():
            if job.task == "decode":
                self._tell(number, wire.Move())

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for number in self._routed:
                self._inboxes[number].put_nowait(wire.Alive())

    async def _counted(self, order: wire.Order) -> dict[str, int]:
        async with aclosing(self._ask(order, None)) as events:
            event = await anext(events)
        assert isinstance(event, wire.Counters)
        return event.values

    async def _ask(
        self, order: wire.Order, routed: wire.Job | None
    ) -> AsyncGenerator[wire.Event, None]:
        number, ended = next(self._numbers), False
        inbox = self._inboxes[number] = asyncio.Queue()
        if routed:
            self._routed[number] = routed
            # So the router can tell a job that has killed this engine from one that came too late.
            if self.healthy:
                inbox.put_nowait(wire.Alive())
        try:
            self._tell(number, order)
            if routed:
                routed.entries = {}  # They can be gigabytes, and the job may run for minutes.
            while not ended:
                if not (self.healthy or inbox.qsize()) or not (event := await inbox.get()):
                    raise wire.Unavailable("the engine has stopped")
                ended = not isinstance(event, wire.INTERIM)
                if isinstance(event, wire.Refused):
                    raise RequestError(event.message)
                yield event
        finally:
            del self._inboxes[number]
            self._routed.pop(number, None)
            if not ended:
                self._tell(number, wire.Cancel())

    def _tell(self, number: int, order: wire.Order) -> None:
        if self.healthy and not self._writer.is_closing():
            self._writer.write(wire.frame((number, order)))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        decode = msgspec.msgpack.Decoder(list[tuple[int, wire.Event]]).decode
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    for number, event in decode(await wire.read_frame(reader.readexactly)):
                        if inbox := self._inboxes.get(number):
                            inbox.put_nowait(event)
        finally:
            for inbox in self._inboxes.values():
                inbox.put_nowait(None)


@asynccontextmanager
async def start_engine(settings: Settings, *, clustered: bool) -> AsyncIterator[EngineProcess]:
    ours, theirs = socket.socketpair()
    with theirs:
        command = (sys.executable, "-P", "-m", "deepinfer_serve.worker", str(theirs.fileno()))
        process = await asyncio.create_subprocess_exec(*command, pass_fds=[theirs.fileno()])
    reader, writer = await asyncio.open_connection(sock=ours, limit=READ_AHEAD_BYTES)
    patience = 0.0
    try:
        writer.write(wire.frame((settings.model_dump(exclude_unset=True), clustered)))
        try:
            hello = await wire.read_frame(reader.readexactly)
        except (EOFError, ConnectionError):
            status = await process.wait()
            raise StartupError(f"the engine's process ended with status {status}") from None
        ready = msgspec.msgpack.Decoder(wire.Ready | wire.Refused).decode(hello)
        if isinstance(ready, wire.Refused):
            raise StartupError(ready.message)
        engine, patience = EngineProcess(ready, reader, writer), EXIT_SECONDS
        heart = asyncio.create_task(engine.beat())
        yield engine
        heart.cancel()
    finally:
        writer.close()
        try:
            async with asyncio.timeout(patience):
                await process.wait()
        except TimeoutError:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
