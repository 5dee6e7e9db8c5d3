"""A long prompt's first token in a new process, with an empty and a filled directory store."""

from __future__ import annotations

import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from deepinfer_bench import common, options, workloads
from deepinfer_core.api import RequestError, Settings


def first_token(settings: Settings, tokens: int, folder: str) -> tuple[float, int, list[int]]:
    settings = options.changed(settings, "kvstore", directory={"path": folder})
    with common.start(settings, enable_prefix_caching=True) as llm:
        vocab_size = llm.engine.architecture.vocab_size
        prompt = workloads.random_prompt(random.Random(workloads.SEED), vocab_size, tokens)
        llm.generate([1, 2, 3], common.greedy(1))
        start = time.perf_counter()
        [result] = llm.generate(prompt, common.greedy(1))
        if result.error:
            raise RequestError(result.error)
        return time.perf_counter() - start, result.num_cached_tokens, result.outputs[0].token_ids


def run(settings: Settings, tokens: int, repeats: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    for _ in range(repeats):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
        ):
            (cold, _, expected), (warm, cached, token) = (
                processes.submit(first_token, settings, tokens, folder).result() for _ in range(2)
            )
        print(
            f"computed {cold:.2f} s, from the store {warm:.2f} s ({cached:,} tokens cached): "
            f"{cold / warm:.1f}x; {'the same' if token == expected else 'another'} token",
            flush=True,
        )
