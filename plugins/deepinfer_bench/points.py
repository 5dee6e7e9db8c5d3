"""Measures one point of a sweep, by driving the engine's own loop."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from deepinfer_bench import profiling, workloads
from deepinfer_bench.limits import Ceilings, element_bytes
from deepinfer_bench.rank_slice import RankSlice
from deepinfer_core.api import Engine, Prompt, SamplingParams, SettingsError, Work

# Random weights refuse nearly every draft, and the step's work is the same. DeepSeek counts three
# drafts as 3.25 tokens.
COUNTED_PER_DRAFT = 0.75


@dataclass(frozen=True)
class Bench:
    engine: Engine
    ceilings: Ceilings
    context: int
    repeats: int
    profile: Path | None

    def decode(self, requests: int, *, warm_up: int, steps: int, traced: int) -> dict[str, Any]:
        """Time steps in which all the requests decode, and none begins or ends."""
        engine, platform = self.engine, self.engine.platform
        with self.decoding(requests) as cached:
            self.step(warm_up)
            before = engine.stats()
            spans = [self.step(steps) / steps for _ in range(self.repeats)]
            after = engine.stats()
            # Tracing starts on an empty queue, so the first steps are not yet steady.
            kernels = profiling.trace(platform, partial(self.step, traced))
            idle = profiling.idle_share(kernels[len(kernels) // 4 :])
            if self.profile:
                path = self.profile / f"decode-{requests}.trace.json"
                profiling.write_profile(platform, partial(self.step, traced), path)
            if engine.stats()["running"] != requests:
                raise _does_not_fit(requests)

        def per_request(counter: str) -> float:
            return (after[counter] - before[counter]) / (self.repeats * steps * requests)

        seconds, drafts = statistics.median(spans), per_request("drafted_tokens")
        made = per_request("generated_tokens")
        counted = 1 + COUNTED_PER_DRAFT * drafts if self._slice else made
        own_drafts = round(drafts) if engine.architecture.draft_block_size else 0
        work = Work(
            requests, self.context, 1 + round(drafts), element_bytes(self.engine), own_drafts
        )
        return {
            "requests": requests,
            "tokens_per_s": round(requests * counted / seconds, 1),
            "tokens_per_s_per_user": round(counted / seconds, 1),
            "step_ms": round(seconds * 1e3, 3),
            "runs_ms": [round(span * 1e3, 3) for span in spans],
            "starting_context": round(cached),
            "drafts_per_step": round(drafts, 3),
            "tokens_per_step": round(counted, 3),
            "generated_per_step": round(made, 3),
            "idle_share": None if idle is None else round(idle, 4),
            **self.ceilings.compare(engine.architecture.cost(work), seconds),
        }

    def prefill(self, requests: int) -> dict[str, Any]:
        """Time prompts that are submitted together, until each has its first token."""

        def run() -> float:
            prompts, params = self._prompts([self.context] * requests), self._params(max_tokens=1)
            began = time.perf_counter()
            for prompt in prompts:
                self.engine.submit(prompt, params)
            self._drain()
            return time.perf_counter() - began

        with self.engine.platform.activate():
            scratch = self.engine.platform.peak_memory(run)  # This is also the warm-up.
        spans = [run() for _ in range(self.repeats)]
        if self.profile:
            path = self.profile / f"prefill-{requests}.trace.json"
            profiling.write_profile(self.engine.platform, run, path)
        seconds = statistics.median(spans)
        work = Work(requests, 0, self.context, element_bytes(self.engine))
        return {
            "requests": requests,
            "tokens_per_s": round(requests * self.context / seconds, 1),
            "scratch_gb": round(scratch / 1e9, 2),
            "latency_ms": round(seconds * 1e3, 3),
            "runs_ms": [round(span * 1e3, 3) for span in spans],
            **self.ceilings.compare(self.engine.architecture.cost(work), seconds),
        }

    @contextmanager
    def decoding(self, requests: int) -> Iterator[float]:
        """Bring the requests to the context's length together, and yield their mean length."""
        engine, params = self.engine, self._params(max_tokens=None)
        assert engine.settings.max_num_batched_tokens
        lengths = staggered(requests, self.context, engine.settings.max_num_batched_tokens)
        *earlier, last = self._prompts(lengths)
        before = engine.stats()
        ids = [engine.submit(prompt, params) for prompt in earlier]
        # Prompts are read in order, so the last one's first token says that all are decoding.
        ids.append(engine.submit(last, params, stream=True))
        if self._slice:
            self._slice.skips_prompts = True
        while not (updates := engine.step()):
            pass
        if self._slice:
            self._slice.skips_prompts = False
        stats = engine.stats()
        if any(update.result for update in updates) or stats["running"] != requests:
            raise _does_not_fit(requests)
        yield (sum(lengths) + stats["generated_tokens"] - before["generated_tokens"]) / requests
        if engine.stats()["preemptions"] != before["preemptions"]:
            raise _does_not_fit(requests)
        for request_id in ids:
            engine.abort(request_id)
        self._drain()

    def step(self, count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            self.engine.step()
        return time.perf_counter() - began

    def _drain(self) -> None:
        while self.engine.busy:
            self.engine.step()
        self.engine.platform.synchronize()

    def _prompts(self, lengths: list[int]) -> list[Prompt]:
        """Cut them from one random text, since 256 long ones would take seconds to draw."""
        rng, vocabulary = (
            random.Random(self.engine.stats()["steps"]),
            self.engine.architecture.vocab_size,
        )
        text = workloads.random_prompt(rng, vocabulary, min(sum(lengths), 8 * self.context))
        starts = [rng.randint(0, len(text) - length) for length in lengths]
        return [Prompt(text[at : at + n]) for at, n in zip(starts, lengths, strict=True)]

    def _params(self, max_tokens: int | None) -> SamplingParams:
        # Greedy random weights repeat themselves, and would read the same Engram rows again.
        temperature = 1 if self._slice else 0
        return SamplingParams(temperature=temperature, max_tokens=max_tokens, ignore_eos=True)

    @property
    def _slice(self) -> RankSlice | None:
        architecture = self.engine.architecture
        return architecture if isinstance(architecture, RankSlice) else None


def staggered(requests: int, context: int, budget: int) -> list[int]:
    """Return the prompts' lengths. Each falls short by what it decodes while the rest are read."""
    lengths, steps = [], 0.0
    for decoding in reversed(range(requests)):
        lengths.append(max(1, context - int(steps)))
        steps += lengths[-1] / max(1, budget - decoding)
    return lengths[::-1]


def _does_not_fit(requests: int) -> SettingsError:
    return SettingsError(
        f"{requests} requests did not all keep decoding; "
        "raise max_model_len, max_num_seqs, max_num_batched_tokens or kv_cache_tokens"
    )
