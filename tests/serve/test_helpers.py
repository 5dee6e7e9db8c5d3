import asyncio
import os
from contextlib import aclosing
from pathlib import Path
from types import SimpleNamespace

import pytest

from deepinfer_core.api import RequestError
from deepinfer_serve.errors import Refusal
from deepinfer_serve.helpers import HEAVY_BYTES, SMALL_BYTES, Helpers, Load
from deepinfer_serve.served import ServedModel
from tests.serve import chores

MEDIUM, HEAVY = SMALL_BYTES + 1, HEAVY_BYTES + 1


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

    def run(scene, timeout=60):
        async def main():
            async with aclosing(Helpers(ServedModel("m", 1, []), timeout, count=2)) as helpers:
                await scene(helpers)

        asyncio.run(main())

    return run


def test_work_that_fails_takes_too_long_or_kills_its_process_fails_alone(run):
    async def scene(helpers):
        load = Load("a", MEDIUM)
        first = await helpers.run(load, chores.pid)
        assert first != os.getpid() == await helpers.run(Load("a", SMALL_BYTES), chores.pid)
        with pytest.raises(Refusal, match="no good"):
            await helpers.run(load, chores.fail, RequestError("no good"))
        assert await helpers.run(load, chores.pid) == first
        for chore, cause in ((chores.hang, "takes more than 2 s"), (chores.die, "has died")):
            with pytest.raises(Refusal, match=cause):
                await helpers.run(load, chore)
        assert await helpers.run(load, chores.pid) != first

    run(scene, timeout=2)


def test_a_flood_of_small_work_goes_to_the_helpers_too(monkeypatch):
    monkeypatch.setattr("deepinfer_serve.helpers.time", clock := SimpleNamespace(monotonic=int))
    helpers, load = Helpers(ServedModel("m", 1, []), 1), Load("a", SMALL_BYTES)
    assert sum(helpers.may_stay(load) for _ in range(1000)) == 128
    clock.monotonic = lambda: 1
    assert sum(helpers.may_stay(load) for _ in range(1000)) == 32


def test_heavy_work_leaves_a_process_free_and_its_clients_take_turns(run, tmp_path):
    async def scene(helpers):
        def queue(client):
            work = helpers.run(Load(client, HEAVY), chores.wait_for, tmp_path / "go")
            return asyncio.create_task(work)

        tasks = [*map(queue, "aaaaab")]
        await helpers.run(Load("a", MEDIUM), chores.pid)
        tasks.pop(2).cancel()
        (tmp_path / "go").touch()
        times = await asyncio.gather(*tasks)
        assert sorted(times) == [times[index] for index in (0, 1, 4, 2, 3)]

    run(scene)
