"""Takes a request through the engines: encode, prefill, decode, and on again if one leaves.

The router never sees the state. A job's reply names a parcel, which the next job's engine fetches.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from typing import get_args

from msgspec.structs import replace

from deepinfer_core.api import Output
from deepinfer_serve import wire
from deepinfer_serve.balancer import Claim, Member
from deepinfer_serve.cluster import POLL_SECONDS, UNAVAILABLE, Cluster, Gone
from deepinfer_serve.errors import unavailable

OUTAGE_SECONDS = 60.0
"""How long a request waits when no engine that could decode it is up."""
MAX_LOSSES = 3
"""A request that is there when this many engines die may be what kills them."""
SEED_BITS = 53
"""A client that reads JSON numbers as doubles can still give the seed back."""


class Router:
    """Implements `wire.Backend`."""

    def __init__(self, cluster: Cluster) -> None:
        self.ready, self._cluster = cluster.ready, cluster

    def check_health(self) -> None:
        if not self._cluster.healthy:
            raise unavailable(wire.NO_ENGINE)

    def run(self, job: wire.Job, hold: wire.Hold) -> AsyncGenerator[list[wire.Event], None]:
        return _Journey(self._cluster, job, hold).events()

    async def counters(self) -> dict[str, int]:
        return self._cluster.counters()


class _Journey:
    """One request. It remembers the tokens, so that any engine can go on from them."""

    def __init__(self, cluster: Cluster, job: wire.Job, hold: wire.Hold) -> None:
        self._cluster, self._balancer, self._hold = cluster, cluster.balancer, hold
        # Every engine must draw with the same seed, and with the same model.
        seed, identity = secrets.randbits(SEED_BITS), cluster.ready.info.model_identity
        self._job = replace(job, stream=False, seed=seed, model_identity=identity)
        self._streams = job.stream
        self._prompt: wire.Measured | None = None
        self._outputs: dict[int, Output] = {}
        self._parcel: wire.Parcel | None = None
        self._holds = ExitStack()
        self._cached_tokens: int | None = None
        self._started = False

    async def events(self) -> AsyncGenerator[list[wire.Event], None]:
        losses = 0
        with self._holds:
            while losses < MAX_LOSSES:
                try:
                    if self._job.task not in get_args(wire.Stage):
                        yield [await self._ask(await self._any_engine(), self._job)]
                        return
                    self._prompt = self._prompt or await self._measure()
                    if not self._parcel:
                        await self._prepare(self._prompt)
                    async with aclosing(self._decode()) as batches:
                        async for events in batches:
                            if isinstance(events[-1], wire.Done):
                                yield events if self._streams else events[-1:]
                                return
                            if self._streams:
                                yield events
                except Gone as gone:
                    self._cluster.counts["lost_jobs"] += gone.had_begun
                    losses += gone.had_begun
        raise unavailable(f"{MAX_LOSSES} engines were lost while they ran this request")

    async def _ask(self, member: Member, job: wire.Job) -> wire.Event:
        [[answer]] = [events async for events in self._cluster.send(member, job, self._holds)]
        return answer

    async def _any_engine(self) -> Member:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while not (members := [member for member in self._balancer.members.values() if member.up]):
            if time.monotonic() > deadline:
                raise unavailable(wire.NO_ENGINE)
            await asyncio.sleep(POLL_SECONDS)
        return secrets.choice(members)

    async def _measure(self) -> wire.Measured:
        """The router has no tokenizer, so it asks any engine."""
        measured = await self._ask(await self._any_engine(), replace(self._job, task="measure"))
        assert isinstance(measured, wire.Measured)
        self._hold(self._job.engine_bytes(measured.tokens))  # An engine leaves this to its router.
        return measured

    async def _prepare(self, prompt: wire.Measured) -> None:
        """Have other engines do what they can of the prompt."""
        if prompt.image_tokens:
            await self._run_stage("encode")
        # Scoring a prompt takes every position's logits, which no state holds.
        if prompt.tokens > wire.BLOCK_TOKENS and not self._job.scores_prompt:
            await self._run_stage("prefill")

    async def _run_stage(self, stage: wire.Stage) -> None:
        async with self._claim(stage) as claim:
            if claim.member:
                job, self._parcel = replace(self._job, task=stage, parcel=self._parcel), None
                state = await self._ask(claim.member, job)
                assert isinstance(state, wire.State)
                self._parcel = state.parcel
                if stage == "prefill" and self._cached_tokens is None:
                    self._cached_tokens = state.cached_tokens

    async def _decode(self) -> AsyncGenerator[list[wire.Event], None]:
        """Yield `Done` last, unless the request has to move."""
        async with self._claim("decode") as claim:
            assert claim.member
            resumable = not self._job.scores_prompt  # Otherwise it starts again.
            job = replace(self._job, stream=resumable, resume=[*self._outputs.values()])
            sent = self._cluster.send(claim.member, replace(job, parcel=self._parcel), self._holds)
            async with aclosing(sent) as batches:
                async for events in batches:
                    self._parcel = None
                    if news := [event for event in events if self._note(event, claim)]:
                        yield news

    def _note(self, event: wire.Event, claim: Claim) -> bool:
        """Return whether the event is news to the client."""
        match event:
            case wire.Delta(delta):
                self._remember(delta)
                self._balancer.grow(claim, len(delta.token_ids))
            case wire.Started():
                is_first, self._started = not self._started, True
                return is_first
            case wire.State():
                assert claim.member
                self._cluster.take_down(claim.member, UNAVAILABLE)
                self._cluster.counts["moved_requests"] += 1
                self._parcel = event.parcel
                if self._cached_tokens is None:
                    self._cached_tokens = event.cached_tokens
                return False
            case wire.Done() if self._cached_tokens is not None:
                # What was handed over is a hit to this engine, and not to the client.
                event.usage.cached_tokens = self._cached_tokens
        return True

    def _remember(self, delta: Output) -> None:
        if (output := self._outputs.get(delta.index)) is None:
            output = self._outputs[delta.index] = Output(delta.index)
        output.token_ids += delta.token_ids
        output.token_logprobs += delta.token_logprobs
        if delta.top_logprobs:
            output.top_logprobs = output.top_logprobs or []
            output.top_logprobs += delta.top_logprobs

    @asynccontextmanager
    async def _claim(self, stage: wire.Stage) -> AsyncIterator[Claim]:
        """Wait for an engine. An earlier stage than decode gets none if none is up for it."""
        assert self._prompt
        granted = asyncio.Event()
        claim = Claim(
            stage,
            self._prompt,
            lambda _: granted.set(),
            sequences=self._job.n if stage == "decode" else 1,
            generated=sum(len(output.token_ids) for output in self._outputs.values()),
            owner=self._job.owner,
        )
        self._balancer.claim(claim)
        try:
            last_seen = time.monotonic()
            while not claim.member:
                if self._cluster.healthy:
                    last_seen = time.monotonic()
                if time.monotonic() > last_seen + OUTAGE_SECONDS:
                    raise unavailable(wire.NO_ENGINE)
                if stage != "decode" and not self._balancer.serving(stage):
                    break
                # Before Python 3.12, `wait_for` loses a cancellation that comes with the grant.
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await granted.wait()
            yield claim
        finally:
            self._balancer.release(claim)
