"""A server's or a router's life: bind, start, listen, drain."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from deepinfer_core.api import Settings, StartupError
from deepinfer_serve import wire
from deepinfer_serve.app import Access, App
from deepinfer_serve.cluster import join_cluster
from deepinfer_serve.gate import Gate
from deepinfer_serve.process import start_engine
from deepinfer_serve.router import Router

logger = logging.getLogger("deepinfer")

# With the time that the engine gets to exit, a server is gone 60 s after the signal.
DRAIN_SECONDS = 50
POLL_SECONDS = 0.05
# Longer than load balancers keep an idle connection, so that it is they who close it.
KEEP_ALIVE_SECONDS = 75


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


@dataclass(frozen=True)
class Service:
    host: str
    port: int
    gate: Gate
    access: Access

    async def serve(
        self,
        settings: Settings,
        *,
        name: str | None,
        role: wire.Role,
        cluster_key: str | None,
        profile_dir: Path | None,
    ) -> bool:
        """Return whether the engine lived until it was asked to stop."""
        with self._bind() as listener:
            async with start_engine(settings, clustered=bool(cluster_key)) as engine:
                info = engine.ready.info
                info.model, info.role = name or info.model, role
                app = App(engine, self.gate, self.access)
                if role == "all":
                    app.add_api()
                if cluster_key:
                    app.add_cluster_routes(engine, cluster_key)
                if profile_dir:
                    app.add_profiler(engine, profile_dir)
                await self._listen(listener, app, engine.move_routed_jobs, engine.listener)
                return engine.healthy

    async def route(self, urls: Sequence[str], cluster_key: str) -> None:
        with self._bind() as listener:
            async with join_cluster(urls, cluster_key) as cluster:
                app = App(Router(cluster), self.gate, self.access)
                app.add_api()
                await self._listen(listener, app, lambda: None, cluster.watcher)

    def _bind(self) -> socket.socket:
        """Take the port before the model loads, so that a clash shows at once."""
        # Until the server listens, a signal ends it as Ctrl-C would.
        task = asyncio.current_task()
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        with self._refusals():
            family, kind, protocol, _, address = socket.getaddrinfo(
                self.host, self.port, type=socket.SOCK_STREAM
            )[0]
            listener = socket.socket(family, kind, protocol)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        return listener

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot listen on {self.host}:{self.port}: {error}") from None

    async def _listen(
        self,
        listener: socket.socket,
        app: App,
        hand_over: Callable[[], None],
        backend: asyncio.Task[None],
    ) -> None:
        signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
        backend.add_done_callback(lambda _: signals.put_nowait(None))
        config = uvicorn.Config(
            app.asgi,
            lifespan="off",
            log_level="warning",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        server = _Server(config)
        with self._refusals():
            listener.listen()
        serving = asyncio.create_task(server.serve([listener]))
        host, port, *_ = listener.getsockname()
        if not (ip_address(host).is_loopback or self.access.api_key):
            logger.warning("anyone who can reach %s can use this server: it has no API key", host)
        logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

        await signals.get()
        self.gate.draining = True
        hand_over()
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while self.gate.exchanges and signals.empty():  # A second signal ends the wait.
                    await asyncio.sleep(POLL_SECONDS)
        for exchange in self.gate.exchanges:
            exchange.cancel()
        server.should_exit = True
        await serving
