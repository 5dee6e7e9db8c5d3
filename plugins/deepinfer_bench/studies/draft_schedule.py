"""Confidence-scheduled verification against five fixed drafts, on DeepSeek-V4.1's dimensions.

The weights are random, so ACCEPTANCE IS SCRIPTED: each draft's chance is drawn from Beta(1.5, 0.5)
and given as its confidence. All the work is real: DSpark's stages draft, and the model verifies.
At a huge temperature the noise that the two share decides every token, so that each draft is
right until the script spoils it. The schedules take turns on the same running requests, and
meet the same lines of the script, so that luck favours neither.
"""

from __future__ import annotations

import math
import random
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepinfer_bench import common, options
from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import (
    Budgets,
    DrafterContext,
    DrafterSpec,
    Drafting,
    DraftPolicy,
    Outcome,
    Settings,
)
from deepinfer_spec.dspark import StagesDrafter

DRAFTS = 5
SCRIPT_LINES = 65_521
# Steps for a change of schedule, or the stall of a capture, to pass through the device's queue.
SETTLING_STEPS = 3
PLAIN_STEPS = 12


@dataclass(frozen=True)
class Course:
    context: int
    learning: int
    """The steps before the turns."""
    steps: int
    """Those of each turn."""
    rounds: int


class NoDrafts(DraftPolicy):
    def wants_drafts(self, budgets: Budgets) -> bool:
        return False


class Turns(DraftPolicy):
    def __init__(self) -> None:
        self.policies: dict[str, DraftPolicy] = {"none": NoDrafts(), "fixed": DraftPolicy()}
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


DRAFTER = DrafterSpec(DRAFTS, ScriptedAcceptance)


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
    TURNS.name, settled, counts = name, steps.start + SETTLING_STEPS, {}
    before, start = llm.stats(), time.perf_counter()
    for TURNS.step in steps:
        count = Counter[str]()
        with counting_waits(count):
            llm.engine.step()
        after, end = llm.stats(), time.perf_counter()
        count.update({counter: after[counter] - before[counter] for counter in after})
        count["microseconds"] = round(1e6 * (end - start))
        before, start = after, end
        if count["graph_misses"]:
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


def compare(llm: LLM, requests: int, course: Course) -> None:
    engine, vocab_size = llm.engine, llm.engine.architecture.vocab_size
    params = SamplingParams(temperature=1e6, ignore_eos=True)
    prompts = [random.choices(range(3, vocab_size), k=course.context) for _ in range(requests)]
    ids = [engine.submit(engine.encode(prompt), params) for prompt in prompts]
    TURNS.name = "none"
    while llm.stats()["queued_tokens"]:
        engine.step()
    report("no drafts", requests, take_turn(llm, "none", range(PLAIN_STEPS)).values())
    report("learning", requests, take_turn(llm, "confidence", range(course.learning)).values())

    counts: dict[str, dict[int, Counter[str]]] = {"fixed": {}, "confidence": {}}
    for turn in range(course.rounds):
        steps = range(turn * course.steps, (turn + 1) * course.steps)
        for name in list(counts)[:: -1 if turn % 2 else 1]:
            counts[name] |= take_turn(llm, name, steps)
    both = counts["fixed"].keys() & counts["confidence"].keys()
    fixed, confidence = (
        report(name, requests, (counts[name][step] for step in both)) for name in counts
    )
    print(f"{requests} requests: scheduling gains {confidence / fixed - 1:+.1%}", flush=True)

    assert llm.stats()["running"] == requests and not llm.stats()["preemptions"]
    for request_id in ids:
        engine.abort(request_id)
    while engine.busy:
        engine.step()


def run(settings: Settings, sizes: list[int], course: Course) -> None:
    steps = 2 * PLAIN_STEPS + course.learning + 2 * course.rounds * course.steps
    length = course.context + (1 + DRAFTS) * steps
    with common.start(
        options.changed(settings, scripted_acceptance=True, drafts=DRAFTS),
        batch_invariant=False,
        max_model_len=length,
        max_num_seqs=max(sizes),
        max_num_batched_tokens=8192,
        kv_cache_tokens=max(sizes) * (length + 256),
    ) as llm:
        print(f"{llm.engine.platform.description}; random weights; acceptance is scripted")
        for requests in sizes:
            compare(llm, requests, course)
