"""Starts the ranks of an engine. Run as a program, it is one that rank 0 has started."""

from __future__ import annotations

import logging
import os
import time
import traceback

from deepinfer_core.api import Engine, EngineDeadError, Settings, StartupError
from deepinfer_core.distributed.member import Member
from deepinfer_core.distributed.ranked import RankedEngine, serve
from deepinfer_core.distributed.team import EXIT_SECONDS, FAILED, Team, read_orders
from deepinfer_core.distributed.world import torchrun_world, world_size
from deepinfer_core.engine.startup.load import load_engine

logger = logging.getLogger("deepinfer")

DEFAULT_EPLB_INTERVAL = 1000

_torchrun_ranks_taken = False


def start_distributed_engine(settings: Settings) -> Engine:
    """Under torchrun this returns only on rank 0. The others serve, and then exit."""
    global _torchrun_ranks_taken
    if settings.eplb_interval is None:
        interval = DEFAULT_EPLB_INTERVAL if settings.num_redundant_experts else 0
        settings = settings.model_copy(update={"eplb_interval": interval})
    if not (place := torchrun_world(settings)):
        return _run(settings, Team.start(world_size(settings), settings, __name__))
    if _torchrun_ranks_taken:  # Start-up would wait for them for ever.
        raise StartupError(
            "under torchrun a program can start only one engine of several ranks, because the"
            " other ranks serve that one and then exit"
        )
    engine = _run(settings, Team(place, settings.rank_timeout))
    _torchrun_ranks_taken = True
    return engine


def _run(settings: Settings, team: Team) -> Engine:
    member = Member(team)
    try:
        with team.together(timed=False):
            local = load_engine(settings, member)
            stats = team.meet("ready", local.stats())
        if team.place.rank == 0:
            return RankedEngine(local, member, stats)
        serve(local, member)
    except EngineDeadError as error:
        member.close()
        raise StartupError(str(error)) from error.__cause__
    except BaseException:
        member.close()
        raise
    raise SystemExit(0)


def _main() -> None:
    place, settings = read_orders()
    logger.setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
    try:
        _run(settings, Team(place, settings.rank_timeout))
    except StartupError as error:  # Rank 0 reports it, but cannot show where a fault lay.
        if error.__cause__ and str(error).startswith(f"rank {place.rank}:"):
            traceback.print_exception(error.__cause__)
        time.sleep(EXIT_SECONDS)  # Rank 0 ends this process, or its own end does and tidies up.
        os._exit(FAILED)


if __name__ == "__main__":
    _main()
