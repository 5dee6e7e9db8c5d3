"""All of DeepSeek-V4.1 on one device, with random weights and its experts on the host."""

from __future__ import annotations

import json
import math
import random
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from deepinfer_bench import common, options, workloads
from deepinfer_bench.limits import Ceilings, timings
from deepinfer_bench.points import Bench
from deepinfer_core import LLM
from deepinfer_core.api import Engine, SamplingParams, Settings, SettingsError

DRAFTS = 3
# Random weights refuse nearly every draft. This is the low end of what DSpark's users report.
COUNTED_WITH_DRAFTS = 2.5
# A shape runs directly once and is then captured, and the host is a step ahead.
WARM_UP_STEPS = 4
ONE_REQUEST_STEPS = 32
PROBE_BYTES = 1 << 28
JOB_STEPS = 100
# The job's prompts are written before a model is opened, in tokens that any vocabulary has.
JOB_WORDS = 256
FIRST_EXPERT = "layers.0.ffn.experts.0."


@dataclass(frozen=True)
class Study:
    settings: Settings
    context: int
    long_prompt: int
    steps: int
    pool_gb: float
    rows: int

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
        """Time `deepinfer batch`. As outputs end, its steps get smaller and hardly any shorter."""
        rng, mean = random.Random(0), max(2, self.context // 20)
        rows = [
            {
                "prompt": workloads.random_prompt(rng, JOB_WORDS, rng.randint(mean // 2, 2 * mean)),
                "max_tokens": min(JOB_STEPS, math.ceil(rng.lognormvariate(3.5, 0.7))),
            }
            for _ in range(self.rows)
        ]
        limits = {"max_model_len": 2 * mean + JOB_STEPS, "enable_prefix_caching": True}
        settings = common.with_defaults(self._whole_model(0), **limits)
        with TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("\n".join(map(json.dumps, rows)))
            arguments = "batch", f"-i{source}", f"-o{output}", "--ignore-eos", "--temperature=1"
            command, began = common.command_line(settings, Path(folder), *arguments), time.time()
            if status := subprocess.run(command, check=False).returncode:
                raise SettingsError(f"deepinfer batch ended with status {status}")
            # Unlocking the host's memory takes a while after the last row.
            seconds, answers = output.stat().st_mtime - began, output.read_text().splitlines()
        usages = [json.loads(answer)["response"]["body"]["usage"] for answer in answers]
        made = [usage["completion_tokens"] for usage in usages]
        return {
            "pool_gb": self.pool_gb,
            "requests": len(answers),
            "prompt_tokens": sum(usage["prompt_tokens"] for usage in usages),
            "generated_tokens": sum(made),
            "longest_output": max(made),
            "total_s": round(seconds, 1),
            "tokens_per_s": round(sum(made) / seconds, 1),
        }

    def _start(self, drafts: int, **limits: Any) -> LLM:
        return common.start(self._whole_model(drafts), **limits)

    def _whole_model(self, drafts: int) -> Settings:
        settings = options.changed(common.sliced(self.settings, 1), drafts=drafts, deal_picks=False)
        return options.changed(settings, "offload", pool_gb=self.pool_gb or None)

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
