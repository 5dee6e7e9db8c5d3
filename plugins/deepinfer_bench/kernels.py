"""`deepinfer bench kernels`: the chosen backends' operations, at the shapes of a model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from deepinfer_bench import common, options
from deepinfer_bench.profiling import write_profile
from deepinfer_core.api import Settings, SettingsError

# The tables are not read here.
ENGRAM_GB = 0.01


def kernels(
    settings: Settings,
    rows: Annotated[
        str, typer.Option(metavar="N,N", help="Tokens in a call, each of its own sequence.")
    ] = "1,64,256",
    context: Annotated[int, typer.Option(min=2, help="The length that attention sees.")] = 1024,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Time only what has this in its name. Repeatable."),
    ] = None,
    peers: Annotated[
        bool, typer.Option("--peers", help="Time dense packed products in other libraries too.")
    ] = False,
    rank_slice: common.RankSlice = None,
    repeats: common.Repeats = 5,
    profile: common.Profile = None,
) -> None:
    """Time each product and attention of a model by itself, and print JSON lines."""
    sizes = common.counts("--rows", rows)
    settings = common.sliced(settings, rank_slice)
    settings = options.changed(settings, record=True, engram_gb=ENGRAM_GB)
    smallest = {"max_num_seqs": 1, "max_model_len": 2, "kv_cache_tokens": 2}
    with common.start(settings, load_format="dummy", **smallest) as llm:
        import torch

        from deepinfer_bench.cases import Cases
        from deepinfer_bench.limits import Ceilings, Stopwatch
        from deepinfer_bench.recorder import Recorder

        engine, platform, model = llm.engine, llm.engine.platform, llm.engine.architecture
        assert isinstance(model, Recorder)
        dtype = getattr(torch, engine.settings.dtype)
        stopwatch = Stopwatch(platform, repeats, use_graphs=not engine.settings.enforce_eager)
        cases = [
            (name, of_size, prepare)
            for of_size in (Cases(model, size, context, dtype, platform.device) for size in sizes)
            for name, prepare in of_size
            if any(part in name for part in only or [""])
        ]
        if not cases:
            raise SettingsError(f"no operation of this model has {only} in its name")
        ceilings = Ceilings.measure(engine, rounds_inputs=model.gemm.rounds_any_input)
        common.print_line(common.describe(engine) | ceilings.describe())

        with platform.activate(), torch.inference_mode():
            for name, of_size, prepare in cases:
                (calls, cost), size = prepare(), of_size.rows
                work = partial(_call_each, calls)
                seconds = stopwatch.median_seconds(work) / len(calls)
                line = {"kernel": name, "rows": size, "microseconds": round(seconds * 1e6, 1)}
                for peer, theirs, count in of_size.peers(name) if peers else ():
                    taken = stopwatch.median_seconds(partial(_call_each, theirs)) / count
                    line[peer] = {
                        "microseconds": round(taken * 1e6, 1),
                        "ratio": round(taken / seconds, 3),
                    }
                common.print_line(line | ceilings.compare(cost, seconds))
                if profile:
                    stem = f"{name} rows {size}".replace(" ", "-")
                    write_profile(platform, work, profile / f"{stem}.trace.json")


def _call_each(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()
