"""The routes with which a trainer in another process pauses the engine and gives it weights."""

from __future__ import annotations

from dataclasses import replace
from typing import get_args

import msgspec
from aiohttp import web

from deepinfer_core.api import RequestError
from deepinfer_serve import wire
from deepinfer_serve.access import require_key
from deepinfer_serve.apis.call import parse_object
from deepinfer_serve.app import App
from deepinfer_serve.exchange import Answer, Exchange, json_response
from deepinfer_serve.gate import Ticket
from deepinfer_serve.helpers import SMALL_BYTES
from deepinfer_serve.limits import Limits
from deepinfer_serve.process import EngineProcess

# MessagePack, in which it goes on to the engine's process, holds up to 4 GiB.
MAX_WEIGHTS_BYTES = 4 * 10**9
SAFETENSORS = "application/octet-stream"
_OPTIONS = {
    "pause": {"mode"},
    "sleep": {"level"},
    "wake_up": {"tags"},
    "update_weights": {"folder", "final"},
}


def add_trainer_routes(app: App, engine: EngineProcess, key: str, limits: Limits) -> None:
    async def follow(order: wire.Train) -> dict[str, bool]:
        return {name: bool(value) for name, value in (await engine.train(order)).items()}

    async def report(request: web.Request) -> web.Response:
        require_key(request, [key])
        return json_response(await follow(wire.Train("report")))

    async def act(request: web.Request) -> web.StreamResponse:
        require_key(request, [key])

        async def answer(data: bytes, _: Ticket) -> Answer:
            return Answer.json(await follow(_read_order(request, data)))

        most = MAX_WEIGHTS_BYTES if _has_tensors(request) else SMALL_BYTES
        exchange = Exchange(request, replace(limits, max_body_bytes=most))
        return await exchange.run(app.gate, None, answer)

    for action in get_args(wire.TrainerAction):
        if action != "report":
            app.web.router.add_post(f"/{action}", act)
    for url in ("/is_paused", "/is_sleeping"):
        app.web.router.add_get(url, report)


def _has_tensors(request: web.Request) -> bool:
    return request.path == "/update_weights" and request.headers.get("content-type") == SAFETENSORS


def _read_order(request: web.Request, data: bytes) -> wire.Train:
    """Options come in the query, as vLLM takes them, or in a JSON body."""
    action, query = request.path.removeprefix("/"), request.query
    options: dict[str, object] = {k: query.getall(k) if k == "tags" else query[k] for k in query}
    tensors = data if _has_tensors(request) else None
    if data and tensors is None:
        options |= parse_object(data)
    if unknown := sorted(options.keys() - _OPTIONS.get(action, set())):
        raise RequestError(f"{request.path} has no option {unknown[0]!r}")
    if action == "update_weights" and ("folder" in options) == (tensors is not None):
        raise RequestError(f'send {{"folder": PATH}}, or a safetensors file as {SAFETENSORS}')
    try:
        order = msgspec.convert(options | {"action": action}, wire.Train, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    order.tensors = tensors
    return order
