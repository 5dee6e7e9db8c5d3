"""Connections that have no request to answer. They cost descriptors, so there is a limit."""

from __future__ import annotations

import asyncio
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

# Longer than load balancers keep an idle connection, so that it is they who close it.
KEEP_ALIVE_SECONDS = 75


class IdleConnections:
    """One that is still sending its request counts as idle. Past the limit, the oldest goes."""

    def __init__(self, limit: int) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # The usual 1,024 are fewer than --max-requests.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = min(limit, descriptors // 2)
        self._transports: dict[asyncio.Transport, None] = {}

    def add(self, transport: asyncio.Transport) -> None:
        self._transports[transport] = None
        if len(self._transports) > self._limit:
            self.remove(oldest := next(iter(self._transports)))
            oldest.abort()

    def remove(self, transport: asyncio.Transport) -> None:
        self._transports.pop(transport, None)


class Connection(web.RequestHandler):
    def __init__(self, server: web.Server, idle: IdleConnections) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # A small body could unpack to any size.
        )
        self._idle, self._gone = idle, False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        assert isinstance(transport, asyncio.Transport)
        self.socket = transport
        self._idle.add(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._gone = True
        self._idle.remove(self.socket)
        super().connection_lost(exc)

    @contextmanager
    def answering(self) -> Iterator[None]:
        self._idle.remove(self.socket)
        try:
            yield
        finally:
            if not self._gone:
                self._idle.add(self.socket)

    def log_exception(self, *args: Any, **kwargs: Any) -> None:
        """A client that does not speak HTTP is told so, and must not fill the log."""
        if not isinstance(kwargs.get("exc_info"), HttpProcessingError | web.RequestPayloadError):
            super().log_exception(*args, **kwargs)
