"""Takes a request through the engines: encode, prefill, decode, and on again if one leaves.

An engine keeps nothing for another to fetch. State comes back in its reply and goes out with the
next job, so that when a client or a router disappears, no engine is left holding pages.
"""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import msgspec
from msgspec.structs import replace

from deepinfer_core.api import Output, SamplingParams
from deepinfer_core.api.openai import RequestParser
from deepinfer_serve import wire
from deepinfer_serve.balancer import Claim
from deepinfer_serve.cluster import DRAINING, POLL_SECONDS, Cluster, Gone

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

    @property
    def healthy(self) -> bool:
        return self._cluster.healthy

    def run(self, job: wire.Job) -> AsyncGenerator[wire.Event, None]:
        return _Journey(self._cluster, job).events()

    async def counters(self) -> dict[str, int]:
        return self._cluster.counters()


class _Journey:
    """One request. It remembers the tokens, so that any engine can go on from them."""

    def __init__(self, cluster: Cluster, job: wire.Job) -> None:
        body = msgspec.json.decode(job.body)
        self._params = RequestParser(SamplingParams()).parse(job.url, body).params
        if self._params.seed is None:  # Every engine must draw with the same.
            body["seed"] = secrets.randbits(SEED_BITS)
        self._cluster, self._balancer = cluster, cluster.balancer
        self._job, self._streams = wire.Job(job.url, msgspec.json.encode(body)), job.stream
        self._prompt: wire.Measured | None = None
        self._outputs: dict[int, Output] = {}
        self._entries: dict[str, bytes] = {}
        self._cached_tokens: int | None = None
        self._started = False

    async def events(self) -> AsyncGenerator[wire.Event, None]:
        losses = 0
        while losses < MAX_LOSSES:
            try:
                self._prompt = self._prompt or await self._measure()
                if not self._entries:
                    await self._prepare(self._prompt)
                async with aclosing(self._decode()) as events:
                    async for event in events:
                        if isinstance(event, wire.Done):
                            yield event
                            return
                        if self._streams:
                            yield event
            except Gone as gone:
                self._cluster.counts["lost_jobs"] += gone.had_begun
                losses += gone.had_begun
        raise wire.Unavailable(f"{MAX_LOSSES} engines were lost while they ran this request")

    async def _measure(self) -> wire.Measured:
        """The router has no tokenizer, so it asks any engine."""
        deadline = time.monotonic() + OUTAGE_SECONDS
        while not (members := [member for member in self._balancer.members.values() if member.up]):
            if time.monotonic() > deadline:
                raise wire.Unavailable(wire.NO_ENGINE)
            await asyncio.sleep(POLL_SECONDS)
        job = replace(self._job, task="measure")
        [measured] = [event async for event in self._cluster.send(secrets.choice(members), job)]
        assert isinstance(measured, wire.Measured)
        return measured

    async def _prepare(self, prompt: wire.Measured) -> None:
        """Have other engines do what they can of the prompt."""
        if prompt.image_tokens:
            await self._run_stage("encode")
        # Scoring a prompt takes every position's logits, which no state holds.
        if prompt.tokens > wire.BLOCK_TOKENS and self._params.prompt_logprobs is None:
            await self._run_stage("prefill")

    async def _run_stage(self, stage: wire.Stage) -> None:
        async with self._claim(stage) as claim:
            if claim.member:
                job, self._entries = replace(self._job, task=stage, entries=self._entries), {}
                [state] = [event async for event in self._cluster.send(claim.member, job)]
                assert isinstance(state, wire.State)
                self._entries = job.entries | state.entries
                if stage == "prefill" and self._cached_tokens is None:
                    self._cached_tokens = state.cached_tokens

    async def _decode(self) -> AsyncGenerator[wire.Event, None]:
        """Yield `Done` last, unless the request has to move."""
        async with self._claim("decode") as claim:
            assert claim.member
            resumable = self._params.prompt_logprobs is None  # Otherwise it starts again.
            job = replace(self._job, stream=resumable, resume=[*self._outputs.values()])
            sent = self._cluster.send(claim.member, replace(job, entries=self._entries))
            async with aclosing(sent) as events:
                async for event in events:
                    self._entries = {}
                    match event:
                        case wire.Started() if self._started:
                            continue
                        case wire.Started():
                            self._started = True
                        case wire.Delta(delta):
                            self._remember(delta)
                            self._balancer.grow(claim, len(delta.token_ids))
                        case wire.State():
                            self._cluster.take_down(claim.member, DRAINING)
                            self._cluster.counts["moved_requests"] += 1
                            self._entries = event.entries
                            if self._cached_tokens is None:
                                self._cached_tokens = event.cached_tokens
                            continue
                        case wire.Done(result) if self._cached_tokens is not None:
                            # What was handed over is a hit to this engine, and not to the client.
                            result.num_cached_tokens = self._cached_tokens
                    yield event

    def _remember(self, delta: Output) -> None:
        output = self._outputs.setdefault(delta.index, Output(delta.index))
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
        generated = sum(len(output.token_ids) for output in self._outputs.values())
        sequences = self._params.n if stage == "decode" else 1
        claim = Claim(stage, self._prompt, lambda _: granted.set(), sequences, generated)
        self._balancer.claim(claim)
        try:
            last_seen = time.monotonic()
            while not claim.member:
                if self._cluster.healthy:
                    last_seen = time.monotonic()
                if time.monotonic() > last_seen + OUTAGE_SECONDS:
                    raise wire.Unavailable(wire.NO_ENGINE)
                if stage != "decode" and not self._balancer.serving(stage):
                    break
                # Before Python 3.12, `wait_for` loses a cancellation that comes with the grant.
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await granted.wait()
            yield claim
        finally:
            self._balancer.release(claim)
