"""What every request goes through: a key, limits, errors as JSON, and a watch on its client."""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response
from starlette.exceptions import HTTPException as Refusal
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from deepinfer_core.api import RequestError
from deepinfer_serve.wire import Unavailable

Json = dict[str, Any]

JSON, EVENTS, FRAMES = "application/json", "text/event-stream", "application/octet-stream"
MAX_MESSAGE_LENGTH = 2_000
TRANSFER_SECONDS = 120
SHUTTING_DOWN = "the server is shutting down"
FAILURES = (Refusal, RequestError, Unavailable)

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Gate:
    def __init__(self, max_requests: int) -> None:
        self.draining = False
        self.exchanges: set[asyncio.Task[None]] = set()
        """To cancel one answers it with a 503."""
        self._max_requests = max_requests

    def check(self, *, limited: bool = False) -> None:
        if self.draining:
            raise Unavailable(SHUTTING_DOWN)
        if limited and len(self.exchanges) >= self._max_requests:
            raise HTTPException(429, f"{self._max_requests:,} requests are running or queued")


@dataclass(frozen=True)
class Answer:
    media_type: str
    pieces: AsyncGenerator[bytes, None]


class Exchange(Response):
    """Reads a body and sends its answer, which is closed as soon as the client leaves.

    The status waits for the answer's first piece, so that a stream can still be refused.
    """

    def __init__(
        self, gate: Gate, answer: Callable[[bytes], Answer], *, max_bytes: int, limited: bool = True
    ) -> None:
        super().__init__()
        self._gate, self._answer = gate, answer
        self._max_bytes, self._limited = max_bytes, limited
        self._watch: asyncio.Future[Message] | None = None
        self._begun: str | None = None
        """The media type, once the status has been sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._gate.check(limited=self._limited)
        task = asyncio.create_task(self._run(Request(scope, receive), send))
        self._gate.exchanges.add(task)
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise Unavailable(SHUTTING_DOWN)
            task.result()
            return
        except (ClientDisconnect, TimeoutError):
            return
        except FAILURES as error:
            if self._watch and self._watch.done():
                return  # Nobody is left to tell.
            if not self._begun:
                raise
            if self._begun == JSON:
                return  # Its client has not read it in time, and nothing can be added to it.
            last = server_event(_error_body(error)[1], "error") if self._begun == EVENTS else b""
        finally:
            task.cancel()
            self._gate.exchanges.remove(task)
            if self._watch:
                self._watch.cancel()
        with suppress(TimeoutError):
            await _send_body(send, last, more=False)

    async def _run(self, request: Request, send: Send) -> None:
        answer, task = self._answer(await _read(request, self._max_bytes)), asyncio.current_task()
        assert task
        # After the body, the only message that can come is that the client has left.
        self._watch = asyncio.ensure_future(request.receive())
        self._watch.add_done_callback(lambda _: task.cancel())
        async with aclosing(answer.pieces) as pieces:
            async for piece in pieces:
                if not self._begun:
                    self._begun = answer.media_type
                    await send(_start(answer.media_type, piece))
                await _send_body(send, piece, more=True)
        # This waits for the client to take the last piece, which may be all of a large answer.
        await _send_body(send, b"", more=False)


async def _send_body(send: Send, piece: bytes, *, more: bool) -> None:
    # A client that has stopped reading would keep its place for ever.
    async with asyncio.timeout(TRANSFER_SECONDS):
        await send({"type": "http.response.body", "body": piece, "more_body": more})


def _start(media_type: str, first: bytes) -> Message:
    headers = {b"content-type": media_type.encode(), b"cache-control": b"no-cache"}
    if media_type == JSON:  # It comes in one piece.
        headers[b"content-length"] = b"%d" % len(first)
    return {"type": "http.response.start", "status": 200, "headers": [*headers.items()]}


async def _read(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"the body is larger than {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(TRANSFER_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive in {TRANSFER_SECONDS} s") from None
    return bytes(body)


def server_event(data: Json, name: str | None = None) -> bytes:
    label = f"event: {name}\n".encode() if name else b""
    return b"%sdata: %s\n\n" % (label, msgspec.json.encode(data))


def require_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
    if not hmac.compare_digest(given.encode("latin-1"), key.encode()):
        raise HTTPException(401, "the key is missing or wrong")


def error_response(error: Exception) -> Response:
    status, body = _error_body(error)
    headers = {"retry-after": "1"} if status in (429, 503) else None
    return Response(msgspec.json.encode(body), status, headers, JSON)


def _error_body(error: Exception) -> tuple[int, Json]:
    """The body has the fields that OpenAI's clients read, and those that Anthropic's do."""
    status, message = 503 if isinstance(error, Unavailable) else 400, str(error)
    if isinstance(error, Refusal):
        status, message = error.status_code, error.detail
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    fields = {"message": message[:MAX_MESSAGE_LENGTH], "type": kind, "param": None, "code": None}
    return status, {"type": "error", "error": fields}
