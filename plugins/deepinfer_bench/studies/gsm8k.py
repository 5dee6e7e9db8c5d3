"""Score lm-eval's GSM8K through deepinfer and then through transformers, and compare the answers.

Both get the same prompts, and decode greedily in float32 on the CPU.
"""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import yaml
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM

from deepinfer_bench import common
from deepinfer_core.api import SamplingParams, Settings

MAX_TOKENS = 256  # lm-eval's default for transformers.


@dataclass(frozen=True)
class Comparison:
    settings: Settings
    rows: Path | None
    questions: int
    shots: int
    batch: int


class Deepinfer(LM):  # type: ignore[misc]
    def __init__(self, options: Comparison) -> None:
        super().__init__()
        settings = options.settings.model_copy(update={"accelerator": "cpu", "dtype": "float32"})
        limits = {"max_num_seqs": options.batch, "max_model_len": 2048, "kv_cache_tokens": 9216}
        self.llm = common.start(settings, enable_prefix_caching=True, **limits)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        prompts, asked = zip(*(request.args for request in requests), strict=True)
        params = [
            SamplingParams(max_tokens=MAX_TOKENS, temperature=0, stop=each["until"])
            for each in asked
        ]
        return [result.outputs[0].text for result in self.llm.generate(prompts, params)]

    def loglikelihood(self, requests: Sequence[Any]) -> None:
        raise NotImplementedError("GSM8K only generates")

    loglikelihood_rolling = loglikelihood


def transformers(options: Comparison) -> Any:
    return HFLM(options.settings.model, device="cpu", dtype="float32", batch_size=options.batch)


def task(options: Comparison) -> Any:
    config = yaml.safe_load((files("lm_eval") / "tasks/gsm8k/gsm8k.yaml").read_text())
    if options.rows:
        rows = datasets.Dataset.from_json(str(options.rows))
        test, train = rows.take(options.questions), rows.skip(options.questions)
        config["custom_dataset"] = lambda **_: datasets.DatasetDict(test=test, train=train)
    return config | {"task": "gsm8k_compared", "tag": None, "num_fewshot": options.shots}


def score(load: Callable[[Comparison], Any], options: Comparison) -> dict[int, str]:
    model = load(options)
    started = time.process_time()
    report = lm_eval.simple_evaluate(
        model, tasks=[task(options)], limit=options.questions, bootstrap_iters=0
    )
    seconds = time.process_time() - started
    [scores], [samples] = report["results"].values(), report["samples"].values()
    shown = ", ".join(f"{key} {x:.0%}" for key, x in scores.items() if "exact_match," in key)
    print(f"{load.__name__.lower()}: {shown}; {seconds:.0f} CPU seconds", flush=True)
    return {sample["doc_id"]: sample["resps"][0][0] for sample in samples}


def run(options: Comparison) -> None:
    # A process for each, so that only one copy of the weights is in memory.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
        ours, theirs = (
            processes.submit(score, load, options).result() for load in (Deepinfer, transformers)
        )
    differing = [question for question in ours if ours[question] != theirs[question]]
    for question in differing:
        print(f"question {question}:\n  {ours[question]!r}\n  {theirs[question]!r}")
    print(f"{len(ours) - len(differing)} of {len(ours)} answers are the same to the letter")
