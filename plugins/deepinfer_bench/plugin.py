"""The hooks. Unless `[plugins.bench]` asks for something, they offer only the commands."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_bench import options
from deepinfer_core.api import (
    Architecture,
    Command,
    DrafterSpec,
    Offer,
    Options,
    Settings,
    hookimpl,
)

# What the user asked for by name outranks any other plugin's offer.
PRIORITY = 1000

Config = Mapping[str, Any]


@hookimpl
def deepinfer_options() -> type[Options]:
    return options.BenchOptions


@hookimpl
def deepinfer_command() -> Iterator[Command]:
    import typer

    from deepinfer_bench.jobs import jobs
    from deepinfer_bench.kernels import kernels
    from deepinfer_bench.report import plot
    from deepinfer_bench.serve import serve
    from deepinfer_bench.studies.commands import COMMANDS
    from deepinfer_bench.sweep import sweep
    from deepinfer_bench.throughput import throughput

    bench = typer.Typer(help="Measure speed.", no_args_is_help=True)
    for command in (jobs, throughput, sweep, plot, kernels, serve, *COMMANDS):
        bench.command()(command)
    yield Command("bench", bench)


@hookimpl
def deepinfer_model(
    settings: Settings, config: Config, find_model: Callable[[Settings, Config], Architecture]
) -> Iterator[Offer[Architecture]]:
    wanted, name = options.read(settings), config["architectures"][0]
    if wanted.record:
        from deepinfer_bench.recorder import Recorder

        inner = partial(find_model, options.changed(settings, record=False), config)
        yield Offer(name, lambda: Recorder(inner()), priority=PRIORITY)
    elif wanted.rank_slice:
        from deepinfer_bench.rank_slice import RankSlice

        whole = partial(find_model, options.changed(settings, rank_slice=None))
        yield Offer(name, partial(RankSlice, whole, config, settings), priority=PRIORITY)
    elif ranks := wanted.tensor_slice:
        from deepinfer_bench.studies.tensor_slice import TensorSlice

        model = partial(find_model, options.changed(settings, tensor_slice=None), config)
        yield Offer(name, lambda: TensorSlice(model(), ranks, settings), priority=PRIORITY)


@hookimpl
def deepinfer_drafter(
    settings: Settings, architecture: Architecture
) -> Iterator[Offer[DrafterSpec]]:
    wanted = options.read(settings)
    if wanted.rank_slice and wanted.scripted_acceptance:
        from deepinfer_bench.studies.draft_schedule import DRAFTER

        yield Offer("scripted_acceptance", lambda: DRAFTER, priority=PRIORITY, capturable=True)
    elif wanted.rank_slice and architecture.draft_block_size:
        from deepinfer_bench.rank_slice import DraftSwitch, FixedDrafter, RankSlice

        switch = architecture.draft_switch if isinstance(architecture, RankSlice) else DraftSwitch()
        spec = DrafterSpec(wanted.drafts, partial(FixedDrafter, wanted.drafts, switch))
        yield Offer(
            "rank_slice", lambda: spec, priority=PRIORITY, batch_invariant=True, capturable=True
        )
