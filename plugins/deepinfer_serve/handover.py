"""A request's state on its way from one engine's server straight to another's.

The router only tells the second where to fetch it. The first holds it in host memory, and no longer
than the router's job stays open, so nothing waits for a peer that has gone. State only saves work:
whatever does not arrive is computed.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from deepinfer_serve import wire
from deepinfer_serve.cluster import LOST, cause_of, engine_session
from deepinfer_serve.errors import Refusal
from deepinfer_serve.limits import Limits
from deepinfer_serve.process import HEARTBEAT_SECONDS, EngineProcess

logger = logging.getLogger("deepinfer")

_decode_entry = msgspec.msgpack.Decoder(wire.Entry | None).decode


@dataclass
class _Held:
    entries: deque[wire.Entry]
    taken: bool = False
    sent: asyncio.Event = field(default_factory=asyncio.Event)


class Handover:
    """Runs a router's jobs, with the state that they bring and the state that they leave."""

    def __init__(self, engine: EngineProcess, key: str, limits: Limits) -> None:
        self._engine, self._session = engine, engine_session(key)
        self._hold_seconds = limits.transfer_seconds
        self._held: dict[str, _Held] = {}
        self._failing: set[str] = set()
        self._counts = Counter(fetched_state_bytes=0, fetch_milliseconds=0, failed_fetches=0)

    def counters(self) -> dict[str, int]:
        held = sum(len(entry.data) for each in self._held.values() for entry in each.entries)
        return dict(self._counts, held_state_bytes=held)

    async def run(self, job: wire.Job, hold: wire.Hold) -> AsyncGenerator[list[wire.Event], None]:
        """After a `State` with a parcel come only heartbeats, for as long as that is held."""
        outgoing: deque[wire.Entry] = deque()
        # The engine that decodes needs the images' vectors too, if it is preempted.
        passed_on = outgoing if job.task == "prefill" else deque(maxlen=0)
        incoming = self._fetch(job.parcel, passed_on) if job.parcel else None
        async with aclosing(self._engine.run(job, hold, routed=True, entries=incoming)) as batches:
            async for batch in batches:
                outgoing += (event for event in batch if isinstance(event, wire.Entry))
                events: list[wire.Event] = [e for e in batch if not isinstance(e, wire.Entry)]
                if outgoing and isinstance(state := batch[-1], wire.State):
                    break
                if events:
                    yield events
            else:
                return
        parcel = wire.Parcel(secrets.token_hex(), sum(len(entry.data) for entry in outgoing))
        self._held[parcel.name] = held = _Held(outgoing)
        try:
            yield [*events[:-1], replace(state, parcel=parcel)]
            deadline = time.monotonic() + self._hold_seconds
            while held.taken or time.monotonic() < deadline:
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_SECONDS):
                        await held.sent.wait()
                        return
                yield [wire.Alive()]
        finally:
            del self._held[parcel.name]

    async def give(self, name: str) -> AsyncGenerator[bytes, None]:
        """Yield a parcel as frames, and let go of each entry as it leaves."""
        if not (held := self._held.get(name)) or held.taken:
            raise Refusal(410, "this state is no longer held")
        held.taken = True
        try:
            while held.entries:
                yield bytes(wire.frame(held.entries.popleft()))
                await asyncio.sleep(0)  # A peer that keeps up must not stop this server's streams.
            yield bytes(wire.frame(None))
        finally:
            held.sent.set()

    async def aclose(self) -> None:
        await self._session.close()

    async def _fetch(
        self, parcel: wire.Parcel, copies: deque[wire.Entry]
    ) -> AsyncGenerator[wire.Entry, None]:
        began, url = time.monotonic(), f"{parcel.holder}/cluster/state/{parcel.name}"
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                response.raise_for_status()
                while entry := _decode_entry(await wire.read_frame(response.content.readexactly)):
                    self._counts["fetched_state_bytes"] += len(entry.data)
                    copies.append(entry)
                    yield entry
                await response.read()  # Only then can the connection be used again.
            self._failing.discard(parcel.holder)
        except LOST as error:
            self._counts["failed_fetches"] += 1
            if parcel.holder not in self._failing:
                self._failing.add(parcel.holder)
                problem = "state could not be fetched from %s (%s), so it is computed here"
                logger.warning(problem, parcel.holder, cause_of(error))
        finally:
            self._counts["fetch_milliseconds"] += round(1000 * (time.monotonic() - began))
