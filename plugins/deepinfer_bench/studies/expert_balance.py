"""How even EPLB makes a trained model's routing: planned on half the texts, scored on the rest."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from deepinfer_bench import common, options
from deepinfer_bench.recorder import Recorder
from deepinfer_core.api import SamplingParams, Settings, SettingsError
from deepinfer_core.distributed.placement import rank_loads, rebalance_experts

Floats = NDArray[np.float64]


def count_picks(settings: Settings, parts: list[list[str]]) -> list[Floats]:
    """Return [layers, experts] for each list of texts."""
    settings = options.changed(settings, record=True)
    # A graph pads its batch, and the padding would be counted.
    with common.start(settings, kv_cache_tokens=8192, enforce_eager=True) as llm:
        model = llm.engine.architecture
        assert isinstance(model, Recorder)
        if not model.dispatch.picks:
            raise SettingsError(f"{settings.model} has no experts")

        def so_far() -> Floats:
            llm.engine.platform.synchronize()
            return torch.stack(model.dispatch.picks).cpu().double().numpy()

        totals = [so_far()]
        for texts in parts:
            # Unless a prompt is scored, its last layer runs only the last token.
            llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
            totals.append(so_far())
    return list(np.diff(totals, axis=0))


def imbalance(known: Floats | None, scored: Floats, ranks: int, spares: int) -> float:
    """Return the busiest rank's load over the mean, averaged over the layers."""
    slots = np.arange(scored.shape[1] + spares)
    slot_ranks, first = slots * ranks // len(slots), slots % scored.shape[1]
    one_node, ratios = np.zeros(ranks, np.int64), []
    for layer, load in enumerate(scored):
        placement = (
            first if known is None else rebalance_experts(known[layer], first, slot_ranks, one_node)
        )
        loads = rank_loads(load, placement, slot_ranks)
        ratios.append(loads.max() / loads.mean())
    return float(np.mean(ratios))


def run(settings: Settings, texts: list[str], ranks: int) -> None:
    half = len(texts) // 2
    known, scored = count_picks(settings, [texts[:half], texts[half:]])
    print(f"{len(texts)} questions; picks a layer: {known[0].sum():,.0f}, {scored[0].sum():,.0f}")
    print(f"without EPLB:          {imbalance(None, scored, ranks, 0):.3f}")
    print(f"EPLB, no spares:       {imbalance(known, scored, ranks, 0):.3f}")
    print(f"EPLB, a spare a rank:  {imbalance(known, scored, ranks, ranks):.3f}")
