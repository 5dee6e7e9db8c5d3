"""Time a long prompt's first token in a new process, with an empty and a filled directory store.

python benchmarks/store_first_token.py [MODEL] [TOKENS] [ROUNDS]
"""

import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from deepinfer_core import LLM, SamplingParams


def first_token(model, tokens, folder):
    prompt = random.Random(0).choices(range(100, 10_000), k=tokens)
    params = SamplingParams(max_tokens=1, temperature=0)
    with LLM(model, plugins={"kvstore": {"directory": {"path": folder}}}) as llm:
        llm.generate([1, 2, 3], params)
        start = time.perf_counter()
        [result] = llm.generate(prompt, params)
        return time.perf_counter() - start, result.num_cached_tokens, result.outputs[0].token_ids


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", tokens=4000, rounds=3):
    spawn = multiprocessing.get_context("spawn")
    for _ in range(int(rounds)):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes,
        ):
            (cold, _, expected), (warm, cached, token) = (
                processes.submit(first_token, model, int(tokens), folder).result() for _ in range(2)
            )
        print(
            f"computed {cold:.2f} s, from the store {warm:.2f} s ({cached:,} tokens cached): "
            f"{cold / warm:.1f}x; {'the same' if token == expected else 'another'} token",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
