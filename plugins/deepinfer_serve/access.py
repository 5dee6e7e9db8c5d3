"""Who may use a server, and which client a request comes from."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp import web

from deepinfer_serve.errors import Refusal

ANYONE = ""
"""The one client of a server without keys."""


@dataclass(frozen=True)
class Access:
    api_keys: Sequence[str] = ()
    loopback: bool = True
    """Whether the server listens on a loopback address."""
    allowed_hosts: frozenset[str] = frozenset()

    @property
    def clients(self) -> list[str]:
        return [*map(_client_of, self.api_keys)] or [ANYONE]

    def identify(self, request: web.Request) -> str:
        """Return the request's client, or refuse it. Each API key is one client."""
        if self.api_keys:
            return _client_of(require_key(request, self.api_keys))
        self.refuse_web_pages(request)
        return ANYONE

    def refuse_web_pages(self, request: web.Request) -> None:
        """Without a key, any page in a browser that can reach the server could use it.

        Such a page gives itself away by its origin, by its own host name if it has made that
        resolve to this machine, or by a body that it may send without asking first.
        """
        if self.api_keys:
            return
        host, origin = request.headers.get("host"), request.headers.get("origin")
        if self.loopback and host and not self._is_ours(f"//{host}"):
            raise _foreign("Host", host)
        if origin and not self._is_ours(origin) and origin.partition("://")[2] != host:
            raise _foreign("Origin", origin)
        if self.loopback and request.method == "POST" and request.content_type == "text/plain":
            raise Refusal(415, "the Content-Type must be application/json, not text/plain")

    def _is_ours(self, url: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(url).hostname or ""
            if name in self.allowed_hosts or name in ("localhost", "0.0.0.0"):
                return True
            return ip_address(name).is_loopback
        return False


def require_key(request: web.Request, keys: Sequence[str]) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
    for key in keys:
        if hmac.compare_digest(given.encode(errors="backslashreplace"), key.encode()):
            return key
    raise Refusal(401, "the key is missing or wrong")


def _client_of(key: str) -> str:
    """It salts the client's prompts, so it is the same on every server, and is not the key."""
    return hashlib.sha256(f"deepinfer client {key}".encode()).hexdigest()


def _foreign(header: str, value: str) -> Refusal:
    cure = "start the server with --api-key, or with --allow-host for this name"
    return Refusal(403, f"the {header} {value[:200]!r} is not this server's; {cure}")
