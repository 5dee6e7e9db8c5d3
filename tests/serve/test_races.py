"""Races that real processes meet too rarely to test. Here the test takes the event loop's turns."""

import asyncio
import socket

import pytest

from deepinfer_serve import wire
from deepinfer_serve.balancer import Claim, Member
from deepinfer_serve.cluster import Cluster
from deepinfer_serve.errors import Refusal
from deepinfer_serve.limits import Limits
from deepinfer_serve.process import EngineProcess
from deepinfer_serve.router import Router
from tests.serve.servers import COMPLETIONS

PROMPT = wire.Measured(1, 0, [])
READY = wire.Ready(wire.Info("model", 4096, 1, 500, 4096), [])


class OneRow(Cluster):
    """One engine with one row, whose jobs never end."""

    def __init__(self):
        super().__init__([], None, Limits())
        self.ready = READY
        self.balancer.add(Member("a", self.ready.info))

    async def send(self, member, job, holds):
        if job.task == "decode":
            await asyncio.Event().wait()
        yield [PROMPT]


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("turns_between", range(5))
def test_a_client_that_leaves_just_as_it_gets_a_place_gives_it_back(turns_between):
    async def scene():
        cluster = OneRow()
        cluster.balancer.claim(first := Claim("decode", PROMPT, lambda _: None))
        events = Router(cluster).run(wire.Job(COMPLETIONS, b'{"prompt": "a"}'), lambda _: None)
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


@pytest.mark.parametrize("dies_first", [False, True])
def test_a_job_that_kills_its_engine_at_once_is_not_taken_for_one_that_was_turned_away(dies_first):
    """A first event makes the status 200. After a 503 the router does not count a loss."""

    async def scene():
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        engine, received = EngineProcess(wire.Hello(READY, None), reader, writer, Limits()), []
        if dies_first:
            theirs.close()
            await engine.listener
        job = wire.Job(COMPLETIONS, b"{}", task="prefill")
        with pytest.raises(Refusal, match="has stopped"):
            async for events in engine.run(job, lambda _: None, routed=True):
                received += events
                theirs.close()
        return received

    assert asyncio.run(scene()) == ([] if dies_first else [wire.Alive()])
