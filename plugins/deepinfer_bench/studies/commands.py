"""The studies' flags. A study is imported only when it runs, since it may need another plugin."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from deepinfer_bench import common, workloads
from deepinfer_core.api import Settings, SettingsError

HOST_CASES = "decode", "dspark", "long-prompts", "short-prompts", "one-request", "job"

Questions = Annotated[Path, typer.Argument(help="JSON lines, each with a `question`.")]
Count = Annotated[int, typer.Option(min=1, help="How many of the first questions to take.")]
Tokens = Annotated[int, typer.Option(min=1, help="The most tokens of an output.")]
Requests = Annotated[int, typer.Option(min=1, help="The requests of each run.")]


@contextmanager
def _needs(packages: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SettingsError(f"{error}; in a clone, run pip install {packages}") from None


def experts(
    settings: Settings,
    data: Questions,
    questions: Count = 1000,
    ranks: Annotated[int, typer.Option(min=1, help="The ranks to plan for.")] = 8,
) -> None:
    """Score EPLB's plan on a trained model's routing."""
    from deepinfer_bench.studies import expert_balance

    texts = workloads.read_texts(data, "question", fewest=2, most=questions)
    expert_balance.run(settings, texts, ranks)


def host_experts(
    settings: Settings,
    cases: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(HOST_CASES)}. Default: all but the job."),
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="The tokens of each request.")] = 2000,
    long_prompt: Annotated[int, typer.Option(min=1, help="Those of a long prompt.")] = 65_536,
    steps: Annotated[int, typer.Option(min=1, help="How many large steps to time.")] = 2,
    pool_gb: Annotated[
        float, typer.Option(min=0, help="Layers share host buffers of this size. 0: they do not.")
    ] = 32,
    rows: Annotated[int, typer.Option(min=1, help="The requests of the job.")] = 4096,
) -> None:
    """Time all of DeepSeek-V4.1 on one device, with random weights and experts on the host."""
    from deepinfer_bench.studies.host_experts import Study

    chosen = common.chosen(cases or list(HOST_CASES[:-1]), HOST_CASES)
    Study(settings, context, long_prompt, steps, pool_gb, rows).run(chosen)


def routing() -> None:
    """Simulate 64 saturated engines behind the router."""
    with _needs('".[serve]"'):
        from deepinfer_bench.studies import routing

    ours, round_robin = routing.shares_of_perfect()
    print(f"router {ours:.1%}, round-robin {round_robin:.1%} of perfect balance")


def store(
    settings: Settings,
    input_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt.")] = 4000,
    repeats: common.Repeats = 3,
) -> None:
    """Time a first token with and without a filled cache store."""
    from deepinfer_bench.studies import store

    store.run(settings, input_tokens, repeats)


def rl(settings: Settings, repeats: common.Repeats = 3) -> None:
    """Time sleep, waking and an update of the weights, and measure the memory that sleep frees."""
    from deepinfer_bench.studies import rl

    rl.run(settings, repeats)


def tensor_slice(
    settings: Settings,
    ranks: Annotated[int, typer.Option(min=1, help="The size of the tensor group.")] = 8,
    batch: Annotated[str, typer.Option(metavar="N,N", help="One line for each.")] = "1,64,256",
    context: Annotated[int, typer.Option(min=1, help="The length of each prompt.")] = 512,
) -> None:
    """Time a decode step of one tensor-parallel rank, and compute what its gathers would cost."""
    from deepinfer_bench.studies import tensor_slice

    tensor_slice.run(settings, ranks, common.counts("--batch", batch), context)


def ngram(settings: Settings, output_tokens: Tokens = 128, repeats: common.Repeats = 3) -> None:
    """Time single requests with and without n-gram drafts."""
    from deepinfer_bench.studies import speculation

    speculation.speed(settings, output_tokens, repeats)


def acceptance(
    settings: Settings,
    data: Questions,
    draft_model: Annotated[str, typer.Option(help="The small model that drafts.")],
    questions: Count = 32,
    output_tokens: Tokens = 128,
) -> None:
    """Count how many of a small model's drafts are accepted."""
    from deepinfer_bench.studies import speculation

    texts = workloads.read_texts(data, "question", fewest=1, most=questions)
    speculation.acceptance(settings, draft_model, texts, output_tokens)


def draft_schedule(
    settings: Settings,
    rank_slice: common.RankSlice = 8,
    concurrency: Annotated[
        str, typer.Option(metavar="N,N", help="Requests that decode together.")
    ] = "96,16",
    context: Annotated[int, typer.Option(min=1, help="The length of each prompt.")] = 1030,
    learning: Annotated[int, typer.Option(min=1, help="Steps before the timed turns.")] = 110,
    steps: Annotated[int, typer.Option(min=1, help="Steps in each turn.")] = 30,
    repeats: common.Repeats = 2,
) -> None:
    """Compare scheduled with fixed drafts on DeepSeek-V4.1."""
    with _needs('".[spec]"'):
        from deepinfer_bench.studies import draft_schedule

    sizes = common.counts("--concurrency", concurrency)
    course = draft_schedule.Course(context, learning, steps, repeats)
    draft_schedule.run(common.sliced(settings, rank_slice), sizes, course)


def schema_suite(
    folder: Annotated[Path, typer.Argument(help="The suite's files for draft 2020-12.")],
) -> None:
    """Run the JSON Schema Test Suite on each grammar library."""
    with _needs('".[structured]"'):
        from deepinfer_bench.studies import schema_suite

    schema_suite.run(folder)


def validity(
    settings: Settings,
    samples: Annotated[int, typer.Option(min=1, help="Outputs for each constraint.")] = 8,
) -> int:
    """Check a trained model's structured outputs independently."""
    with _needs('".[structured]"'):
        from deepinfer_bench.studies import validity

    with common.start(settings, dtype="float32", kv_cache_tokens=32_768) as llm:
        counts = validity.run(llm, validity.TASKS, samples, max_tokens=96)
    print(f"{len(validity.TASKS)} constraints: {dict(counts)}")
    return 1 if counts["invalid"] else 0


def masks(
    settings: Settings,
    requests: Requests = 64,
    output_tokens: Tokens = 256,
    repeats: common.Repeats = 3,
) -> None:
    """Compare throughput with and without a JSON schema."""
    with _needs('".[structured]"'):
        from deepinfer_bench.studies import masks

    masks.run(settings, requests, output_tokens, repeats)


def tiles(
    kinds: Annotated[
        list[str] | None, typer.Argument(help="Any of matmul, experts and attention. Default: all.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Every time, as JSON.")] = None,
) -> None:
    """Time the candidate tiles of the NVIDIA kernels."""
    with _needs('".[nvidia]"'):
        from deepinfer_bench.studies import tiles

    tiles.run(common.chosen(kinds, tiles.KINDS), out)


def v41_kernels(
    kinds: Annotated[
        list[str] | None,
        typer.Argument(help="Any of dense, experts, peers, attention, indexer and streams."),
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Also try other tiles.")] = False,
) -> None:
    """Time DeepSeek-V4.1's Hopper kernels at the released shapes."""
    with _needs('".[nvidia]"'):
        from deepinfer_bench.studies import v41_kernels

    v41_kernels.run(common.chosen(kinds, v41_kernels.KINDS), sweep=sweep)


COMMANDS = (
    experts,
    host_experts,
    routing,
    store,
    rl,
    tensor_slice,
    ngram,
    acceptance,
    draft_schedule,
    schema_suite,
    validity,
    masks,
    tiles,
    v41_kernels,
)
