"""`deepinfer bench throughput`: whole batches, timed from submission to the last token."""

from __future__ import annotations

import importlib.util
import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from deepinfer_bench import common, workloads
from deepinfer_bench.profiling import write_profile
from deepinfer_bench.workloads import Job
from deepinfer_core import LLM
from deepinfer_core.api import RequestError, Settings, SettingsError

Outputs = list[list[int]]
Contender = Callable[[Sequence[Job]], tuple[float, Outputs]]
OURS = "deepinfer"
CHANGE_THE_MODEL = ("adapter", "hf_overrides", "quantization")


def throughput(
    settings: Settings,
    batch: Annotated[
        str, typer.Option(metavar="N,N", help="Requests submitted at once; one line for each.")
    ] = "1,64,256",
    input_tokens: Annotated[int, typer.Option(min=1, help="The length of random prompts.")] = 512,
    output_tokens: Annotated[
        str, typer.Option(metavar="N[-N]", help="The length of outputs, or a range to spread over.")
    ] = "128",
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take prompts from this JSON Lines file.")
    ] = None,
    field: Annotated[str, typer.Option(help="The key of the text in each line.")] = "prompt",
    raw: Annotated[
        bool, typer.Option("--raw", help="Leave the file's prompts out of the chat format.")
    ] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Also time transformers' batched generate.")
    ] = False,
    repeats: common.Repeats = 3,
    profile: common.Profile = None,
) -> None:
    """Time whole batches, prefill included, and print JSON lines."""
    began = time.perf_counter()
    sizes = common.counts("--batch", batch)
    shortest, longest = _length_range(output_tokens)
    needed = 1 + sum(sizes) * (1 + repeats)
    texts = workloads.read_texts(prompts, field, fewest=max(sizes), most=needed) if prompts else []
    if transformers and not importlib.util.find_spec("transformers"):
        raise SettingsError("--transformers needs the transformers package")
    for name in CHANGE_THE_MODEL if transformers else ():
        if getattr(settings, name, None):
            raise SettingsError(f"--transformers would time another model: it cannot take {name}")

    limits = {"max_num_seqs": max(sizes)}
    if not texts:
        limits["max_model_len"] = input_tokens + longest
    with common.start(settings, **limits) as llm:
        started = time.perf_counter()
        engine, rng = llm.engine, random.Random(workloads.SEED)
        encoded = itertools.cycle([workloads.encode(engine, text, raw=raw) for text in texts])
        draw = partial(workloads.random_prompt, rng, engine.architecture.vocab_size, input_tokens)

        def make_jobs(size: int) -> list[Job]:
            lengths = workloads.output_lengths(shortest, longest, size)
            return [Job(next(encoded) if texts else draw(), length) for length in lengths]

        _generate(llm, [Job(make_jobs(1)[0].prompt, 1)])
        answered = time.perf_counter()
        heading = common.describe(engine)
        times = {"startup_s": started - began, "first_token_s": answered - began}
        common.print_line(heading | {name: round(value, 1) for name, value in times.items()})

        contenders: dict[str, Contender] = {OURS: partial(_generate, llm)}
        if transformers:
            from deepinfer_bench.peer import Transformers

            contenders[Transformers.name] = Transformers(engine).run
        for size in sizes:  # The warm-up: some kernels compile on first meeting a shape.
            _race(contenders, partial(make_jobs, size), repeats=1)
        for size in sizes:
            common.print_line(heading | _race(contenders, partial(make_jobs, size), repeats))
        if profile:
            for size in sizes:
                work = partial(_generate, llm, make_jobs(size))
                write_profile(engine.platform, work, profile / f"batch-{size}.trace.json")


def _length_range(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    last = last if dash else first
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last)):
        raise SettingsError(f"--output-tokens takes a length or a range like 16-128, not {text!r}")
    return int(first), int(last)


def _generate(llm: LLM, jobs: Sequence[Job]) -> tuple[float, Outputs]:
    params = [common.greedy(job.output_tokens) for job in jobs]
    began = time.perf_counter()
    results = llm.generate([job.prompt for job in jobs], params)
    seconds = time.perf_counter() - began
    for result in results:
        if result.error:
            raise RequestError(result.error)
    return seconds, [result.outputs[0].token_ids for result in results]


def _race(
    contenders: dict[str, Contender], make_jobs: Callable[[], list[Job]], repeats: int
) -> dict[str, Any]:
    """Run the contenders in turns, so that a change in the machine's load falls on all alike."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    outputs: dict[str, Outputs] = {}
    for _ in range(repeats):
        jobs = make_jobs()
        wanted = [job.output_tokens for job in jobs]
        for name, run in contenders.items():
            seconds, outputs[name] = run(jobs)
            if [len(output) for output in outputs[name]] != wanted:
                raise RequestError(f"{name} cut an output short; is max_model_len large enough?")
            rates[name].append(sum(wanted) / seconds)

    line = {
        "batch": len(jobs),
        "input_tokens": round(statistics.mean(len(job.prompt) for job in jobs), 1),
        "output_tokens": round(statistics.mean(wanted), 1),
        **_summary(rates[OURS]),
    }
    for peer in contenders.keys() - {OURS}:
        same = sum(a == b for a, b in zip(outputs[OURS], outputs[peer], strict=True))
        line["peer"] = {"engine": peer, **_summary(rates[peer]), "same_outputs": same}
        line["ratio"] = round(statistics.median(rates[OURS]) / statistics.median(rates[peer]), 2)
    return line


def _summary(rates: list[float]) -> dict[str, Any]:
    return {
        "output_tokens_per_s": round(statistics.median(rates), 1),
        "runs": [round(rate, 1) for rate in rates],
    }
