"""All of DeepSeek-V4.1 on one device, with random weights and its experts on the host."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from deepinfer_bench import common, options, workloads
from deepinfer_bench.limits import Ceilings, timings
from deepinfer_bench.points import Bench
from deepinfer_core import LLM
from deepinfer_core.api import Engine, SamplingParams, Settings

DRAFTS = 3
# Random weights refuse nearly every draft. This is the low end of what DSpark's users report.
COUNTED_WITH_DRAFTS = 2.5
# A shape runs directly once and is then captured, and the host is a step ahead.
WARM_UP_STEPS = 4
ONE_REQUEST_STEPS = 32
PROBE_BYTES = 1 << 28
JOB_STEPS = 100
FIRST_EXPERT = "layers.0.ffn.experts.0."


@dataclass(frozen=True)
class Study:
    settings: Settings
    context: int
    long_prompt: int
    steps: int
    pool_gb: float

    def run(self, case: str) -> None:
        """Each case starts an engine of its own, which divides the device's memory for it."""
        cases: dict[str, Callable[[], dict[str, Any]]] = {
            "decode": partial(self._decode, self.steps),
            "dspark": partial(self._decode, self.steps, drafts=DRAFTS),
            "one-request": partial(self._decode, ONE_REQUEST_STEPS, max_num_seqs=1),
            "long-prompts": partial(self._prefill, self.long_prompt),
            "short-prompts": partial(self._prefill, self.context),
            "job": self._job,
        }
        common.print_line({"case": case} | cases[case]())

    def _decode(self, steps: int, drafts: int = 0, **limits: Any) -> dict[str, Any]:
        length = self.context + (1 + drafts) * (WARM_UP_STEPS + steps + 4)
        with self._start(drafts, max_model_len=length, **limits) as llm:
            engine, settings = llm.engine, llm.engine.settings
            assert settings.max_num_seqs and settings.kv_cache_tokens
            pages = engine.stats()["total_pages"]
            each = math.ceil(length / (settings.kv_cache_tokens / pages))
            requests = min(settings.max_num_seqs, pages // each)
            link = _Link(engine)
            bench = Bench(engine, Ceilings(math.inf, math.inf), self.context, 1, profile=None)
            with bench.decoding(requests):
                bench.step(WARM_UP_STEPS)
                before = engine.stats()
                seconds, after = bench.step(steps), engine.stats()
            tokens = requests * steps * (COUNTED_WITH_DRAFTS if drafts else 1)
            drafted = (after["drafted_tokens"] - before["drafted_tokens"]) / (requests * steps)
            return (
                self._describe(engine)
                | link.use(before, after, seconds)
                | {
                    "requests": requests,
                    "drafts_per_step": round(drafted, 2),
                    "step_s": round(seconds / steps, 4),
                    "tokens_per_s": round(tokens / seconds, 1),
                }
            )

    def _prefill(self, length: int) -> dict[str, Any]:
        with self._start(0, max_model_len=length + 1) as llm:
            engine = llm.engine
            assert engine.settings.max_num_batched_tokens
            link, rng = _Link(engine), random.Random(0)
            requests = max(1, self.steps * engine.settings.max_num_batched_tokens // length)
            prompts = _prompts(engine, rng, [length] * (1 + requests))
            llm.generate(prompts.pop(), _params(1), use_tqdm=False)
            before, began = engine.stats(), time.perf_counter()
            llm.generate(prompts, _params(1), use_tqdm=False)
            seconds = time.perf_counter() - began
            return (
                self._describe(engine)
                | link.use(before, engine.stats(), seconds)
                | {
                    "requests": requests,
                    "tokens_per_s": round(requests * length / seconds, 1),
                }
            )

    def _job(self) -> dict[str, Any]:
        """Nothing is skipped. As the outputs end, the steps get smaller and hardly any shorter."""
        began, longest = time.perf_counter(), max(2, self.context // 20)
        with self._start(0, max_model_len=2 * longest + JOB_STEPS) as llm:
            engine, started, rng = llm.engine, time.perf_counter(), random.Random(0)
            assert engine.settings.max_num_seqs
            rows = range(engine.settings.max_num_seqs)
            prompts = _prompts(engine, rng, [rng.randint(longest // 2, 2 * longest) for _ in rows])
            lengths = [min(JOB_STEPS, math.ceil(rng.lognormvariate(3.5, 0.7))) for _ in rows]
            llm.generate(prompts, [_params(length) for length in lengths], use_tqdm=False)
            ended, stats = time.perf_counter(), engine.stats()
            return self._describe(engine) | {
                "requests": len(rows),
                **{name: stats[name] for name in ("steps", "prompt_tokens", "generated_tokens")},
                "start_up_s": round(started - began, 1),
                "total_s": round(ended - began, 1),
                "tokens_per_s": round(stats["generated_tokens"] / (ended - began), 1),
            }

    def _start(self, drafts: int, **limits: Any) -> LLM:
        settings = options.changed(common.sliced(self.settings, 1), drafts=drafts, deal_picks=False)
        if self.pool_gb:
            settings = options.changed(settings, "offload", pool_gb=self.pool_gb)
        return common.start(settings, **limits)

    def _describe(self, engine: Engine) -> dict[str, Any]:
        limits = {"max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"}
        return {
            "card": engine.platform.description,
            "pool_gb": self.pool_gb,
            "engram_gb": options.read(engine.settings).engram_gb,
            **engine.settings.model_dump(include=limits),
        }


class _Link:
    """Compares the bytes that the engine fetches with a plain copy from page-locked memory."""

    def __init__(self, engine: Engine) -> None:
        specs, platform = engine.architecture.tensors(), engine.platform
        # Every tensor of a released expert has one byte to an element.
        own = (spec for name, spec in specs.items() if name.startswith(FIRST_EXPERT))
        self._expert_bytes, self._limit = sum(math.prod(spec.shape) for spec in own), None
        if platform.host_link:
            with platform.activate():
                source = platform.host_link.allocate(PROBE_BYTES)
                out = torch.empty_like(source, device=platform.device)
                copy = partial(out.copy_, source, non_blocking=True)
                self._limit = PROBE_BYTES / min(timings(platform, copy, 5))

    def use(self, before: dict[str, int], after: dict[str, int], seconds: float) -> dict[str, Any]:
        experts = after["streamed_experts"] - before["streamed_experts"]
        rate = experts * self._expert_bytes / seconds
        found = {"streamed_experts": experts, "streamed_gb_per_s": round(rate / 1e9, 2)}
        if self._limit is None:
            return found
        limit = round(self._limit / 1e9, 2)
        return found | {"link_gb_per_s": limit, "share_of_link": round(rate / self._limit, 3)}


def _prompts(engine: Engine, rng: random.Random, lengths: list[int]) -> list[list[int]]:
    return [workloads.random_prompt(rng, engine.architecture.vocab_size, n) for n in lengths]


def _params(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=1, max_tokens=tokens, ignore_eos=True)
