"""The command: it finds what there is to vary, runs the draws, and narrows down a difference."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Annotated

import typer

from deepinfer_core.api import Residency, Settings
from deepinfer_core.cli.verify.cases import Cases
from deepinfer_core.cli.verify.draws import Axis, Draw, engine_axes, plainest
from deepinfer_core.cli.verify.traffic import TRAINING, Finding, play
from deepinfer_core.distributed.world import world_size
from deepinfer_core.registry import Choice
from deepinfer_core.start import start_engine

log = logging.getLogger("deepinfer")

DIFFERS = 1
CPU_CONTEXT, DEVICE_CONTEXT = 256, 2048
OFFLOADED_BYTES = 2e8
RESTLESS = {"eplb_interval": 4, "eplb_min_gain": 0}
ALL_RESIDENT = {"resident_experts_gb": 1_000_000}
# For each kind of offer that changes only the speed: its axis, its counter, and what it needs.
OPTIONAL = {
    "drafter": ("drafts", "drafted_tokens", {}),
    "cache_store": ("store", "store_loads", {"enable_prefix_caching": True}),
}
OTHER_COUNTERS = {
    "shared prefixes": "shared_prefixes",
    "aborts": "aborts",
    "hand-overs": "hand_overs",
    "constraints": "constrained",
    "expert moves": "rebalances",
    "split prompts": "context_parallel_tokens",
}
# These are listed only for a model that has the feature.
FEATURE_COUNTERS = {
    "sliding_window": {"sliding windows": "freed_window_pages"},
    "delta_rule": {"snapshots": "restored_snapshots"},
}
RANKS = {
    "data_parallel_size",
    "tensor_parallel_size",
    "context_parallel_size",
    "num_redundant_experts",
}


def verify(
    settings: Settings,
    draws: Annotated[int, typer.Option(min=1, help="How many mixes of settings to try.")] = 4,
    seed: Annotated[int, typer.Option(help="Fixes the requests and the first draw.")] = 0,
    context: Annotated[
        int | None,
        typer.Option(
            min=CPU_CONTEXT,
            show_default=False,
            help="The longest sequence. Batches grow with it. Default: 256 on a CPU, else 2048.",
        ),
    ] = None,
    keep_ranks: Annotated[
        bool, typer.Option("--keep-ranks", help="Use all ranks in every run: one is too small.")
    ] = False,
    trainer: Annotated[
        bool,
        typer.Option("--trainer", help="Also sleep and reload the weights, with requests open."),
    ] = False,
) -> int:
    """Check that batching, caching and speculation change no bit of an answer."""
    from deepinfer_core.engine.startup.survey import survey

    invariant = settings.model_copy(update={"batch_invariant": True})
    found = survey(invariant, with_model=True, ranks=world_size(settings))
    chosen = {choice.kind: choice for choice in found.choices if choice.offer}
    context = context or (CPU_CONTEXT if chosen["platform"].chosen == "cpu" else DEVICE_CONTEXT)
    needed = {c.plugin.name for kind, c in chosen.items() if c.plugin and kind not in OPTIONAL}
    plain = plainest(settings, context, sorted(needed))
    axes = [*engine_axes(context, sorted(needed)), *_plugin_axes(chosen, needed)]
    if found.spec and found.spec.footprint.experts:
        axes.append(_offload_axis(found.spec.build_offload().residency))
    if world_size(settings) > 1:
        ranks = settings.model_dump(include=RANKS)
        # Experts move between ranks only while all are resident.
        restless = {} if "offload" in chosen or trainer else RESTLESS | ALL_RESIDENT
        if keep_ranks:
            plain = plain.model_copy(update=ranks)
        axes.append(Axis("ranks", [restless if keep_ranks else ranks | restless]))

    with closing(start_engine(plain)) as engine:
        cases = Cases.answered(engine, seed)
        if "constraint_engine" in chosen:
            cases = cases.with_constraint(engine)
    log.setLevel(logging.WARNING)  # Every further engine would introduce itself too.

    def run(draw: Draw) -> Finding:
        return play(draw.on(plain), cases, draw.seed, TRAINING if trainer else ())

    counts: Counter[str] = Counter()
    for index in range(draws):
        draw = Draw.among(axes, seed + index, every=index == 0)
        print(f"{index + 1} of {draws}: {draw}", flush=True)
        if (outcome := run(draw)).difference:
            print("An answer differs. Looking for the setting that causes it...", flush=True)
            draw, difference = _narrow(draw, outcome.difference, run)
            print(f"Cause: {draw}\nFirst difference: {difference}")
            return DIFFERS
        counts += outcome.counts
    print(f"One answer: {counts['generated_tokens']:,} tokens had the bits of the plainest run.")
    counters = {axis.name: axis.counter for axis in axes if axis.counter}
    for feature, own in FEATURE_COUNTERS.items():
        counters |= own if found.spec and feature in found.spec.target.features else {}
    if trainer:
        counters |= {name.replace("_", " "): name for name in TRAINING}
    _show_what_ran(counts, counters | OTHER_COUNTERS)
    return 0


def _plugin_axes(chosen: dict[str, Choice], needed: set[str]) -> Iterator[Axis]:
    """The plainest run leaves out the plugins that the settings take a drafter or a store from."""
    for kind, (name, counter, table) in OPTIONAL.items():
        if kind in chosen and (plugin := chosen[kind].plugin) and plugin.name not in needed:
            yield Axis(name, [{"plugins": {"enabled": [plugin.name]}, **table}], counter)


def _offload_axis(residency: Residency) -> Axis:
    """If the settings offload no expert, only a few are, so that a draw stays quick."""
    kept = residency.resident + residency.slots
    budgets = [kept - min(kept / 2, OFFLOADED_BYTES), *([kept] if residency.streamed else [])]
    choices = [{"resident_experts_gb": budget / 1e9} for budget in budgets]
    return Axis("streamed experts", choices, "streamed_experts")


def _narrow(draw: Draw, difference: str, run: Callable[[Draw], Finding]) -> tuple[Draw, str]:
    """Take back every change without which there is still a difference."""
    for name in reversed(list(draw.changes)):
        if remaining := run(draw.without(name)).difference:
            draw, difference = draw.without(name), remaining
    return draw, difference


def _show_what_ran(counts: Counter[str], counters: dict[str, str]) -> None:
    ran = [name for name, counter in counters.items() if counts[counter]]
    every = dict.fromkeys([*counters, *(name for name, *_ in OPTIONAL.values())])
    print(f"Took place: {', '.join(ran)}.")
    if idle := [name for name in every if name not in ran]:
        print(f"Did not, and so are not checked: {', '.join(idle)}.")
