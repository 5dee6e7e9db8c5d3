"""All of DeepSeek-V4.1 on one device, with random weights and its experts on the host."""

from __future__ import annotations

import json
import math
import random
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from deepinfer_bench import common, options, workloads
from deepinfer_bench.limits import Ceilings, timings
from deepinfer_bench.points import Bench
from deepinfer_bench.rank_slice import RankSlice
from deepinfer_core.api import Engine, Prompt, SamplingParams, Settings, SettingsError

DRAFTS = 3
# Random weights refuse nearly every draft. This is the low end of what DSpark's users report.
COUNTED_WITH_DRAFTS = 2.5
# A step of more requests takes seconds, and is no graph.
FEW_REQUESTS = 256
UNTIMED_STEPS = 6
ONE_REQUEST_STEPS = 32
PROBE_BYTES = 1 << 28
JOB_STEPS = 100
# The job's prompts are written before a model is opened, in tokens that any vocabulary has.
JOB_WORDS = 256
FIRST_EXPERT = "layers.0.ffn.experts.0."

Figures = dict[str, Any]


@dataclass(frozen=True)
class Study:
    settings: Settings
    context: int
    long_prompt: int
    steps: int
    pool_gb: float
    rows: int

    def run(self, cases: list[str]) -> None:
        """Neighbouring cases of large steps share an engine, with default limits and a drafter."""
        large: dict[str, Callable[[Engine], Figures]] = {
            "decode": partial(self._decode, steps=self.steps),
            "dspark": partial(self._decode, steps=self.steps, drafts=DRAFTS),
            "long-prompts": partial(self._prefill, length=self.long_prompt),
            "short-prompts": partial(self._prefill, length=self.context),
        }
        for kind, group in groupby(cases, lambda case: "large" if case in large else case):
            if kind == "job":
                common.print_line({"case": kind} | self._job())
            elif kind == "one-request":
                alone = {kind: partial(self._decode, steps=ONE_REQUEST_STEPS)}
                length = self._decoded(ONE_REQUEST_STEPS, 0)
                self._measure(alone, 0, max_model_len=length, max_num_seqs=1)
            else:
                chosen = {case: large[case] for case in group}
                length = self._decoded(self.steps, DRAFTS)
                if "long-prompts" in chosen:
                    length = max(length, self.long_prompt + 1)
                self._measure(chosen, DRAFTS, max_model_len=length)

    def _measure(
        self, cases: Mapping[str, Callable[[Engine], Figures]], drafts: int, **limits: Any
    ) -> None:
        began = time.perf_counter()
        with common.start(self._whole_model(drafts), **limits) as llm:
            seconds, link = round(time.perf_counter() - began, 1), _Link(llm.engine)
            started = {"case": "engine", "start_up_s": seconds, "link_gb_per_s": link.gb_per_s}
            common.print_line(started | self._describe(llm.engine))
            for case, measure in cases.items():
                figures = measure(llm.engine)
                common.print_line({"case": case} | figures | link.use(figures))

    def _decoded(self, steps: int, drafts: int) -> int:
        """Return the most tokens that a sequence has by the end of a case."""
        return self.context + (1 + drafts) * (steps + UNTIMED_STEPS)

    def _decode(self, engine: Engine, steps: int, drafts: int = 0) -> Figures:
        settings, pages = engine.settings, engine.stats()["total_pages"]
        assert settings.max_num_seqs and settings.kv_cache_tokens
        assert isinstance(engine.architecture, RankSlice)
        engine.architecture.draft_switch.on = bool(drafts)
        each = math.ceil(self._decoded(steps, drafts) * pages / settings.kv_cache_tokens)
        requests = min(settings.max_num_seqs, pages // each)
        bench = Bench(engine, Ceilings(math.inf, math.inf), self.context, 1, profile=None)
        # This ends with a first step in which all decode. A graph is captured in the second.
        with bench.decoding(requests) as context:
            if requests <= FEW_REQUESTS:
                bench.step(2)
            seconds, counts = _time(engine, steps)
        tokens = requests * steps * (COUNTED_WITH_DRAFTS if drafts else 1)
        return {
            "tokens_per_s": round(tokens / seconds, 1),
            "requests": requests,
            "context": round(context),
            "drafts_per_step": round(counts["drafted_tokens"] / (requests * steps), 2),
            **_per_step(steps, seconds, counts),
        }

    def _prefill(self, engine: Engine, length: int) -> Figures:
        """Time full steps from the middle of a queue, so many that a prompt ends in them."""
        budget = engine.settings.max_num_batched_tokens
        assert budget
        steps, rng = max(self.steps, math.ceil(length / budget)), random.Random(0)
        draw = partial(workloads.random_prompt, rng, engine.architecture.vocab_size, length)
        params = SamplingParams(temperature=1, max_tokens=1)
        requests = math.ceil((1 + steps) * budget / length)
        ids = [engine.submit(Prompt(draw()), params) for _ in range(requests)]
        engine.step()
        seconds, counts = _time(engine, steps)
        for request_id in ids:
            engine.abort(request_id)
        while engine.busy:
            engine.step()
        tokens = -counts["queued_tokens"]
        return {
            "tokens_per_s": round(tokens / seconds, 1),
            "tokens_per_step": tokens // steps,
            **_per_step(steps, seconds, counts),
        }

    def _job(self) -> Figures:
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

    def _whole_model(self, drafts: int) -> Settings:
        settings = options.changed(common.sliced(self.settings, 1), drafts=drafts, deal_picks=False)
        return options.changed(settings, "offload", pool_gb=self.pool_gb or None)

    def _describe(self, engine: Engine) -> Figures:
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
        self._expert_bytes = sum(math.prod(spec.shape) for spec in own)
        self.gb_per_s: float | None = None
        if platform.host_link:
            with platform.activate():
                source = platform.host_link.allocate(PROBE_BYTES)
                out = torch.empty_like(source, device=platform.device)
                copy = partial(out.copy_, source, non_blocking=True)
                rate = PROBE_BYTES / min(timings(platform, copy, 5))
            self.gb_per_s = round(rate / 1e9, 2)

    def use(self, figures: Figures) -> Figures:
        rate = figures["streamed_experts_per_step"] * self._expert_bytes / figures["step_s"] / 1e9
        share = self.gb_per_s and round(rate / self.gb_per_s, 3)
        return {"streamed_gb_per_s": round(rate, 2), "share_of_link": share}


def _time(engine: Engine, steps: int) -> tuple[float, dict[str, int]]:
    """Return the seconds from an idle device to the end of the steps, and what they counted."""
    engine.platform.synchronize()
    before, began = engine.stats(), time.perf_counter()
    for _ in range(steps):
        engine.step()
    engine.platform.synchronize()
    seconds = time.perf_counter() - began
    return seconds, {key: count - before[key] for key, count in engine.stats().items()}


def _per_step(steps: int, seconds: float, counts: dict[str, int]) -> Figures:
    return {
        "steps": steps,
        "step_s": round(seconds / steps, 4),
        "streamed_experts_per_step": round(counts["streamed_experts"] / steps, 1),
    }
