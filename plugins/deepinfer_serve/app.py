"""The routes. A server and a router have the same public ones."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from deepinfer_core.api import RequestError
from deepinfer_core.api.openai import CHAT, COMPLETIONS
from deepinfer_serve import wire
from deepinfer_serve.access import Access, require_key
from deepinfer_serve.apis import completions, messages, responses, tokens
from deepinfer_serve.apis.call import Reader, parse_object
from deepinfer_serve.errors import Refusal, unavailable
from deepinfer_serve.exchange import FRAMES, Answer, Answerer, Exchange, json_response
from deepinfer_serve.frontend import Frontend
from deepinfer_serve.gate import Gate, Ticket
from deepinfer_serve.handover import Handover
from deepinfer_serve.helpers import SMALL_BYTES, Helpers
from deepinfer_serve.images import ImagePolicy
from deepinfer_serve.limits import Limits
from deepinfer_serve.metrics import Metrics
from deepinfer_serve.process import EngineProcess

MAX_JOB_BYTES = 64 << 30
MAX_PROFILE_SECONDS = 60
PIECE_BYTES = 1 << 20


class App:
    def __init__(self, backend: wire.Backend, access: Access, limits: Limits) -> None:
        self.web = web.Application(middlewares=[self._errors_as_json])
        self.gate = Gate(limits, access.clients)
        self._backend, self._access, self._limits = backend, access, limits
        self._metrics = Metrics()
        self._handover: Handover | None = None
        self._started = int(time.time())
        self.web.router.add_get("/health", self._health)
        self.web.router.add_get("/metrics", self._measure)

    def add_api(self, helpers: Helpers, image_hosts: frozenset[str]) -> None:
        max_bytes = self._limits.max_body_bytes
        images = ImagePolicy(image_hosts, max_bytes)
        several = len(self._access.clients) > 1
        frontend = Frontend(self._backend, helpers, images, self._metrics, several_clients=several)
        readers: dict[str, Reader] = {
            CHAT: completions.read_chat,
            COMPLETIONS: partial(completions.read_completion, max_bytes),
            "/v1/responses": responses.read_responses,
            "/v1/messages": messages.read_messages,
            "/v1/messages/count_tokens": tokens.read_count,
            "/tokenize": tokens.read_tokenize,
            "/detokenize": tokens.read_detokenize,
        }
        for url, reader in readers.items():
            self._post(url, partial(frontend.answer, reader), self._limits)
        for url in ("/v1/models", "/v1/models/{model:.+}"):
            self.web.router.add_get(url, partial(self._models, helpers))

    def add_profiler(self, engine: EngineProcess, folder: Path) -> None:
        async def record(data: bytes, _: Ticket) -> Answer:
            body = parse_object(data)
            seconds = body.pop("seconds", None)
            if body or type(seconds) not in (int, float) or not 0 < seconds <= MAX_PROFILE_SECONDS:
                raise RequestError(f'the body is {{"seconds": S}}, up to {MAX_PROFILE_SECONDS}')
            path = folder / f"trace-{uuid.uuid4().hex}.json"
            await engine.profile(seconds, str(path))
            if not path.exists():  # PyTorch only logs the failure.
                raise unavailable(f"the trace could not be written to {folder}")
            return Answer.json({"trace": str(path)})

        self._post("/profile", record, replace(self._limits, max_body_bytes=SMALL_BYTES))

    def add_cluster_routes(self, engine: EngineProcess, key: str) -> None:
        self._handover = handover = Handover(engine, key, self._limits)
        self.web.on_cleanup.append(lambda _: handover.aclose())
        never_draining = Gate(self._limits, self._access.clients)  # A drain is when state moves.

        async def describe(request: web.Request) -> web.Response:
            require_key(request, [key])
            await self._health(request)
            whole = "vocabulary" in request.query
            about = engine.ready if whole else engine.ready.info
            return web.Response(body=msgspec.msgpack.encode(about))

        async def run(request: web.Request) -> web.StreamResponse:
            require_key(request, [key])
            limits = replace(self._limits, max_body_bytes=MAX_JOB_BYTES)
            return await Exchange(request, limits).run(self.gate, None, answer)

        async def answer(data: bytes, ticket: Ticket) -> Answer:
            try:
                job = msgspec.msgpack.decode(data, type=wire.Job)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise RequestError(f"the job cannot be read: {error}") from None
            # This engine may have taken another's port since the router last asked.
            if job.model_identity not in (None, engine.ready.info.model_identity):
                raise Refusal(409, "the job is for another model")
            return Answer(FRAMES, _frames(handover.run(job, ticket.hold)))

        async def give(request: web.Request) -> web.StreamResponse:
            async def parcel(_: bytes, __: Ticket) -> Answer:
                return Answer(FRAMES, handover.give(request.match_info["name"]))

            require_key(request, [key])
            return await Exchange(request, self._limits).run(never_draining, None, parcel)

        self.web.router.add_get("/cluster/engine", describe)
        self.web.router.add_post("/cluster/jobs", run)
        self.web.router.add_get("/cluster/state/{name}", give, allow_head=False)

    def _post(self, url: str, answerer: Answerer, limits: Limits) -> None:
        async def endpoint(request: web.Request) -> web.StreamResponse:
            client = self._access.identify(request)
            return await Exchange(request, limits).run(self.gate, client, answerer)

        self.web.router.add_post(url, endpoint)

    async def _health(self, _: web.Request) -> web.Response:
        self.gate.check()
        self._backend.check_health()
        return web.Response()

    async def _measure(self, request: web.Request) -> web.Response:
        self._access.refuse_web_pages(request)
        counters = await self._backend.counters() | {"open_requests": len(self.gate.tickets)}
        if self._handover:
            counters |= self._handover.counters()
        headers = {"content-type": CONTENT_TYPE_LATEST}
        return web.Response(body=self._metrics.render(counters), headers=headers)

    async def _models(self, helpers: Helpers, request: web.Request) -> web.Response:
        self._access.identify(request)
        helpers.model.check_name(name := request.match_info.get("model"))
        model = {
            "id": helpers.model.name,
            "object": "model",
            "created": self._started,
            "owned_by": "deepinfer",
            "max_model_len": helpers.model.max_model_len,
        }
        return json_response(model if name else {"object": "list", "data": [model]})

    @web.middleware
    async def _errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except web.HTTPException as error:
            refusal = Refusal(error.status, error.reason)
        except Exception as error:
            refusal = Refusal.of(error)
        self._metrics.errors.labels(refusal.status).inc()
        return json_response(refusal.body, refusal.status)


async def _frames(batches: AsyncGenerator[list[wire.Event], None]) -> AsyncGenerator[bytes, None]:
    """A refusal is the job's last event. A 503 is not: the router then tries another engine."""
    try:
        async with aclosing(batches):
            async for events in batches:
                frame = memoryview(wire.frame(events))
                for start in range(0, len(frame), PIECE_BYTES):
                    yield bytes(frame[start : start + PIECE_BYTES])
    except Refusal as refusal:
        if refusal.status == 503:
            raise
        yield bytes(wire.frame([wire.Refused.of(refusal)]))
