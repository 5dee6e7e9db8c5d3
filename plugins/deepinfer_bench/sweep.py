"""`deepinfer bench sweep`: throughput against speed for the user, as the load grows."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from deepinfer_bench import common, report
from deepinfer_core.api import Settings, SettingsError

# A shape runs directly once and is then captured, and sampling follows a step behind.
WARM_UP_STEPS = 6
TRACED_STEPS = 6
STEPS_IN_FLIGHT = 2
# Room is left for a step to add this many tokens to a request, and for a last page this long.
TOKENS_PER_STEP = 6
PAGE_SIZE = 64


def sweep(
    settings: Settings,
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="Where the results go.")
    ],
    context: Annotated[int, typer.Option(min=1, help="The tokens of each request.")] = 1024,
    concurrency: Annotated[
        str, typer.Option(metavar="N,N", help="Requests that decode together, or none.")
    ] = "1,8,32,64",
    prefill: Annotated[
        str, typer.Option(metavar="N,N", help="Prompts that arrive together, or none.")
    ] = "1,2,4",
    steps: Annotated[int, typer.Option(min=1, help="Decode steps in each timed run.")] = 16,
    rank_slice: common.RankSlice = None,
    repeats: common.Repeats = 3,
    profile: common.Profile = None,
) -> None:
    """Measure decode and prefill at several loads, and write JSON, a table and two plots."""
    decodes = [] if concurrency == "none" else common.counts("--concurrency", concurrency)
    prefills = [] if prefill == "none" else common.counts("--prefill", prefill)
    if not (requests := max(decodes + prefills, default=0)):
        raise SettingsError("--concurrency and --prefill cannot both be none")
    common.make_folder(out)

    traced = min(steps, TRACED_STEPS)
    all_steps = WARM_UP_STEPS + repeats * steps + 2 * traced + STEPS_IN_FLIGHT
    length = context + (TOKENS_PER_STEP * all_steps if decodes else 1)
    limits = {"max_model_len": length, "kv_cache_tokens": requests * (length + PAGE_SIZE)}
    with common.start(common.sliced(settings, rank_slice), max_num_seqs=requests, **limits) as llm:
        from deepinfer_bench.limits import Ceilings
        from deepinfer_bench.points import Bench

        engine = llm.engine
        ceilings = Ceilings.measure(engine)
        bench = Bench(engine, ceilings, context, repeats, profile)
        run: dict[str, Any] = common.describe(engine) | {"context": context} | ceilings.describe()
        run |= {"settings": engine.settings.model_dump(mode="json"), "decode": [], "prefill": []}

        def keep(phase: str, point: dict[str, Any]) -> None:
            """A later point may run out of memory or time."""
            run[phase].append(point)
            (out / "sweep.json").write_text(json.dumps(run, indent=2) + "\n")
            (out / "sweep.md").write_text(report.tables(run))

        for size in decodes:
            keep("decode", bench.decode(size, warm_up=WARM_UP_STEPS, steps=steps, traced=traced))
        for size in prefills:
            keep("prefill", bench.prefill(size))
    print(report.tables(run), end="", flush=True)
    report.draw({"": run}, out)
