"""Confidence-scheduled verification against five fixed drafts, on DeepSeek-V4.1's dimensions.

    python -m benchmarks.spec_schedule CONFIG.json [--experts 48] [--requests 16 96]

The weights are random, so ACCEPTANCE IS SCRIPTED: each draft's chance is drawn from Beta(1.5, 0.5)
and given as its confidence. All the work is real: DSpark's stages draft, and the model verifies.
At a huge temperature the noise that the two share decides every token, so that each draft is
right until the script spoils it. The schedules take turns on the same running requests, and
meet the same lines of the script, so that luck favours neither.
"""

from __future__ import annotations

import argparse
import math
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.v41_model import write_config
from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import (
    Budgets,
    DrafterContext,
    DrafterSpec,
    Drafting,
    DraftPolicy,
    Offer,
    Outcome,
    hookimpl,
)
from deepinfer_spec.dspark import StagesDrafter

DRAFTS = 5
SCRIPT_LINES = 65_521
# Steps for a change of schedule, or the stall of a capture, to pass through the device's queue.
SETTLING_STEPS = 3
PLAIN_STEPS = 12


class NoDrafts(DraftPolicy):
    def wants_drafts(self, budgets: Budgets) -> bool:
        return False


class Turns(DraftPolicy):
    def __init__(self) -> None:
        self.policies = {"none": NoDrafts(), "fixed": DraftPolicy()}
        self.name, self.step = "none", 0
        self.step_on_device = torch.zeros(())

    def wants_drafts(self, budgets: Budgets) -> bool:
        self.step_on_device.fill_(self.step)
        return self.policies[self.name].wants_drafts(budgets)

    def budget(self, budgets: Budgets, chances: Tensor) -> int:
        return self.policies[self.name].budget(budgets, chances)

    def learn(self, outcome: Outcome) -> None:
        self.policies[self.name].learn(outcome)


TURNS = Turns()


class ScriptedAcceptance(StagesDrafter):
    def __init__(self, context: DrafterContext) -> None:
        super().__init__(context, DRAFTS, scheduled=True)
        TURNS.policies["confidence"], self.policy = self.policy, TURNS
        rng, device = np.random.default_rng(0), context.build.platform.device
        chances = rng.beta(1.5, 0.5, (SCRIPT_LINES, DRAFTS))
        TURNS.step_on_device = torch.zeros((), dtype=torch.int64, device=device)
        self.spoiled = torch.tensor(rng.random(chances.shape) >= chances, device=device)
        self.confidences = torch.tensor(chances, device=device).logit().float()

    def guess(self, drafting: Drafting) -> tuple[Tensor, Tensor]:
        token_ids, _ = super().guess(drafting)
        lines = (drafting.rows * 4099 + TURNS.step_on_device) % SCRIPT_LINES
        return token_ids ^ self.spoiled[lines], self.confidences[lines]


@hookimpl
def deepinfer_drafter() -> Iterator[Offer[DrafterSpec]]:
    spec = DrafterSpec(DRAFTS, ScriptedAcceptance)
    yield Offer("scripted-acceptance", lambda: spec, priority=1, capturable=True)


def install_as_plugin(site: Path) -> None:
    info = site / "spec_schedule-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: spec-schedule\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[deepinfer]\nspec_schedule = {__name__}\n")
    sys.path.append(str(site))


@contextmanager
def counting_waits(totals: Counter[str]) -> Iterator[None]:
    """Count the calls that made the host wait for the GPU's queue to drain."""
    if not torch.cuda.is_initialized():
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    totals["waits"] += sum("called a synchronizing" in str(each.message) for each in caught)


def take_turn(llm: LLM, name: str, steps: range) -> dict[int, Counter[str]]:
    """Return the counts of each step, but for those that a new graph or schedule disturbed."""
    graphs = llm.engine._runner.graphs
    TURNS.name, settled, counts = name, steps.start + SETTLING_STEPS, {}
    before, start = llm.stats(), time.perf_counter()
    for TURNS.step in steps:
        misses, count = graphs and graphs.misses, Counter[str]()
        with counting_waits(count):
            llm.engine.step()
        after, end = llm.stats(), time.perf_counter()
        count.update({counter: after[counter] - before[counter] for counter in after})
        count["microseconds"] = round(1e6 * (end - start))
        before, start = after, end
        if graphs and graphs.misses > misses:
            settled = TURNS.step + SETTLING_STEPS
        if TURNS.step >= settled:
            counts[TURNS.step] = count
    return counts


