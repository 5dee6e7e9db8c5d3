"""Speculation with trained weights: SmolLM2-360M, on the CPU.

    python benchmarks/spec_trained.py speed [--rounds 3]
    python benchmarks/spec_trained.py acceptance GSM8K.jsonl [--questions 32]

`speed` times one request at a time, prefill included, with and without the n-gram drafter in turn.
`acceptance` has SmolLM2-135M draft five tokens a step, and verifies all.
"""

from __future__ import annotations

import argparse
import itertools
import json
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from deepinfer_core import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def speed(options: argparse.Namespace, **settings: Any) -> None:
    settings |= {"enable_prefix_caching": False, "kv_cache_tokens": 1024}
    with (
        LLM(MODEL, plugins={"spec": {"method": "none"}}, **settings) as plain,
        LLM(MODEL, plugins={"spec": {"method": "ngram"}}, **settings) as speculating,
    ):
        print(plain.engine.platform.description)
        counted([plain, speculating], ["Hi"], [SamplingParams(max_tokens=2)])
        ratios: dict[str, list[float]] = {name: [] for name in PROMPTS}
        for name in [*PROMPTS] * options.rounds:
            text, temperature = PROMPTS[name]
            params = SamplingParams(max_tokens=options.tokens, temperature=temperature, seed=0)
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


def acceptance(options: argparse.Namespace, **settings: Any) -> None:
    rows = options.gsm8k.read_text().splitlines()[: options.questions]
    chats = [json.loads(row)["question"] for row in rows]
    table = {"method": "draft_model", "model": SMALL_MODEL, "schedule": "fixed"}
    with LLM(MODEL, plugins={"spec": table | {"max_draft_tokens": DRAFTS}}, **settings) as llm:
        for temperature in (0, 1):
            params = [
                SamplingParams(max_tokens=options.tokens, temperature=temperature, seed=seed)
                for seed in range(len(chats))
            ]
            [run] = counted([llm], chats, params)
            share = run["accepted_tokens"] / run["drafted_tokens"]
            print(
                f"temperature {temperature}: {run['accepted_tokens']} of {run['drafted_tokens']} "
                f"drafts accepted ({share:.2f}), or {1 + DRAFTS * share:.2f} tokens a step"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("speed")
    timing.add_argument("--rounds", type=int, default=3)
    timing.set_defaults(run=speed)
    counting = commands.add_parser("acceptance")
    counting.add_argument("gsm8k", type=Path, help="a JSON object with a `question` on each line")
    counting.add_argument("--questions", type=int, default=32)
    counting.set_defaults(run=acceptance)
    options = parser.parse_args()
    options.run(options, accelerator="cpu")


if __name__ == "__main__":
    main()
