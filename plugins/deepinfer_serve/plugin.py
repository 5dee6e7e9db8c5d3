"""The commands. The web stack is imported only when one runs."""

from __future__ import annotations

import logging
import os
from collections.abc import Coroutine, Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar
from urllib.parse import urlsplit

import typer
from typer import Option

from deepinfer_core.api import Command, Settings, SettingsError, hookimpl
from deepinfer_serve.limits import Limits

if TYPE_CHECKING:
    from deepinfer_serve.lifecycle import Service

T = TypeVar("T")

DEFAULTS = Limits()
ENGINE_DIED = 70


class Role(StrEnum):
    ALL = "all"
    ENCODE = "encode"
    PREFILL = "prefill"
    DECODE = "decode"


Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65_535, help="0 takes any free port.")]
ApiKeys = Annotated[
    list[str] | None,
    Option(envvar="SERVE_API_KEY", help="Clients must send this key. Repeat it for each client."),
]
ClusterKey = Annotated[
    str | None, Option(envvar="SERVE_CLUSTER_KEY", help="Shared by a router and its engines.")
]
MaxRequests = Annotated[int, Option(min=1, help="The most that run or wait. More get a 429.")]
MaxBody = Annotated[int, Option(min=1, help="The largest body. A larger one gets a 413.")]
MaxMemory = Annotated[int, Option(min=1, help="For open requests' bodies, prompts and replies.")]
Hosts = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Without a key, also trust this Host or Origin. Repeatable."),
]
ImageHosts = Annotated[
    list[str] | None,
    Option(metavar="HOST[:PORT]", help="Image URLs on this host are fetched. Repeatable."),
]


def serve(
    settings: Settings,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKeys = None,
    max_requests: MaxRequests = DEFAULTS.max_requests,
    max_body_mib: MaxBody = DEFAULTS.max_body_bytes >> 20,
    max_memory_mib: MaxMemory = DEFAULTS.max_memory_bytes >> 20,
    allow_host: Hosts = None,
    allow_image_host: ImageHosts = None,
    served_model_name: Annotated[str | None, Option(help="Default: as given to --model.")] = None,
    role: Annotated[Role, Option(help="Which work a router gives this engine.")] = Role.ALL,
    cluster_key: ClusterKey = None,
    hang_seconds: Annotated[
        int, Option(min=1, help="An engine that makes no progress for this long is unhealthy.")
    ] = int(DEFAULTS.hang_seconds),
    profile_dir: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, writable=True, help="Turn /profile on, for traces."),
    ] = None,
    trainer_key: Annotated[
        str | None,
        Option(envvar="SERVE_TRAINER_KEY", help="Turn on the routes that change the weights."),
    ] = None,
) -> int:
    """Serve a model over OpenAI's and Anthropic's HTTP APIs."""
    _check_keys(api_key, cluster_key, trainer_key)
    if trainer_key and cluster_key:  # A router would go on taking it for the model that it was.
        raise SettingsError("an engine behind a router cannot change its weights (--trainer-key)")
    if trainer_key and settings.rebalancing_interval:
        raise SettingsError(
            "experts that move between ranks cannot be given new weights (--trainer-key); set"
            " eplb_interval to 0"
        )
    if role != Role.ALL and not cluster_key:
        raise SettingsError(f"--role {role} takes work from a router, and needs --cluster-key")
    if role in (Role.PREFILL, Role.DECODE) and not settings.enable_prefix_caching:
        raise SettingsError(f"--role {role} needs enable_prefix_caching, to hand over state")
    limits = Limits(
        max_requests, max_body_mib << 20, max_memory_mib << 20, hang_seconds=hang_seconds
    )
    service = _service(host, port, api_key, limits, allow_host, allow_image_host)
    serving = service.serve(
        settings,
        name=served_model_name,
        role=role.value,
        cluster_key=cluster_key,
        trainer_key=trainer_key,
        profile_dir=profile_dir and profile_dir.absolute(),
    )
    if _run(serving):
        return 0
    logging.getLogger("deepinfer").error("the engine has died")
    return ENGINE_DIED


def route(
    engine: Annotated[list[str], Option(metavar="URL", help="A `deepinfer serve`. Repeatable.")],
    cluster_key: ClusterKey = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKeys = None,
    max_requests: MaxRequests = DEFAULTS.max_requests,
    max_body_mib: MaxBody = DEFAULTS.max_body_bytes >> 20,
    max_memory_mib: MaxMemory = DEFAULTS.max_memory_bytes >> 20,
    allow_host: Hosts = None,
    allow_image_host: ImageHosts = None,
) -> None:
    """Put one endpoint before many engines, and split and balance their work."""
    _check_keys(api_key, cluster_key)
    if not cluster_key:
        raise SettingsError("a router needs the --cluster-key that its engines were started with")
    urls = [*dict.fromkeys(map(_engine_url, engine))]
    limits = Limits(max_requests, max_body_mib << 20, max_memory_mib << 20)
    service = _service(host, port, api_key, limits, allow_host, allow_image_host)
    _run(service.route(urls, cluster_key))


@hookimpl
def deepinfer_command() -> Iterator[Command]:
    yield Command("serve", serve)
    yield Command("route", route)


def _check_keys(
    api_keys: list[str] | None, cluster_key: str | None, trainer_key: str | None = None
) -> None:
    keys = [("--api-key", key) for key in api_keys or ()]
    if not api_keys and os.environ.get("SERVE_API_KEY"):  # Spaces separate keys there.
        keys.append(("SERVE_API_KEY", ""))
    for flag, key in [*keys, ("--cluster-key", cluster_key), ("--trainer-key", trainer_key)]:
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise SettingsError(f"{flag} must be printable ASCII without spaces, and not empty")
    if cluster_key in (api_keys or ()):
        raise SettingsError("--cluster-key must differ from --api-key: it can write to the cache")
    if trainer_key in (api_keys or ()):
        raise SettingsError("--trainer-key must differ from --api-key: it can replace the model")


def _engine_url(text: str) -> str:
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.username:
            return text.rstrip("/")
    except ValueError:
        pass
    raise SettingsError(f"--engine takes a URL such as http://127.0.0.1:8001, not {text!r}")


def _service(
    host: str,
    port: int,
    api_keys: list[str] | None,
    limits: Limits,
    hosts: list[str] | None,
    image_hosts: list[str] | None,
) -> Service:
    from deepinfer_serve.access import Access
    from deepinfer_serve.lifecycle import Service

    access = Access([*dict.fromkeys(api_keys or ())], allowed_hosts=_lower(hosts))
    return Service(host, port, access, limits, _lower(image_hosts))


def _lower(names: list[str] | None) -> frozenset[str]:
    return frozenset(name.lower() for name in names or ())


def _run(main: Coroutine[Any, Any, T]) -> T:
    import asyncio

    try:
        return asyncio.run(main)
    except asyncio.CancelledError:
        raise typer.Abort from None