def report(title: str, requests: int, counts: Iterable[Counter[str]]) -> float:
    """Print what the steps did, and return their tokens a second."""
    total = sum(counts, Counter[str]())
    if not (steps := total["steps"]):
        print(f"{requests} requests, {title}: no step was undisturbed", flush=True)
        return math.nan
    rate = 1e6 * total["generated_tokens"] / total["microseconds"]
    print(
        f"{requests} requests, {title}: {rate:,.0f} tokens/s over {steps} steps; a step takes "
        f"{total['microseconds'] / steps / 1e3:.1f} ms and "
        f"{total['graph_replays'] / steps:.1f} graphs, and for each request verifies "
        f"{total['drafted_tokens'] / steps / requests:.2f} drafts and gives "
        f"{total['generated_tokens'] / steps / requests:.2f} tokens; {total['waits']} host waits",
        flush=True,
    )
    return rate


def compare(llm: LLM, requests: int, options: argparse.Namespace) -> None:
    engine, vocab_size = llm.engine, llm.engine.architecture.vocab_size
    params = SamplingParams(temperature=1e6, ignore_eos=True)
    prompts = [random.choices(range(3, vocab_size), k=options.prompt) for _ in range(requests)]
    ids = [engine.submit(engine.encode(prompt), params) for prompt in prompts]
    TURNS.name = "none"
    while llm.stats()["queued_tokens"]:
        engine.step()
    report("no drafts", requests, take_turn(llm, "none", range(PLAIN_STEPS)).values())
    report("learning", requests, take_turn(llm, "confidence", range(options.learning)).values())

    counts: dict[str, dict[int, Counter[str]]] = {"fixed": {}, "confidence": {}}
    for turn in range(options.rounds):
        steps = range(turn * options.steps, (turn + 1) * options.steps)
        for name in list(counts)[:: -1 if turn % 2 else 1]:
            counts[name] |= take_turn(llm, name, steps)
    both = counts["fixed"].keys() & counts["confidence"].keys()
    fixed, confidence = (report(name, requests, map(counts[name].get, both)) for name in counts)
    print(f"{requests} requests: scheduling gains {confidence / fixed - 1:+.1%}", flush=True)

    assert llm.stats()["running"] == requests and not llm.stats()["preemptions"]
    for request_id in ids:
        engine.abort(request_id)
    while engine.busy:
        engine.step()


def main(**settings: Any) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the released config.json, or a model's folder")
    parser.add_argument("--experts", type=int, default=48)
    parser.add_argument("--requests", type=int, nargs="+", default=[96, 16])
    parser.add_argument("--prompt", type=int, default=1030, help="all stays under 2,048 tokens")
    parser.add_argument("--learning", type=int, default=110, help="steps before the turns")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30, help="in each turn")
    options = parser.parse_args()
    steps = 2 * PLAIN_STEPS + options.learning + 2 * options.rounds * options.steps
    length = options.prompt + (1 + DRAFTS) * steps

    with tempfile.TemporaryDirectory() as scratch:
        install_as_plugin(Path(scratch))
        folder = options.config if options.config.is_dir() else Path(scratch)
        if not options.config.is_dir():
            write_config(options.config, folder, options.experts)
        with LLM(
            folder,
            load_format="dummy",
            enable_prefix_caching=False,
            max_model_len=length,
            max_num_seqs=max(options.requests),
            max_num_batched_tokens=8192,
            kv_cache_tokens=max(options.requests) * (length + 256),
            **settings,
        ) as llm:
            description = llm.engine.platform.description
            print(f"{description}; random weights; acceptance is scripted", flush=True)
            for requests in options.requests:
                compare(llm, requests, options)


if __name__ == "__main__":
    main()
