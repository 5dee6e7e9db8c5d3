"""The routes. A server and a router have the same public ones."""

from __future__ import annotations

import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from deepinfer_core.api import RequestError
from deepinfer_core.api.openai import CHAT, COMPLETIONS
from deepinfer_serve import wire
from deepinfer_serve.completions import Completions
from deepinfer_serve.gate import (
    FAILURES,
    FRAMES,
    JSON,
    Answer,
    Exchange,
    Gate,
    Json,
    error_response,
    require_key,
)
from deepinfer_serve.images import ImagePolicy
from deepinfer_serve.metrics import Metrics
from deepinfer_serve.process import EngineProcess

MAX_JOB_BYTES = 64 << 30
MAX_PROFILE_SECONDS = 60
PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Access:
    api_key: str | None
    max_body_bytes: int
    image_hosts: frozenset[str]


class App:
    def __init__(self, backend: wire.Backend, gate: Gate, access: Access) -> None:
        self.asgi = FastAPI(openapi_url=None)
        self._backend, self._gate, self._access = backend, gate, access
        self._metrics = Metrics()
        self._started = int(time.time())
        for failure in FAILURES:
            self.asgi.add_exception_handler(failure, self._refuse)
        self.asgi.add_route("/health", self._health)
        self.asgi.add_route("/metrics", self._measure)

    def add_api(self) -> None:
        limit = self._access.max_body_bytes
        images = ImagePolicy(self._access.image_hosts, limit)
        completions = Completions(self._backend, images, self._metrics, max_body_bytes=limit)
        for url in ("/v1/models", "/v1/models/{model:path}"):
            self.asgi.add_route(url, partial(self._models, completions))
        for url in (CHAT, COMPLETIONS):
            self._post(url, partial(completions.answer, url))
        if self._backend.ready.info.architecture == "DeepseekV41":
            from deepinfer_serve import dialects  # Only this model needs deepseek-recipe.

            for url, dialect in dialects.DIALECTS.items():
                self._post(url, partial(dialects.answer, completions, dialect))

    def add_profiler(self, engine: EngineProcess, folder: Path) -> None:
        async def record(body: Json) -> AsyncGenerator[bytes, None]:
            seconds = body.pop("seconds", None)
            if body or type(seconds) not in (int, float) or not 0 < seconds <= MAX_PROFILE_SECONDS:
                raise RequestError(f'the body is {{"seconds": S}}, up to {MAX_PROFILE_SECONDS}')
            path = folder / f"trace-{uuid.uuid4().hex}.json"
            await engine.profile(seconds, str(path))
            if not path.exists():  # PyTorch only logs the failure.
                raise wire.Unavailable(f"the trace could not be written to {folder}")
            yield msgspec.json.encode({"trace": str(path)})

        self._post("/profile", lambda data: Answer(JSON, record(wire.parse_object(data))))

    def add_cluster_routes(self, engine: EngineProcess, key: str) -> None:
        async def describe(request: Request) -> Response:
            require_key(request, key)
            await self._health(request)
            whole = "vocabulary" in request.query_params
            return Response(msgspec.msgpack.encode(engine.ready if whole else engine.ready.info))

        async def run(request: Request) -> Response:
            require_key(request, key)
            return Exchange(self._gate, answer, max_bytes=MAX_JOB_BYTES, limited=False)

        def answer(data: bytes) -> Answer:
            try:
                job = msgspec.msgpack.decode(data, type=wire.Job)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise RequestError(f"the job cannot be read: {error}") from None
            return Answer(FRAMES, self._frames(engine, job))

        self.asgi.add_route("/cluster/engine", describe)
        self.asgi.add_route("/cluster/jobs", run, ["POST"])

    async def _frames(self, engine: EngineProcess, job: wire.Job) -> AsyncGenerator[bytes, None]:
        self._gate.check()  # A drain may have begun while the job was on its way.
        try:
            async with aclosing(engine.run(job, routed=True)) as events:
                async for event in events:
                    frame = memoryview(wire.frame(event))
                    for start in range(0, len(frame), PIECE_BYTES):
                        yield bytes(frame[start : start + PIECE_BYTES])
        except RequestError as error:
            yield bytes(wire.frame(wire.Refused(str(error))))

    def _post(self, url: str, answer: Callable[[bytes], Answer]) -> None:
        async def endpoint(request: Request) -> Response:
            require_key(request, self._access.api_key)
            return Exchange(self._gate, answer, max_bytes=self._access.max_body_bytes)

        self.asgi.add_route(url, endpoint, ["POST"])

    async def _health(self, _: Request) -> Response:
        self._gate.check()
        if not self._backend.healthy:
            raise wire.Unavailable(wire.NO_ENGINE)
        return Response()

    async def _measure(self, _: Request) -> Response:
        counters = await self._backend.counters() | {"open_requests": len(self._gate.exchanges)}
        return Response(self._metrics.render(counters), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, completions: Completions, request: Request) -> Response:
        require_key(request, self._access.api_key)
        completions.check_model(request.path_params)
        info = self._backend.ready.info
        model = {
            "id": info.model,
            "object": "model",
            "created": self._started,
            "owned_by": "deepinfer",
            "max_model_len": info.max_model_len,
        }
        body = model if request.path_params else {"object": "list", "data": [model]}
        return Response(msgspec.json.encode(body), media_type=JSON)

    async def _refuse(self, _: Request, error: Exception) -> Response:
        response = error_response(error)
        self._metrics.errors.labels(response.status_code).inc()
        return response
