"""What a trainer waits for between two batches of rollouts, and the memory that it is left."""

from __future__ import annotations

import random
import time
from collections.abc import Callable

import torch

from deepinfer_bench import common, workloads
from deepinfer_core import LLM
from deepinfer_core.api import Settings, SettingsError

SEQUENCES, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 16, 8


def run(settings: Settings, repeats: int) -> None:
    # The trainer's copy of the weights has to fit beside the engine.
    with common.start(settings, gpu_memory_utilization=0.75) as llm:
        engine, platform, rng = llm.engine, llm.engine.platform, random.Random(workloads.SEED)
        vocab_size = engine.architecture.vocab_size
        prompts = [
            workloads.random_prompt(rng, vocab_size, PROMPT_TOKENS) for _ in range(SEQUENCES)
        ]

        def roll_out() -> list[list[float]]:
            results = llm.generate(prompts, common.greedy(OUTPUT_TOKENS), use_tqdm=False)
            return [result.outputs[0].token_logprobs for result in results]

        def first_token() -> None:
            llm.generate(prompts[0], common.greedy(1), use_tqdm=False)

        def timed(work: Callable[[], object]) -> float:
            platform.synchronize()
            start = time.perf_counter()
            work()
            platform.synchronize()
            return round(time.perf_counter() - start, 3)

        first_token()
        expected, cycles = roll_out(), []
        for _ in range(repeats):
            awake, sleep = platform.memory().free, timed(llm.sleep)
            asleep, wake_up = platform.memory().free, timed(llm.wake_up)
            cycles.append({"sleep": sleep, "wake_up": wake_up, "first_token": timed(first_token)})
            if roll_out() != expected and engine.settings.batch_invariant:
                raise RuntimeError("the answers have changed in sleep")

        updates = _time_updates(llm, repeats, timed)
        figures = common.describe(engine)
    held = platform.memory().free - awake
    common.print_line(
        figures
        | {
            "engine_gb": round(held / 1e9, 2),
            "freed_by_sleep": round((asleep - awake) / held, 4)
            if platform.has_own_memory
            else None,
            "sleep_to_first_token_s": [round(sum(cycle.values()), 3) for cycle in cycles],
            "of_which": cycles,
            "update_s": updates,
        }
    )


def _time_updates(
    llm: LLM, repeats: int, timed: Callable[[Callable[[], object]], float]
) -> list[float]:
    specs, device = llm.engine.architecture.tensors(), llm.engine.platform.device
    if any(spec.dtype for spec in specs.values()):
        raise SettingsError("this study makes up a trainer's tensors, and none that is quantised")
    tensors = {
        name: torch.empty(spec.shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)
        for name, spec in specs.items()
        if not spec.tied_to
    }
    tensors |= {name: tensors[spec.tied_to] for name, spec in specs.items() if spec.tied_to}
    return [timed(lambda: llm.update_weights(tensors.items())) for _ in range(repeats)]
