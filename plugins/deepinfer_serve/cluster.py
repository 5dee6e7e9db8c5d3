"""The engines behind a router: which are up, and how a job gets to one."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from io import BytesIO
from typing import TypeVar

import aiohttp
import msgspec

from deepinfer_core.api import StartupError
from deepinfer_serve import wire
from deepinfer_serve.balancer import Balancer, Member
from deepinfer_serve.limits import Limits

logger = logging.getLogger("deepinfer")

UNAVAILABLE = "it is draining, or its engine has stopped"
_REFUSALS = {503: UNAVAILABLE, 409: "it has another model"}
POLL_SECONDS = 1.0
SILENCE_SECONDS = 15.0
"""An engine that sends nothing for this long, not even a heartbeat, is lost."""
LOST = (aiohttp.ClientError, TimeoutError, EOFError, msgspec.DecodeError)
"""What talking to an engine raises once it has gone."""

_decode_events = msgspec.msgpack.Decoder(list[wire.Event]).decode


_T = TypeVar("_T")


class Gone(Exception):
    """The engine did not see a job through."""

    def __init__(self, *, had_begun: bool) -> None:
        self.had_begun = had_begun


class Cluster:
    ready: wire.Ready
    watcher: asyncio.Task[None]

    def __init__(self, urls: Sequence[str], session: aiohttp.ClientSession, limits: Limits) -> None:
        self.balancer = Balancer()
        self.counts = Counter(moved_requests=0, lost_jobs=0, handed_over_bytes=0)
        self._urls, self._session, self._limits = urls, session, limits
        self._warned: set[str] = set()

    @property
    def healthy(self) -> bool:
        return bool(self.balancer.serving("decode"))

    def counters(self) -> dict[str, int]:
        waiting = [claim for queue in self.balancer.waiting.values() for claim in queue]
        members = self.balancer.members.values()
        prefilling = sum(member.tokens for member in members if member.stage == "prefill")
        return dict(self.counts) | {
            "engines": sum(member.up for member in members),
            "running": sum(member.sequences for member in members),
            "waiting": sum(claim.sequences for claim in waiting),
            "queued_tokens": prefilling + sum(claim.prompt.tokens for claim in waiting),
        }

    async def send(
        self, member: Member, job: wire.Job, holds: ExitStack
    ) -> AsyncGenerator[list[wire.Event], None]:
        """If the job leaves a parcel, its connection stays open in `holds`, and so it is held."""
        body = BytesIO(msgspec.msgpack.encode(job))
        try:
            async with asyncio.timeout(self._limits.transfer_seconds):
                response = await self._session.post(
                    f"{member.name}/cluster/jobs", data=body, allow_redirects=False
                )
            body.close()
            with ExitStack() as connection:
                connection.callback(response.close)
                response.raise_for_status()
                while True:
                    events = _decode_events(await wire.read_frame(response.content.readexactly))
                    events = [event for event in events if not isinstance(event, wire.Alive)]
                    if events and not isinstance(events[-1], wire.INTERIM):
                        break
                    if events:
                        yield events
                if isinstance(state := events[-1], wire.State) and state.parcel:
                    state.parcel.holder = member.name
                    self.counts["handed_over_bytes"] += state.parcel.nbytes
                    holds.push(connection.pop_all())
                else:
                    await response.read()  # Only then can the connection be used again.
        except LOST as error:
            self.take_down(member, cause := cause_of(error))
            refused = cause in _REFUSALS.values()
            unsent = refused or isinstance(error, aiohttp.ClientConnectorError)
            raise Gone(had_begun=not unsent) from error
        wire.raise_if_refused(events[-1])
        yield events

    def take_down(self, member: Member, cause: str) -> None:
        """Give an engine no more work until it answers a poll again."""
        if member.up:
            member.up = False
            logger.warning("%s gets no more work: %s", member.name, cause)

    async def find_engines(self) -> None:
        """Wait for an engine that decodes. Serve the model that most engines have, or the first."""
        while not hasattr(self, "ready"):
            answers = zip(
                self._urls, await asyncio.gather(*map(self._ask, self._urls)), strict=True
            )
            found = {url: info for url, info in answers if info}
            votes = {
                url: sum(not _differences(info, other) for other in found.values())
                for url, info in found.items()
                if info.role in ("all", "decode")
            }
            if votes:
                with suppress(aiohttp.ClientError, TimeoutError):
                    chosen = max(votes, key=votes.__getitem__)
                    self.ready = await self._get(chosen, "?vocabulary", wire.Ready)
                    break
            self._warn_once("waiting for an engine that decodes")
            await asyncio.sleep(POLL_SECONDS)
        await asyncio.gather(*map(self._poll, self._urls))

    async def watch(self) -> None:
        async def follow(url: str) -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                await self._poll(url)

        await asyncio.gather(*map(follow, self._urls))

    async def _ask(self, url: str) -> wire.Info | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            return await self._get(url, "", wire.Info)
        return None

    async def _poll(self, url: str) -> None:
        member, ours = self.balancer.members.get(url), self.ready.info
        try:
            info = await self._get(url, "", wire.Info)
            if differences := ", ".join(_differences(info, ours)):
                raise StartupError(f"{url} gets no work: it differs in its model's {differences}")
        except (aiohttp.ClientError, TimeoutError, StartupError) as error:
            if member:
                self.take_down(member, cause_of(error))
            if isinstance(error, StartupError):
                self._warn_once(str(error))
            return
        if info.state_identity != ours.state_identity:
            self._warn_once(f"{url} has other numerics or another drafter, so it shares no state")
        if not (member and member.up and member.info == info):
            logger.info("%s is up, in the role %s", url, info.role)
            # If it was only out of reach for a moment, it still has its other jobs.
            member = member if member and member.info == info else Member(url, info)
            member.up = True
            self.balancer.add(member)

    async def _get(self, url: str, query: str, kind: type[_T]) -> _T:
        async with self._session.get(
            f"{url}/cluster/engine{query}", allow_redirects=False
        ) as reply:
            if reply.status in (401, 404):
                raise StartupError(f"{url} was not started with this --cluster-key")
            reply.raise_for_status()
            try:
                return msgspec.msgpack.decode(await reply.read(), type=kind)
            except msgspec.DecodeError:
                raise StartupError(f"{url} is not an engine of this release") from None

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _differences(one: wire.Info, other: wire.Info) -> list[str]:
    """Return the parts in which two engines' models differ."""
    first, second = ({"name": info.model, **(info.model_identity or {})} for info in (one, other))
    return [part for part in first | second if first.get(part) != second.get(part)]


def cause_of(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return _REFUSALS.get(error.status, f"HTTP {error.status}")
    return type(error).__name__


def engine_session(key: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {key}"},
        timeout=aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
        read_bufsize=1 << 20,
    )


@asynccontextmanager
async def join_cluster(urls: Sequence[str], key: str, limits: Limits) -> AsyncIterator[Cluster]:
    async with engine_session(key) as session:
        cluster = Cluster(urls, session, limits)
        await cluster.find_engines()
        cluster.watcher = asyncio.create_task(cluster.watch())
        try:
            yield cluster
        finally:
            cluster.watcher.cancel()
