"""A server's or a router's life: bind, start, listen, drain."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from pathlib import Path

from aiohttp import web

from deepinfer_core.api import Settings, StartupError
from deepinfer_serve import wire
from deepinfer_serve.access import Access
from deepinfer_serve.app import App
from deepinfer_serve.cluster import join_cluster
from deepinfer_serve.connections import Connection, IdleConnections
from deepinfer_serve.helpers import Helpers
from deepinfer_serve.limits import Limits
from deepinfer_serve.process import start_engine
from deepinfer_serve.router import Router
from deepinfer_serve.served import ServedModel
from deepinfer_serve.trainer_routes import add_trainer_routes

logger = logging.getLogger("deepinfer")

POLL_SECONDS = 0.05
# After a drain, the last answers get this long to leave.
CLOSE_SECONDS = 1
# Each token makes several objects that last for one step. By default, looking for cycles among
# them takes a quarter of a busy server's time.
OBJECTS_PER_COLLECTION = 50_000


@dataclass(frozen=True)
class Service:
    host: str
    port: int
    access: Access
    limits: Limits
    image_hosts: frozenset[str]

    async def serve(
        self,
        settings: Settings,
        *,
        name: str | None,
        role: wire.Role,
        cluster_key: str | None,
        trainer_key: str | None,
        profile_dir: Path | None,
    ) -> bool:
        """Return whether the engine lived until it was asked to stop."""
        with self._bind() as listener:
            async with start_engine(
                settings, self.limits, name=name, role=role, clustered=bool(cluster_key)
            ) as engine:
                app = self._app(engine, listener)
                if role == "all":
                    app.add_api(engine.helpers, self.image_hosts)
                if cluster_key:
                    app.add_cluster_routes(engine, cluster_key)
                if trainer_key:
                    add_trainer_routes(app, engine, trainer_key, self.limits)
                if profile_dir:
                    app.add_profiler(engine, profile_dir)
                await self._run(listener, app, engine.move_routed_jobs, engine.listener)
                return not engine.listener.done()

    async def route(self, urls: Sequence[str], cluster_key: str) -> None:
        with self._bind() as listener:
            async with join_cluster(urls, cluster_key, self.limits) as cluster:
                info, vocabulary = cluster.ready.info, cluster.ready.vocabulary
                model = ServedModel(info.model, info.max_model_len, vocabulary)
                async with aclosing(Helpers(model, self.limits.helper_seconds)) as helpers:
                    app = self._app(Router(cluster), listener)
                    app.add_api(helpers, self.image_hosts)
                    await self._run(listener, app, lambda: None, cluster.watcher)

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

    def _app(self, backend: wire.Backend, listener: socket.socket) -> App:
        host = listener.getsockname()[0]
        loopback = ip_address(host).is_loopback
        if not (loopback or self.access.api_keys):
            logger.warning("anyone who can reach %s can use this server: it has no API key", host)
        names = self.access.allowed_hosts | {self.host.lower()}
        access = replace(self.access, loopback=loopback, allowed_hosts=names)
        return App(backend, access, self.limits)

    async def _run(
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
        with self._refusals():
            listener.listen()
        gc.freeze()
        gc.set_threshold(OBJECTS_PER_COLLECTION)
        async with listening(listener, app, self.limits):
            host, port, *_ = listener.getsockname()
            logger.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
            await signals.get()
            app.gate.draining = True
            hand_over()
            with suppress(TimeoutError):
                async with asyncio.timeout(self.limits.drain_seconds):
                    while app.gate.tickets and signals.empty():  # A second signal ends the wait.
                        await asyncio.sleep(POLL_SECONDS)


@asynccontextmanager
async def listening(listener: socket.socket, app: App, limits: Limits) -> AsyncIterator[None]:
    """Serve an app. At the end, each request that is still open gets a 503."""
    runner = web.AppRunner(app.web, handler_cancellation=True, shutdown_timeout=CLOSE_SECONDS)
    await runner.setup()
    idle, handlers = IdleConnections(limits.max_idle_connections), runner.server
    assert handlers
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(handlers, idle), sock=listener, backlog=limits.max_requests
    )
    try:
        yield
    finally:
        server.close()
        app.gate.draining = True
        app.gate.end_requests()
        await runner.cleanup()
