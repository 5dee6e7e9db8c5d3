"""How even EPLB makes a trained model's routing: planned on half of GSM8K, scored on the rest.

python benchmarks/expert_balance.py gsm8k/test.jsonl
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Mixture
from deepinfer_core.distributed.placement import Floats, plan, rank_loads
from deepinfer_core.reference import LocalDispatch

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def count_picks(model: str, dtype: str, parts: list[list[str]]) -> list[Floats]:
    """Return [layers, experts] for each list of texts."""
    counts: list[Floats] = []
    make = LocalDispatch.mixture

    def counting(self: LocalDispatch, num_experts: int, *args: Any, **kwargs: Any) -> Mixture:
        mixture, load = make(self, num_experts, *args, **kwargs), np.zeros(num_experts)
        counts.append(load)

        def run(x: Any, expert_ids: Any, weights: Any) -> Any:
            load[:] += np.bincount(expert_ids.flatten().cpu(), minlength=num_experts)
            return mixture(x, expert_ids, weights)

        return run

    totals = []
    with (
        mock.patch.object(LocalDispatch, "mixture", counting),
        LLM(model, dtype=dtype, enable_prefix_caching=False, kv_cache_tokens=8192) as llm,
    ):
        for texts in parts:
            for load in counts:
                load[:] = 0
            # Unless a prompt is scored, its last layer runs only the last token.
            llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
            totals.append(np.array(counts))
    return totals


def imbalance(known: Floats | None, scored: Floats, ranks: int, spares: int) -> float:
    """Return the busiest rank's load over the mean, averaged over the layers."""
    slots = np.arange(scored.shape[1] + spares)
    slot_ranks, first = slots * ranks // len(slots), slots % scored.shape[1]
    one_node, ratios = np.zeros(ranks, np.int64), []
    for layer, load in enumerate(scored):
        placement = first if known is None else plan(known[layer], first, slot_ranks, one_node)
        loads = rank_loads(load, placement, slot_ranks)
        ratios.append(loads.max() / loads.mean())
    return float(np.mean(ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines, each with a question")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args()

    lines = options.data.read_text().splitlines()[: options.questions]
    texts, half = [json.loads(line)["question"] for line in lines], len(lines) // 2
    known, scored = count_picks(options.model, options.dtype, [texts[:half], texts[half:]])
    ranks = options.ranks
    print(f"{len(texts)} questions; picks a layer: {known[0].sum():,.0f}, {scored[0].sum():,.0f}")
    print(f"without EPLB:          {imbalance(None, scored, ranks, 0):.3f}")
    print(f"EPLB, no spares:       {imbalance(known, scored, ranks, 0):.3f}")
    print(f"EPLB, a spare a rank:  {imbalance(known, scored, ranks, ranks):.3f}")


if __name__ == "__main__":
    main()
