"""Speculative decoding with trained weights."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from statistics import median

from deepinfer_bench import common, options
from deepinfer_core import LLM
from deepinfer_core.api import SamplingParams, Settings

DRAFTS = 5

CODE = """\
def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        total += order["price"] * order["quantity"]
        if largest is None or order["price"] > largest["price"]:
            largest = order
    return {"total": total, "largest": largest, "count": len(orders)}
"""
PROMPTS = {
    "edit": (f"Rename the variable total to revenue in this code.\n\n```python\n{CODE}```", 0),
    "story": ("Write a short story about a lighthouse keeper.", 1),
    "explain": ("Why is the sky blue?", 0),
}


def counted(llms: list[LLM], texts: list[str], params: list[SamplingParams]) -> list[Counter[str]]:
    """Run the same chats on each engine, a step of each in turn so that noise falls on all alike.

    Return by how much each engine's counters moved, and its `nanoseconds`.
    """
    totals = [Counter({name: -count for name, count in llm.stats().items()}) for llm in llms]
    for llm, (text, its_params) in itertools.product(llms, zip(texts, params, strict=True)):
        llm.engine.submit(llm.engine.encode_chat([{"role": "user", "content": text}]), its_params)
    while any(llm.engine.busy for llm in llms):
        for llm, total in zip(llms, totals, strict=True):
            start = time.perf_counter_ns()
            if llm.engine.busy:
                llm.engine.step()
                total["nanoseconds"] += time.perf_counter_ns() - start
    for llm, total in zip(llms, totals, strict=True):
        total.update(llm.stats())
    return totals


def speed(settings: Settings, tokens: int, repeats: int) -> None:
    """Time one request at a time, prefill included, with and without the n-gram drafter."""
    settings = common.with_defaults(settings, kv_cache_tokens=1024)
    with (
        common.start(options.changed(settings, "spec", method="none")) as plain,
        common.start(options.changed(settings, "spec", method="ngram")) as speculating,
    ):
        print(plain.engine.platform.description)
        counted([plain, speculating], ["Hi"], [SamplingParams(max_tokens=2)])
        ratios: dict[str, list[float]] = {name: [] for name in PROMPTS}
        for name in [*PROMPTS] * repeats:
            text, temperature = PROMPTS[name]
            params = SamplingParams(max_tokens=tokens, temperature=temperature, seed=0)
            _, run = runs = counted([plain, speculating], [text], [params])
            without, with_ = (1e9 * r["generated_tokens"] / r["nanoseconds"] for r in runs)
            ratios[name].append(with_ / without)
            print(
                f"{name}: {without:.1f} tokens/s without drafts, {with_:.1f} with; "
                f"{run['generated_tokens']} tokens in {run['steps']} steps, "
                f"{run['accepted_tokens']} of {run['drafted_tokens']} drafts accepted"
            )
    for name, values in ratios.items():
        print(f"{name}: median {median(values):.2f}x ({min(values):.2f} to {max(values):.2f})")


def acceptance(settings: Settings, draft_model: str, chats: list[str], tokens: int) -> None:
    """Have a small model draft five tokens a step, and verify them all."""
    table = {"method": "draft_model", "model": draft_model, "schedule": "fixed"}
    with common.start(options.changed(settings, "spec", max_draft_tokens=DRAFTS, **table)) as llm:
        for temperature in (0, 1):
            params = [
                SamplingParams(max_tokens=tokens, temperature=temperature, seed=seed)
                for seed in range(len(chats))
            ]
            [run] = counted([llm], chats, params)
            share = run["accepted_tokens"] / run["drafted_tokens"]
            print(
                f"temperature {temperature}: {run['accepted_tokens']} of {run['drafted_tokens']} "
                f"drafts accepted ({share:.2f}), or {1 + DRAFTS * share:.2f} tokens a step"
            )
