"""A server or a router on threads of the test's own process, where it starts in no time."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, contextmanager

from deepinfer_serve.access import Access
from deepinfer_serve.app import App
from deepinfer_serve.child import read_frames
from deepinfer_serve.cluster import join_cluster
from deepinfer_serve.helpers import Helpers
from deepinfer_serve.lifecycle import listening
from deepinfer_serve.limits import Limits
from deepinfer_serve.process import EngineProcess
from deepinfer_serve.router import Router
from deepinfer_serve.served import ServedModel
from deepinfer_serve.trainer_routes import add_trainer_routes
from deepinfer_serve.worker import Worker, introduce
from tests.serve.servers import API_KEY, CLUSTER_KEY, MODEL, Endpoint

KEYED = Access([API_KEY])


class Local(Endpoint):
    def __init__(self, build, limits, port=0):
        """`build(stack)` makes the app, on the server's own event loop."""
        self._listener = socket.create_server(("127.0.0.1", port))
        self.port = self._listener.getsockname()[1]
        started = Future()
        main = self._main(build, limits, started)
        self._thread = threading.Thread(target=asyncio.run, args=(main,), daemon=True)
        self._thread.start()
        self.app, self._loop, self._ended = started.result(120)

    async def _main(self, build, limits, started):
        async with AsyncExitStack() as stack:
            try:
                app = await build(stack)
                await stack.enter_async_context(listening(self._listener, app, limits))
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result((app, asyncio.get_running_loop(), ended := asyncio.Event()))
            await ended.wait()

    def close(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._ended.set)
            self._thread.join(120)
            assert not self._thread.is_alive()


@contextmanager
def serving(llm, access=KEYED, *, port=0, role="all", trainer_key=None, **limits):
    limits, (ours, theirs) = Limits(**limits), socket.socketpair()
    hello = introduce(llm.engine, clustered=True)
    hello.ready.info.model, hello.ready.info.role = MODEL, role

    def step():
        with theirs:
            Worker(llm.engine, theirs, limits.hang_seconds).serve(read_frames(theirs))

    async def build(stack):
        reader, writer = await asyncio.open_connection(sock=ours)
        stack.callback(writer.close)
        engine = EngineProcess(hello, reader, writer, limits)
        await stack.enter_async_context(aclosing(engine))
        app = App(engine, access, limits)
        app.add_api(engine.helpers, frozenset())
        app.add_cluster_routes(engine, CLUSTER_KEY)
        if trainer_key:
            add_trainer_routes(app, engine, trainer_key, limits)
        return app

    (stepper := threading.Thread(target=step, daemon=True)).start()
    server = Local(build, limits, port)
    try:
        yield server
    finally:
        server.close()
        stepper.join(120)
        assert not stepper.is_alive()


@contextmanager
def routing(servers, access=KEYED, **limits):
    limits = Limits(**limits)

    async def build(stack):
        urls = [server.url for server in servers]
        cluster = await stack.enter_async_context(join_cluster(urls, CLUSTER_KEY, limits))
        model = ServedModel(MODEL, cluster.ready.info.max_model_len, cluster.ready.vocabulary)
        helpers = await stack.enter_async_context(aclosing(Helpers(model, limits.helper_seconds)))
        app = App(Router(cluster), access, limits)
        app.add_api(helpers, frozenset())
        return app

    router = Local(build, limits)
    try:
        yield router
    finally:
        router.close()


@contextmanager
def stalled(llm, after=0):
    """After some steps, the engine's next one waits until this ends. Yield an event for that."""
    engine, reached, released = llm.engine, threading.Event(), threading.Event()
    step, last = engine.step, engine.stats()["steps"] + after

    def waiting_step():
        if engine.stats()["steps"] >= last:
            reached.set()
            released.wait(120)
        return step()

    engine.step = waiting_step
    try:
        yield reached
    finally:
        del engine.step
        released.set()
