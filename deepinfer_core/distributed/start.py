"""Starts every rank's engine. Run as a program, it is a worker that rank 0 has launched."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from deepinfer_core.api import Engine, EngineDeadError, Settings, StartupError
from deepinfer_core.distributed.engine import DistributedEngine
from deepinfer_core.distributed.launcher import Launcher, attach
from deepinfer_core.distributed.monitor import FAILED
from deepinfer_core.distributed.parallel_state import ParallelState
from deepinfer_core.distributed.rank_setup import DistributedSetup
from deepinfer_core.distributed.worker import Worker
from deepinfer_core.distributed.world import World, torchrun_world
from deepinfer_core.engine.startup.load import load_engine

logger = logging.getLogger("deepinfer")

_torchrun_ranks_taken = False


def start_distributed_engine(settings: Settings) -> Engine:
    """Under torchrun this returns only on rank 0. The others serve, and then exit."""
    global _torchrun_ranks_taken
    settings = settings.model_copy(update={"eplb_interval": settings.rebalancing_interval})
    if not (world := torchrun_world(settings)):
        launcher = Launcher(settings, __name__)
        return DistributedEngine(*_load(settings, launcher.world, launcher))
    if world.rank:
        _serve(settings, world)
        raise SystemExit(0)
    if _torchrun_ranks_taken:  # Start-up would wait for them for ever.
        raise StartupError(
            "under torchrun a program can start only one engine of several ranks, because the"
            " other ranks serve that one and then exit"
        )
    engine = DistributedEngine(*_load(settings, world))
    _torchrun_ranks_taken = True
    return engine


def _load(
    settings: Settings, world: World, launcher: Launcher | None = None
) -> tuple[Worker, list[dict[str, int]]]:
    """Return this rank's engine, and the first `stats` of every rank's."""
    setup = DistributedSetup(parallel := ParallelState(world, settings.rank_timeout, launcher))
    try:
        with parallel.monitor.guard():
            if launcher:
                launcher.start()
            worker = Worker(load_engine(settings, setup), setup)
            return worker, parallel.rendezvous.all_gather("ready", worker.stats())
    except BaseException as error:
        setup.close()
        if isinstance(error, EngineDeadError):
            raise StartupError(str(error)) from error.__cause__
        raise


def _serve(settings: Settings, world: World) -> None:
    with _sigterm_unwinds():
        worker, _ = _load(settings, world)
    # Rank 0 ends the workers that it launched. Any other would wait for its next command for ever.
    worker.parallel.monitor.exits = not world.folder
    worker.run_busy_loop()
    worker.close()


@contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    """A worker that is ended while it downloads can then remove its partial files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(FAILED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


def _main() -> None:
    world, settings = attach()
    logger.setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
    try:
        _serve(settings, world)
    except (StartupError, EngineDeadError) as error:
        # Rank 0 reports it, but cannot show where a fault lay.
        if error.__cause__ and str(error).startswith(f"rank {world.rank}:"):
            traceback.print_exception(error.__cause__)
        os._exit(FAILED)


if __name__ == "__main__":
    _main()
