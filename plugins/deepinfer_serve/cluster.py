"""The engines behind a router: which are up, and how a job gets to one."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from typing import TypeVar

import aiohttp
import msgspec

from deepinfer_core.api import RequestError, StartupError
from deepinfer_serve import wire
from deepinfer_serve.balancer import Balancer, Member
from deepinfer_serve.gate import TRANSFER_SECONDS

logger = logging.getLogger("deepinfer")

DRAINING = "it is draining"
POLL_SECONDS = 1.0
SILENCE_SECONDS = 15.0
"""An engine that sends nothing for this long, not even a heartbeat, is lost."""

_decode_event = msgspec.msgpack.Decoder(wire.Event).decode


_T = TypeVar("_T")


class Gone(Exception):
    """The engine did not see a job through."""

    def __init__(self, *, had_begun: bool) -> None:
        self.had_begun = had_begun


class Cluster:
    ready: wire.Ready
    watcher: asyncio.Task[None]

    def __init__(self, urls: Sequence[str], session: aiohttp.ClientSession) -> None:
        self.balancer = Balancer()
        self.counts = Counter(moved_requests=0, lost_jobs=0, handed_over_bytes=0)
        self._urls, self._session = urls, session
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

    async def send(self, member: Member, job: wire.Job) -> AsyncGenerator[wire.Event, None]:
        body = BytesIO(msgspec.msgpack.encode(job))
        self.counts["handed_over_bytes"] += sum(map(len, job.entries.values()))
        del job  # Its entries need not stay in memory while it runs.
        try:
            async with asyncio.timeout(TRANSFER_SECONDS):
                response = await self._session.post(
                    f"{member.name}/cluster/jobs", data=body, allow_redirects=False
                )
            body.close()
            async with response:
                response.raise_for_status()
                while True:
                    event = _decode_event(await wire.read_frame(response.content.readexactly))
                    if isinstance(event, wire.Refused):
                        raise RequestError(event.message)
                    if not isinstance(event, wire.INTERIM):
                        await response.read()  # Only then can the connection be used again.
                        break
                    if not isinstance(event, wire.Alive):
                        yield event
        except (aiohttp.ClientError, TimeoutError, EOFError, msgspec.DecodeError) as error:
            self.take_down(member, _cause(error))
            unsent = _cause(error) == DRAINING or isinstance(error, aiohttp.ClientConnectorError)
            raise Gone(had_begun=not unsent) from error
        yield event

    def take_down(self, member: Member, cause: str) -> None:
        """Give an engine no more work until it answers a poll again."""
        if member.up:
            member.up = False
            logger.warning("%s gets no more work: %s", member.name, cause)

    async def find_engines(self) -> None:
        """Wait for an engine that decodes, and take the model from it."""
        while not hasattr(self, "ready"):
            for url in self._urls:
                with suppress(aiohttp.ClientError, TimeoutError):
                    ready = await self._get(url, "?vocabulary", wire.Ready)
                    if ready.info.role in ("all", "decode"):
                        self.ready = ready
                        break
            else:
                self._warn_once("waiting for an engine that decodes")
                await asyncio.sleep(POLL_SECONDS)
        await asyncio.gather(*map(self._poll, self._urls))

    async def watch(self) -> None:
        async def follow(url: str) -> None:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                await self._poll(url)

        await asyncio.gather(*map(follow, self._urls))

    async def _poll(self, url: str) -> None:
        member, ours = self.balancer.members.get(url), self.ready.info
        try:
            info = await self._get(url, "", wire.Info)
            if info.model != ours.model:
                raise StartupError(f"{url} serves {info.model!r}, not {ours.model!r}")
        except (aiohttp.ClientError, TimeoutError, StartupError) as error:
            if member:
                self.take_down(member, _cause(error))
            if isinstance(error, StartupError):
                self._warn_once(str(error))
            return
        if info.identity != ours.identity:
            self._warn_once(f"{url} has other weights or numerics, and cannot exchange state")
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


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return DRAINING if error.status == 503 else f"HTTP {error.status}"
    return type(error).__name__


@asynccontextmanager
async def join_cluster(urls: Sequence[str], key: str) -> AsyncIterator[Cluster]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {key}"},
        timeout=aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS),
        read_bufsize=1 << 20,
    ) as session:
        cluster = Cluster(urls, session)
        await cluster.find_engines()
        cluster.watcher = asyncio.create_task(cluster.watch())
        try:
            yield cluster
        finally:
            cluster.watcher.cancel()
