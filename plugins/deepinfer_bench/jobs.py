"""`deepinfer bench jobs`: what users run, with default settings, beside the least it could take."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import typer

from deepinfer_bench import common, workloads
from deepinfer_bench.profiling import write_profile
from deepinfer_core import LLM
from deepinfer_core.api import RequestError, SamplingParams, Settings, Work

EMBEDDING, EMBEDDING_DEVIATION = "model.embed_tokens.weight", 8


class Lengths(NamedTuple):
    prompt: int
    output: int


@dataclass(frozen=True)
class Job:
    requests: Sequence[Lengths]
    sampling: Mapping[str, Any] = field(default_factory=lambda: {"temperature": 0})
    prefix: int = 0
    """How many of its first tokens every prompt has in common with the others."""

    @property
    def n(self) -> int:
        return int(self.sampling.get("n", 1))

    @property
    def output_tokens(self) -> int:
        return self.n * sum(request.output for request in self.requests)

    def shrunk(self, factor: int) -> Job:
        def part(length: int) -> int:
            return -(-length // factor)

        requests = [Lengths(*map(part, request)) for request in self.requests[::factor]]
        return replace(self, requests=requests, prefix=self.prefix // factor)

    def steps(self, element_bytes: int) -> Iterator[Work]:
        """Yield the least work: one prefill, and then decode steps of every open sequence at once.

        What sequences share is computed once, and read once a step. Each length is the mean.
        """
        count, prompt = len(self.requests), _mean_prompt(self.requests)
        if "prompt_logprobs" in self.sampling:  # As in a decode, every token needs its logits.
            yield Work(count, 1, prompt - 1, element_bytes)
        else:
            yield Work(count, 0, prompt, element_bytes, shared=self.prefix)
        for made in range(1, max(request.output for request in self.requests)):
            going = [request for request in self.requests if request.output > made]
            prompt = _mean_prompt(going)
            step = Work(self.n * len(going), prompt + made - 1, 1, element_bytes)
            if self.n > 1:
                yield replace(step, shared=prompt, prefixes=len(going))
            else:
                yield replace(step, shared=self.prefix)


JOBS = {
    "one": Job([Lengths(512, 128)]),
    "batch256": Job([Lengths(512, 128)] * 256),
    # Strides that are prime to their range spread the lengths evenly, in no order.
    "rollouts": Job(
        [Lengths(200 + 7 * index, 96 + 53 * index % 400) for index in range(64)],
        {"n": 8, "logprobs": 1},
    ),
    "groups": Job([Lengths(6000, 128)] * 16, {"n": 16}),
    "fewshot": Job(
        [Lengths(1540 + 47 * index % 121, 32 + 37 * index % 200) for index in range(768)],
        prefix=1500,
    ),
    "long": Job([Lengths(16_384, 96)] * 6),
    "scoring": Job([Lengths(400, 1)] * 192, {"temperature": 0, "prompt_logprobs": 1}),
    "penalties": Job(
        [Lengths(128, 128)] * 256,
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    ),
}


def jobs(
    settings: Settings,
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(JOBS)}. Default: all.")
    ] = None,
    shrink: Annotated[
        int, typer.Option(min=1, help="Divide all lengths, and the number of requests, by this.")
    ] = 1,
    repeats: common.Repeats = 3,
    profile: common.Profile = None,
) -> None:
    """Time users' jobs beside the hardware's limit, and print JSON lines."""
    chosen = {name: JOBS[name].shrunk(shrink) for name in common.chosen(names, JOBS)}
    began = time.perf_counter()
    with common.start(settings, enable_prefix_caching=True) as llm:
        heading = common.describe(llm.engine) | {"startup_s": round(time.perf_counter() - began, 1)}
        from deepinfer_bench.limits import Ceilings, element_bytes

        spread_routing(llm)
        engine, rng = llm.engine, random.Random(workloads.SEED)
        ceilings = Ceilings.measure(engine)
        common.print_line(heading | ceilings.describe())
        for name, job in chosen.items():
            if (longest := max(map(sum, job.requests))) > (engine.settings.max_model_len or 0):
                common.print_line({"job": name, "skipped": f"needs a max_model_len of {longest}"})
                continue
            first, *runs = (_run(llm, job, rng) for _ in range(1 + repeats))
            seconds = statistics.median(runs)
            line: dict[str, Any] = {"job": name, "seconds": round(seconds, 3)}
            steps = job.steps(element_bytes(engine))
            if limit := ceilings.least_seconds(engine, steps):
                line |= {"limit_s": round(limit, 3), "share_of_limit": round(limit / seconds, 4)}
            line |= {"output_tokens": job.output_tokens, "warm_up_s": round(first, 3)}
            common.print_line(line | {"runs": [round(run, 3) for run in runs]})
            if profile:
                work = partial(_run, llm, job, rng)
                write_profile(engine.platform, work, profile / f"{name}.trace.json")


def spread_routing(llm: LLM) -> None:
    """Make a dummy mixture route each token by its id, which loads the experts evenly.

    Random attention averages its context, and that mean soon outweighs a small embedding.
    Sequences with a common prefix then pick the same few experts, and a step reads no others.
    """
    import torch

    settings, tensors = llm.engine.settings, llm.engine.architecture.tensors()
    # A head that is tied to such an embedding would only repeat its input.
    tied = any(spec.tied_to for spec in tensors.values())
    mixture = "experts" in llm.engine.architecture.features and not settings.eplb_interval
    if settings.load_format == "dummy" and mixture and EMBEDDING in tensors and not tied:
        device = llm.engine.platform.device
        table = torch.empty(tensors[EMBEDDING].shape, dtype=torch.bfloat16, device=device)
        generator = torch.Generator(device).manual_seed(workloads.SEED)
        table.normal_(0, EMBEDDING_DEVIATION, generator=generator)
        llm.update_weights({EMBEDDING: table})


def _run(llm: LLM, job: Job, rng: random.Random) -> float:
    """The prompts are new in each run, so the prefix cache helps only within one."""
    draw = partial(workloads.random_prompt, rng, llm.engine.architecture.vocab_size)
    prefix = draw(job.prefix)
    prompts = [prefix + draw(request.prompt - job.prefix) for request in job.requests]
    params = [
        SamplingParams(max_tokens=request.output, ignore_eos=True, **job.sampling)
        for request in job.requests
    ]
    began = time.perf_counter()
    results = llm.generate(prompts, params)
    seconds = time.perf_counter() - began
    made = sum(len(output.token_ids) for result in results for output in result.outputs)
    if made != job.output_tokens:
        errors = (result.error for result in results if result.error)
        raise RequestError(next(errors, "an output was cut short; is the KV cache large enough?"))
    return seconds


def _mean_prompt(requests: Sequence[Lengths]) -> int:
    return round(statistics.fmean(request.prompt for request in requests))
