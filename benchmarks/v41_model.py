"""Run DeepSeek-V4.1 at its released dimensions on one NVIDIA GPU, with random weights.

    python benchmarks/v41_model.py CONFIG.json [--experts 48] [--prompt 131072] [--profile]

All layers run, with fewer experts and smaller Engram tables. For each prompt length it reports the
prefill, a lone sequence's decoding after it, and the peak of scratch memory. A prompt of the full
context takes minutes, so `--last-chunk` runs only its most demanding step, over a cache of zeros.
"""

from __future__ import annotations

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Model, Settings
from deepinfer_core.testing.kit import Cache, Kit
from deepinfer_v41.architecture import DeepseekV41

# Tables of about 1 GB. Dummy tables that are larger than this have rows that overlap.
ENGRAM_MODULUS = 160_000
CONTEXT = 1 << 20
WARM_STEPS, TIMED_STEPS = 6, 24


def write_config(source: Path, folder: Path, experts: int) -> None:
    config = json.loads(source.read_text())
    text = config["text_config"]
    del config["vision_config"]
    height = 25 * ENGRAM_MODULUS
    text |= {
        "n_routed_experts": experts,
        "dspark_n_routed_experts": experts,
        "engram_vocab_size": ENGRAM_MODULUS,
        "engram_num_embeddings": [height] * len(text["engram_layer_ids"]),
    }
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def kernel_table(title: str, steps: int = 1) -> Iterator[None]:
    """A kernel's time includes its wait for the one before, so count from that one's end."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        yield
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    totals: dict[str, list[float]] = {}
    clock = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        span = event.time_range
        totals.setdefault(event.name[:60], []).append(span.end - max(span.start, clock))
        clock = span.end
    print(f"{title}: {sum(map(sum, totals.values())) / steps / 1e3:.2f} ms of kernels")
    for name, times in sorted(totals.items(), key=lambda item: -sum(item[1]))[:22]:
        print(f"  {sum(times) / steps / 1e3:9.3f} ms {len(times) / steps:7.0f} x {name}")


def submit(llm: LLM, length: int, tokens: int) -> None:
    prompt = llm.engine.encode(random.choices(range(3, 128_000), k=length))
    params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    llm.engine.submit(prompt, params, stream=True)


def until_tokens(llm: LLM, requests: int = 1) -> float:
    """Return the seconds until so many requests have each given a token."""
    start, seen = time.perf_counter(), set[int]()
    while len(seen) < requests:
        seen |= {update.request_id for update in llm.engine.step()}
    return time.perf_counter() - start


def finish(llm: LLM) -> None:
    while llm.engine.busy:
        for update in llm.engine.step():
            if result := update.result:
                assert result.error is None, result.error
                assert torch.tensor(result.outputs[0].token_logprobs).isfinite().all()


def decode(llm: LLM, title: str, *, profiled: bool) -> None:
    def steps(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            llm.engine.step()
        return (time.perf_counter() - start) / count

    steps(WARM_STEPS)
    print(f"{title}: {1e3 * steps(TIMED_STEPS):.2f} ms a step")
    if profiled:
        with kernel_table(title, 4):
            steps(4)
    finish(llm)


def measure(llm: LLM, options: Any) -> None:
    tokens = WARM_STEPS + TIMED_STEPS + 10
    submit(llm, min(32_768, *options.prompt), tokens)  # This compiles the kernels.
    finish(llm)
    for length in options.prompt:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        submit(llm, length, tokens)
        seconds = until_tokens(llm)
        print(f"prefill of {length:,}: {seconds:.2f} s, {length / seconds:,.0f} tokens/s")
        decode(llm, f"decoding after {length:,}", profiled=options.profile and length < 100_000)
        scratch = torch.cuda.max_memory_allocated() - held
        print(f"memory: {held / 1e9:.1f} GB held, and at most {scratch / 1e9:.2f} GB of scratch")
    if options.profile:
        submit(llm, options.prompt[0], 1)
        with kernel_table(f"prefill of {options.prompt[0]:,}"):
            finish(llm)
    for sequences in options.batch:
        for _ in range(sequences):
            submit(llm, options.batch_prompt, tokens + sequences * options.batch_prompt // 8192)
        until_tokens(llm, sequences)
        title = f"decoding {sequences} sequences after {options.batch_prompt:,}"
        decode(llm, title, profiled=options.profile)


@torch.inference_mode()
def last_chunk(model: Model, settings: Settings) -> None:
    length, tokens = settings.max_model_len or 0, settings.max_num_batched_tokens or 0
    kit = Kit({"accelerator": settings.accelerator}, frozenset())
    cache = Cache(kit, model.state, model.page_size, rows=1, length=length)
    for tensor in cache.rows.state.values():
        tensor.zero_()
    cache.rows.history.random_(3, 128_000)
    for end in (2 * tokens, length):
        cache.rows.lengths[1] = end - tokens
        peak = kit.target.platform.peak_memory(partial(model.forward, cache.batch([(1, tokens)])))
        torch.cuda.synchronize()
        print(f"all layers on {tokens:,} tokens up to {end:,}: {peak / 1e9:.2f} GB of scratch")


def main(**settings: Any) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the released model's config.json")
    parser.add_argument("--experts", type=int, default=48)
    parser.add_argument("--prompt", type=int, nargs="+", default=[131_072])
    parser.add_argument("--batch", type=int, nargs="*", default=[], help="sequences to decode")
    parser.add_argument("--batch-prompt", type=int, default=1200)
    parser.add_argument("--replay", default="exact")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--last-chunk", action="store_true")
    options = parser.parse_args()
    longest = CONTEXT if options.last_chunk else min(max(options.prompt) + 128, CONTEXT)
    options.prompt = [min(length, longest - 64) for length in options.prompt]
    sequences = max([1, *options.batch])
    settings = {"accelerator": "nvidia", "plugins": {"enabled": ["nvidia"]}, **settings}
    models, build = [], DeepseekV41.build

    def remember(*arguments: Any) -> Model:
        models.append(build(*arguments))
        return models[0]

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(DeepseekV41, "build", remember):
        write_config(options.config, Path(folder), options.experts)
        with LLM(
            folder,
            load_format="dummy",
            swa_replay=options.replay,
            enable_prefix_caching=False,
            max_model_len=longest,
            max_num_seqs=sequences,
            kv_cache_tokens=max(longest, sequences * (options.batch_prompt + 256)),
            **settings,
        ) as llm:
            print(torch.cuda.get_device_name(), "graphs:", not llm.engine.settings.enforce_eager)
            measure(llm, options)
            print(llm.stats())
            if options.last_chunk:
                last_chunk(models[0], llm.engine.settings)


if __name__ == "__main__":
    main()
