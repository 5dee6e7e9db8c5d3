"""One POST over HTTP: its body comes in, and its answer goes out, both within the limits."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import cast

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from deepinfer_serve.apis.call import server_event
from deepinfer_serve.connections import Connection
from deepinfer_serve.errors import Refusal, release_frames
from deepinfer_serve.gate import Gate, Ticket
from deepinfer_serve.limits import Limits

JSON, EVENTS, FRAMES = "application/json", "text/event-stream", "application/octet-stream"
# asyncio makes no writer wait while less than this is unsent.
LOW_WATER_BYTES = 16 << 10


@dataclass(frozen=True)
class Answer:
    media_type: str
    pieces: AsyncGenerator[bytes, None]
    """It is closed as soon as the client leaves. JSON comes in one piece."""

    @classmethod
    def json(cls, body: object) -> Answer:
        async def one_piece() -> AsyncGenerator[bytes, None]:
            yield msgspec.json.encode(body)

        return cls(JSON, one_piece())


Answerer = Callable[[bytes, Ticket], Awaitable[Answer]]


class Exchange:
    """The status waits for the answer's first piece, so that a stream can still be refused."""

    def __init__(self, request: web.Request, limits: Limits) -> None:
        self._request, self._limits = request, limits
        self._connection = cast(Connection, request.protocol)
        self._response = web.StreamResponse(headers={"cache-control": "no-cache"})
        self._largest_piece = 0

    async def run(self, gate: Gate, client: str | None, answerer: Answerer) -> web.StreamResponse:
        """A failure before the status is sent is raised, and a later one ends the answer."""
        try:
            async with gate.enter(client) as ticket:
                body = await self._read(ticket)
                ticket.take_place()
                with self._connection.answering():
                    answer = await answerer(body, ticket)
                    del body  # It can be large, and the answer may take minutes.
                    await self._send(answer, ticket)
        except Exception as error:
            if self._connection.socket.is_closing():
                release_frames(error)
                return self._response  # Nobody is left to tell.
            if not self._response.prepared:
                raise
            await self._break_off(Refusal.of(error))
        return self._response

    async def _read(self, ticket: Ticket) -> bytes:
        limit, seconds = self._limits.max_body_bytes, self._limits.transfer_seconds
        too_large = Refusal(413, f"the body is larger than {limit:,} bytes")
        if (self._request.content_length or 0) > limit:
            raise too_large
        pieces, size = [], 0
        try:
            async with asyncio.timeout(seconds):
                async for piece in self._request.content.iter_any():
                    if (size := size + len(piece)) > limit:
                        raise too_large
                    ticket.hold(len(piece))
                    pieces.append(piece)
        except TimeoutError:
            raise Refusal(408, f"the body did not arrive in {seconds:g} s") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "the body's chunks are not valid HTTP") from None
        return b"".join(pieces)

    async def _send(self, answer: Answer, ticket: Ticket) -> None:
        response, socket = self._response, self._connection.socket
        async with aclosing(answer.pieces) as pieces:
            async for piece in pieces:
                if len(piece) > self._largest_piece:  # One piece at a time waits for the client.
                    ticket.hold(len(piece) - self._largest_piece)
                    self._largest_piece = len(piece)
                if not response.prepared:
                    response.content_type = answer.media_type
                    response.content_length = len(piece) if answer.media_type == JSON else None
                    await response.prepare(self._request)
                if socket.get_write_buffer_size() + len(piece) < LOW_WATER_BYTES:
                    await response.write(piece)  # A timer for each token would cost more than this.
                else:
                    await self._in_time(response.write(piece))
        # This waits for the client to take the last piece, which may be all of a large answer.
        await self._in_time(response.write_eof())

    async def _in_time(self, writing: Awaitable[None]) -> None:
        """A client that has stopped reading would keep its place for ever."""
        try:
            async with asyncio.timeout(self._limits.transfer_seconds):
                await writing
        except TimeoutError:
            self._connection.socket.abort()
            raise

    async def _break_off(self, refusal: Refusal) -> None:
        """Only a stream of events can say why it ends, and only to a client that reads."""
        socket = self._connection.socket
        if self._response.content_type == EVENTS and not socket.get_write_buffer_size():
            with suppress(ConnectionError):
                await self._response.write_eof(server_event(refusal.body, "error"))
        else:
            socket.abort()


def json_response(body: object, status: int = 200) -> web.Response:
    headers = {"retry-after": "1"} if status in (429, 503) else None
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type=JSON)
