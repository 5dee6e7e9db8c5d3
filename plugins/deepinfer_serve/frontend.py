"""Answers a client's request: reads it, runs its jobs on the backend, and writes the reply."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import cycle

from deepinfer_serve import wire
from deepinfer_serve.apis.call import Call, Reader, Stream, read_call, write_reply
from deepinfer_serve.exchange import EVENTS, JSON, Answer
from deepinfer_serve.gate import Ticket
from deepinfer_serve.helpers import Helpers, Load
from deepinfer_serve.images import ImagePolicy
from deepinfer_serve.metrics import Metrics

# A stream that has fallen behind lets the others go on after this much.
PIECE_BYTES = 64 << 10
# A result's bytes take this many times less to write if they are not log-probabilities.
PLAIN_RESULT_SPEEDUP = 16
# The large requests of a server's only client count as this many owners in all.
BULK_LANES = 3


class Frontend:
    def __init__(
        self,
        backend: wire.Backend,
        helpers: Helpers,
        images: ImagePolicy,
        metrics: Metrics,
        *,
        several_clients: bool,
    ) -> None:
        self._several_clients = several_clients
        self._bulk_lanes = cycle(range(BULK_LANES))
        self._backend, self._helpers = backend, helpers
        self._images, self._metrics = images, metrics

    async def answer(self, reader: Reader, data: bytes, ticket: Ticket) -> Answer:
        arrived, client = time.monotonic(), ticket.client or ""
        call = await self._helpers.run(Load(client, len(data)), read_call, reader, data)
        ticket.hold(max(0, sum(len(job.body) for job in call.jobs) - len(data)))
        images = await self._images.fetch(call.image_urls, ticket.hold)
        owner = self._owner(call, client)
        for job in call.jobs:
            job.client, job.owner, job.images, job.stream = client, owner, images, bool(call.stream)
        if call.stream:
            stream = call.stream(self._helpers.model)
            return Answer(EVENTS, self._stream(call.jobs[0], stream, ticket, arrived))
        return Answer(JSON, self._whole(call, ticket, arrived))

    def _owner(self, call: Call, client: str) -> str:
        """Clients share the engine fairly, or else the one client's requests do."""
        # Requests that could fill the engine, however many, must not hold up a client's others.
        bulk = 4 * sum(job.n for job in call.jobs) > self._backend.ready.info.max_num_seqs
        if self._several_clients:
            return f"{client} bulk" if bulk else client
        if bulk:
            return f"bulk {next(self._bulk_lanes)}"
        return uuid.uuid4().hex if len(call.jobs) > 1 else ""

    async def _whole(
        self, call: Call, ticket: Ticket, arrived: float
    ) -> AsyncGenerator[bytes, None]:
        tasks = [asyncio.create_task(self._ending(job, ticket)) for job in call.jobs]
        try:
            endings = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        nbytes = sum(map(_size, endings)) // (1 if call.with_logprobs else PLAIN_RESULT_SPEEDUP)
        load = Load(call.jobs[0].client, nbytes + call.echo_bytes)
        reply = await self._helpers.run(load, write_reply, call, endings)
        self._metrics.duration.observe(time.monotonic() - arrived)
        yield reply

    async def _ending(self, job: wire.Job, ticket: Ticket) -> wire.Event:
        async with aclosing(self._backend.run(job, ticket.hold)) as batches:
            [[ending]] = [events async for events in batches]
        ticket.hold(_size(ending))
        return ending

    async def _stream(
        self, job: wire.Job, stream: Stream, ticket: Ticket, arrived: float
    ) -> AsyncGenerator[bytes, None]:
        """All that has come for a client goes out in one write, so a busy server makes fewer."""
        waiting = True
        async with aclosing(self._backend.run(job, ticket.hold)) as batches:
            async for events in batches:
                piece = b""
                for event in events:
                    if isinstance(event, wire.Delta):
                        piece += stream.add(event.output)
                    elif isinstance(event, wire.Started):
                        stream.start(event.prompt_token_ids)
                    elif isinstance(event, wire.Done):
                        self._metrics.duration.observe(time.monotonic() - arrived)
                        piece += stream.end(event.usage)
                    if waiting and piece:
                        self._metrics.first_token.observe(time.monotonic() - arrived)
                        waiting = False
                    if len(piece) > PIECE_BYTES:
                        yield piece
                        piece = b""
                        await asyncio.sleep(0)
                if piece:
                    yield piece


def _size(ending: wire.Event) -> int:
    if isinstance(ending, wire.Done):
        return len(ending.packed)
    return len(ending.body) if isinstance(ending, wire.Answered) else 0
