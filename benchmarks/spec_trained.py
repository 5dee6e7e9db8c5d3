"""Speculation with trained weights: SmolLM2-360M, on the CPU unless told otherwise.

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


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def counted(llm: LLM, *request: Any) -> dict[str, float]:
    """Return by how much a chat moves each counter, and the seconds that it takes."""
    before, start = llm.stats(), time.perf_counter()
    llm.chat(*request)
    seconds = time.perf_counter() - start
    return {name: count - before[name] for name, count in llm.stats().items()} | {"time": seconds}


def speed(options: argparse.Namespace, **settings: Any) -> None:
    settings |= {"enable_prefix_caching": False, "kv_cache_tokens": 1024}
    with (
        LLM(MODEL, plugins={"spec": {"method": "none"}}, **settings) as plain,
        LLM(MODEL, plugins={"spec": {"method": "ngram"}}, **settings) as speculating,
    ):
        print(plain.engine.platform.description)
        for llm in (plain, speculating):
            llm.chat(user("Hi"), SamplingParams(max_tokens=2))
        ratios: dict[str, list[float]] = {name: [] for name in PROMPTS}
        for turn, name in itertools.product(range(options.rounds), PROMPTS):
            text, temperature = PROMPTS[name]
            params = SamplingParams(max_tokens=options.tokens, temperature=temperature, seed=0)
            order = (plain, speculating) if turn % 2 else (speculating, plain)
            runs = {llm: counted(llm, user(text), params) for llm in order}
            without, with_ = (
                runs[llm]["generated_tokens"] / runs[llm]["time"] for llm in (plain, speculating)
            )
            ratios[name].append(with_ / without)
            run = runs[speculating]
            print(
                f"{name}: {without:.1f} tokens/s without drafts, {with_:.1f} with; "
                f"{run['generated_tokens']} tokens in {run['steps']} steps, "
                f"{run['accepted_tokens']} of {run['drafted_tokens']} drafts accepted"
            )
    for name, values in ratios.items():
        print(f"{name}: median {median(values):.2f}x ({min(values):.2f} to {max(values):.2f})")


def acceptance(options: argparse.Namespace, **settings: Any) -> None:
    rows = options.gsm8k.read_text().splitlines()[: options.questions]
    chats = [user(json.loads(row)["question"]) for row in rows]
    table = {"method": "draft_model", "model": SMALL_MODEL, "schedule": "fixed"}
    with LLM(MODEL, plugins={"spec": table | {"max_draft_tokens": DRAFTS}}, **settings) as llm:
        for temperature in (0, 1):
            params = [
                SamplingParams(max_tokens=options.tokens, temperature=temperature, seed=seed)
                for seed in range(len(chats))
            ]
            run = counted(llm, chats, params)
            share = run["accepted_tokens"] / run["drafted_tokens"]
            print(
                f"temperature {temperature}: {run['accepted_tokens']} of {run['drafted_tokens']} "
                f"drafts accepted ({share:.2f}), or {1 + DRAFTS * share:.2f} tokens a step"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu")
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
    options.run(options, accelerator=options.accelerator)


if __name__ == "__main__":
    main()
