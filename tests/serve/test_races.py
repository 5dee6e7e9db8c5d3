"""Races that real processes meet too rarely to test. Here the test takes the event loop's turns."""

import asyncio
import socket

import msgspec
import pytest

from deepinfer_serve import wire
from deepinfer_serve.app import Access, App
from deepinfer_serve.balancer import Claim, Member
from deepinfer_serve.cluster import Cluster
from deepinfer_serve.gate import JSON, Answer, Exchange, Gate
from deepinfer_serve.process import EngineProcess
from deepinfer_serve.router import Router
from tests.serve.servers import COMPLETIONS

PROMPT = wire.Measured(1, 0, [])
READY = wire.Ready(wire.Info("model", 4096, 1, 500, 4096, "", None), [])


class OneRow(Cluster):
    """One engine with one row, whose jobs never end."""

    def __init__(self):
        super().__init__([], None)
        self.ready = READY
        self.balancer.add(Member("a", self.ready.info))

    async def send(self, member, job):
        if job.task == "decode":
            await asyncio.Event().wait()
        yield PROMPT


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns_between", range(5))
def test_a_client_that_leaves_just_as_it_gets_a_place_gives_it_back(turns_between):
    async def scene():
        cluster = OneRow()
        cluster.balancer.claim(first := Claim("decode", PROMPT, lambda _: None))
        events = Router(cluster).run(wire.Job(COMPLETIONS, b'{"prompt": "a"}'))
        second = asyncio.ensure_future(anext(events))
        await turns(10)
        assert cluster.counters()["waiting"] == 1

        cluster.balancer.release(first)
        assert (cluster.counters()["running"], cluster.counters()["waiting"]) == (1, 0)
        await turns(turns_between)
        second.cancel()
        await turns(10)
        assert second.cancelled()
        assert cluster.counters()["running"] == 0

    asyncio.run(scene())


async def post(app, path, body, send):
    """Be the web server, for a client that stays."""
    (incoming := asyncio.Queue()).put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    await app(scope | {"headers": [(b"x-api-key", b"key")]}, incoming.get, send)


@pytest.mark.parametrize(("dies_first", "status"), [(False, 200), (True, 503)])
def test_a_job_that_kills_its_engine_at_once_is_not_taken_for_one_that_was_turned_away(
    dies_first, status
):
    """After a 503 the router tries the next engine, and does not count a loss."""

    async def scene():
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        its_reader, its_writer = await asyncio.open_connection(sock=theirs)
        engine, sent = EngineProcess(READY, reader, writer), asyncio.Queue()
        app = App(engine, Gate(1), Access(None, 0, frozenset()))
        app.add_cluster_routes(engine, "key")
        if dies_first:
            its_writer.close()
            await engine.listener
        job = msgspec.msgpack.encode(wire.Job(COMPLETIONS, b"{}", task="prefill"))
        posting = asyncio.create_task(post(app.asgi, "/cluster/jobs", job, sent.put))
        if not dies_first:
            await wire.read_frame(its_reader.readexactly)
            its_writer.close()
        await posting
        writer.close()
        return sent.get_nowait()["status"]

    assert asyncio.run(scene()) == status


@pytest.mark.parametrize("ending", ["read", "drained"])
def test_a_request_is_open_until_its_client_has_taken_the_whole_answer(ending):
    """Or a drain would not wait for it, and no limit would count its memory."""

    async def whole():
        yield b"{}"

    async def scene():
        gate, stalled, read = Gate(1), asyncio.Event(), asyncio.Event()

        async def send(message):
            # As in uvicorn, it is the message after a large one that waits for the client.
            if message.get("body") == b"":
                stalled.set()
                await read.wait()

        exchange = Exchange(gate, lambda _: Answer(JSON, whole()), max_bytes=0)
        posting = asyncio.create_task(post(exchange, "/", b"", send))
        await stalled.wait()
        [task] = gate.exchanges
        if ending == "read":
            read.set()
        else:
            task.cancel()
        await turns(10)
        assert posting.result() is None and not gate.exchanges

    asyncio.run(scene())
