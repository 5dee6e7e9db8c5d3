"""The server's end of its engine process."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import msgspec
from msgspec.structs import replace

from deepinfer_core.api import Settings, StartupError
from deepinfer_serve import wire
from deepinfer_serve.child import Child
from deepinfer_serve.errors import Refusal, unavailable
from deepinfer_serve.helpers import Helpers, Load
from deepinfer_serve.limits import Limits
from deepinfer_serve.prepare import Pickled, prepare_in_helper
from deepinfer_serve.served import ServedModel

logger = logging.getLogger("deepinfer")

HEARTBEAT_SECONDS = 2.0
# The engine has this long to finish saving to a cache store.
EXIT_SECONDS = 8.0
# During a longer step, /metrics has the counters from before it.
COUNTERS_SECONDS = 2.0


class _Inbox:
    """The events of one order. Unlike a queue's, they are taken all at once."""

    __slots__ = ("_events", "_waiter")

    def __init__(self) -> None:
        self._events: list[wire.Event] = []
        self._waiter: asyncio.Future[None] | None = None

    def put(self, event: wire.Event) -> None:
        self._events.append(event)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def take(self) -> list[wire.Event]:
        if not self._events:
            self._waiter = asyncio.Future()
            await self._waiter
        events, self._events = self._events, []
        return events


class EngineProcess:
    """Implements `wire.Backend`."""

    def __init__(
        self,
        hello: wire.Hello,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        limits: Limits,
    ) -> None:
        self.ready, info = hello.ready, hello.ready.info
        model = ServedModel(
            info.model, info.max_model_len, self.ready.vocabulary, hello.pickled_encoder
        )
        self.helpers = Helpers(model, limits.helper_seconds)
        self._writer, self._hang_seconds = writer, limits.hang_seconds
        self._numbers = itertools.count()
        self._inboxes: dict[int, _Inbox] = {}
        self._routed: set[int] = set()
        self._movable: set[int] = set()
        self._moving = False
        self._missed_pulses = 0
        self._counters: dict[str, int] = {}
        self._counting: asyncio.Task[None] | None = None
        self._timers = [asyncio.create_task(self._watch()), asyncio.create_task(self._beat())]
        self.listener = asyncio.create_task(self._listen(reader))
        """Ends when the engine does."""

    def check_health(self) -> None:
        if self.listener.done():
            raise unavailable("the engine has stopped")
        if self._missed_pulses >= wire.PULSES_IN_LIMIT:
            raise unavailable(self._hangs)

    async def run(
        self,
        job: wire.Job,
        hold: wire.Hold,
        *,
        routed: bool = False,
        entries: AsyncGenerator[wire.Entry, None] | None = None,
    ) -> AsyncGenerator[list[wire.Event], None]:
        """A routed job gets heartbeats, and can be moved."""
        self.check_health()
        if routed:
            # So the router can tell a job that has killed this engine from one that came too late.
            yield [wire.Alive()]
        number, ended, starting = self._open(), False, None
        inbox, load = self._inboxes[number], Load(job.client, job.nbytes)
        if routed:
            self._routed.add(number)
        try:
            helped = self.helpers.model.pickled_encoder and not self.helpers.may_stay(load)
            if helped or entries:
                slowly = self._start(number, job, hold, load if helped else None, entries)
                starting = asyncio.create_task(slowly)
            else:
                self._submit(number, job, None, hold)
            while not ended:
                events = await inbox.take()
                ended = not isinstance(events[-1], wire.INTERIM)
                wire.raise_if_refused(events[-1])
                yield events
        finally:
            if starting:
                starting.cancel()
            self._routed.discard(number)
            self._movable.discard(number)
            if self._inboxes.pop(number, None):
                self._tell(number, wire.Cancel())

    async def counters(self) -> dict[str, int]:
        """However many ask, the engine counts for one at a time."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        await asyncio.wait([self._counting], timeout=COUNTERS_SECONDS)
        return self._counters

    async def profile(self, seconds: float, path: str) -> None:
        await self._ask(wire.Profile(seconds, path))

    async def train(self, order: wire.Train) -> dict[str, int]:
        return await self._ask(order)

    def move_routed_jobs(self) -> None:
        """Those that are still on their way to the engine move as soon as they reach it."""
        self._moving = True
        for number in list(self._movable):
            self._tell(number, wire.Move())

    async def aclose(self) -> None:
        for timer in self._timers:
            timer.cancel()
        await self.helpers.aclose()

    @property
    def _hangs(self) -> str:
        return f"the engine has made no progress for {self._hang_seconds:g} s"

    async def _start(
        self,
        number: int,
        job: wire.Job,
        hold: wire.Hold,
        load: Load | None,
        entries: AsyncGenerator[wire.Entry, None] | None,
    ) -> None:
        """Submit a job that first needs a helper process, or state from another engine."""
        try:
            prepared = None
            if load:
                outcome = await self.helpers.send(load, prepare_in_helper, replace(job, resume=[]))
                if not isinstance(outcome, Pickled):
                    self._deliver(number, outcome)
                    return
                prepared = outcome
            if entries:
                await self._pass_on(number, entries)
            if number in self._inboxes:
                self._submit(number, job, prepared, hold)
        except Exception as error:
            self._tell(number, wire.Cancel())
            self._deliver(number, wire.Refused.of(error))

    async def _pass_on(self, number: int, entries: AsyncGenerator[wire.Entry, None]) -> None:
        with suppress(ConnectionError):  # The listener reports the engine's end.
            async with aclosing(entries):
                async for entry in entries:
                    if number not in self._inboxes:
                        return
                    self._tell(number, entry)
                    await self._writer.drain()

    def _submit(
        self, number: int, job: wire.Job, prepared: Pickled | None, hold: wire.Hold
    ) -> None:
        if prepared:
            hold(len(prepared.data))
            order = wire.Run(replace(job, body=b"", images={}), prepared.data)
            prompt_tokens = prepared.prompt_tokens
        else:
            order, prompt_tokens = wire.Run(job), min(len(job.body), self.ready.info.max_model_len)
        hold(job.engine_bytes(prompt_tokens))
        self._tell(number, order)
        if number in self._routed and job.task == "decode":
            self._movable.add(number)
            if self._moving:
                self._tell(number, wire.Move())

    async def _count(self) -> None:
        with suppress(Refusal):
            self._counters = await self._ask(wire.Count())

    async def _ask(self, order: wire.Count | wire.Profile | wire.Train) -> dict[str, int]:
        self._tell(number := self._open(), order)
        [event] = await self._inboxes[number].take()
        wire.raise_if_refused(event)
        assert isinstance(event, wire.Counters)
        return event.values

    def _open(self) -> int:
        """Number an order. It has an inbox until its last event has come."""
        self.check_health()
        self._inboxes[number := next(self._numbers)] = _Inbox()
        return number

    def _deliver(self, number: int, event: wire.Event) -> None:
        if inbox := self._inboxes.get(number):
            inbox.put(event)
            if not isinstance(event, wire.INTERIM):
                del self._inboxes[number]

    def _tell(self, number: int, order: wire.Order) -> None:
        if not (self.listener.done() or self._writer.is_closing()):
            self._writer.write(wire.frame((number, order)))

    def _fail_all(self, cause: str) -> None:
        for number, inbox in self._inboxes.items():
            inbox.put(wire.Refused(cause, 503))
            self._tell(number, wire.Cancel())
        self._inboxes.clear()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        decode = msgspec.msgpack.Decoder(wire.News).decode
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    news = decode(await wire.read_frame(reader.readexactly))
                    if not news:
                        self._take_pulse()
                    for number, event in news:
                        whole = wire.restored(event) if isinstance(event, tuple) else event
                        self._deliver(number, whole)
        finally:
            self._writer.close()
            self._fail_all("the engine has stopped")

    def _take_pulse(self) -> None:
        if self._missed_pulses >= wire.PULSES_IN_LIMIT:
            logger.info("the engine goes on")
        self._missed_pulses = 0

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            for number in self._routed & self._inboxes.keys():
                self._inboxes[number].put(wire.Alive())

    async def _watch(self) -> None:
        """It counts its own turns, so that a pause of this process is not the engine's."""
        while True:
            await asyncio.sleep(self._hang_seconds / wire.PULSES_IN_LIMIT)
            self._missed_pulses += 1
            if self._missed_pulses == wire.PULSES_IN_LIMIT:
                logger.error("%s", self._hangs)
                self._fail_all(self._hangs)


@asynccontextmanager
async def start_engine(
    settings: Settings, limits: Limits, *, name: str | None, role: wire.Role, clustered: bool
) -> AsyncIterator[EngineProcess]:
    child, patience = await Child.start("deepinfer_serve.worker"), 0.0
    try:
        start = wire.Start(settings.model_dump(exclude_unset=True), clustered, limits.hang_seconds)
        child.writer.write(wire.frame(start))
        try:
            frame = await wire.read_frame(child.reader.readexactly)
        except (EOFError, ConnectionError):
            status = await child.process.wait()
            raise StartupError(f"the engine's process ended with status {status}") from None
        hello = msgspec.msgpack.Decoder(wire.Hello | wire.Refused).decode(frame)
        if isinstance(hello, wire.Refused):
            raise StartupError(hello.message)
        info, patience = hello.ready.info, EXIT_SECONDS
        info.model, info.role = name or info.model, role
        engine = EngineProcess(hello, child.reader, child.writer, limits)
        async with aclosing(engine):
            yield engine
    finally:
        await child.stop(patience)
