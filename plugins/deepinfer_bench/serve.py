"""`deepinfer bench serve`: a server's throughput against its latency, at several loads."""

from __future__ import annotations

import asyncio
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import psutil
import typer

from deepinfer_bench import common
from deepinfer_core import LLM
from deepinfer_core.api import Settings, SettingsError

if TYPE_CHECKING:
    from deepinfer_bench.clients import Timing, Workload

Point = dict[str, Any]

CONVERSATIONS_PER_CLIENT = 4
SECONDS_PER_RATE = 30
LATENCIES = {"first_token_ms": "Time to the first token, ms", "gap_ms": "Time between tokens, ms"}


def serve(
    settings: Settings,
    url: Annotated[
        str | None, typer.Option(help="Drive this server or router. Default: start a server.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="SERVE_API_KEY", help="Its key.")] = None,
    concurrency: Annotated[
        str, typer.Option(metavar="N,N", help="Clients that stream at once; one line for each.")
    ] = "1,64,256",
    rate: Annotated[
        list[float] | None,
        typer.Option(min=0.001, help="Instead, this many arrivals a second. Repeatable."),
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="For each line. Default: 4 a client, or for 30 s.")
    ] = None,
    input_tokens: Annotated[int, typer.Option(min=1, help="The length of random prompts.")] = 512,
    output_tokens: Annotated[int, typer.Option(min=1, help="The length of outputs.")] = 128,
    turns: Annotated[int, typer.Option(min=1, help="Each request goes on for this many.")] = 1,
    long_prompt: Annotated[
        int, typer.Option(min=0, help="A prompt of this many tokens arrives among the streams.")
    ] = 0,
    offline: Annotated[
        bool, typer.Option("--offline", help="Afterwards, time LLM.generate on the same work.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", file_okay=False, help="For the JSON and a plot.")
    ] = None,
) -> None:
    """Drive a server with streaming clients, and print JSON lines."""
    from deepinfer_bench.clients import Workload

    if offline and (url or rate or turns > 1 or long_prompt):
        raise SettingsError("--offline does not go with --url, --rate, --turns or --long-prompt")
    if out:
        common.make_folder(out)
    sizes = [] if rate else common.counts("--concurrency", concurrency)
    loads: list[Point] = [{"rate": each} for each in rate or ()]
    loads += [{"clients": size} for size in sizes]
    if sizes and "max_num_seqs" not in settings.model_fields_set:
        given = settings.model_dump(exclude_unset=True)
        settings = Settings.model_validate(given | {"max_num_seqs": max(sizes)})
    work, points = Workload(input_tokens, output_tokens, turns, long_prompt), []
    with ExitStack() as stack:
        server = None
        if url is None:
            url, server = stack.enter_context(_own_server(settings))
        for load in loads:
            points.append(_measure(url.rstrip("/"), api_key, server, work, load, requests))
            common.print_line(points[-1])
    for point in points if offline else ():
        point |= _beside_offline(settings, work, point)
        common.print_line(point)
    if out:
        (out / "serve.json").write_text(json.dumps(points, indent=1))
        _draw(points, out / "serve.png")


@contextmanager
def _own_server(settings: Settings) -> Iterator[tuple[str, psutil.Process]]:
    with TemporaryDirectory() as folder:
        command = common.command_line(settings, Path(folder), "serve", "--port=0")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            assert server.stderr
            try:
                for line in server.stderr:
                    sys.stderr.write(line)
                    if "listening on" in line:
                        break
                else:
                    raise SettingsError(f"the server ended with status {server.wait()}")
                rest = threading.Thread(target=sys.stderr.writelines, args=(server.stderr,))
                rest.start()
                yield line.split()[-1], psutil.Process(server.pid)
            finally:
                server.terminate()
                server.wait()
            rest.join()


def _measure(
    url: str,
    api_key: str | None,
    server: psutil.Process | None,
    work: Workload,
    load: Point,
    count: int | None,
) -> Point:
    from deepinfer_bench.clients import Workload, drive

    clients = load.get("clients", 0)
    count = (
        count or CONVERSATIONS_PER_CLIENT * clients or math.ceil(SECONDS_PER_RATE * load["rate"])
    )
    # The warm-up: some kernels compile, and graphs are captured, on first meeting a shape.
    warm_up = Workload(work.input_tokens, work.output_tokens, 1, work.long_prompt_tokens)
    asyncio.run(drive(url, api_key, warm_up, clients or 1, clients=clients or 1))
    cpu_before = sum(server.cpu_times()[:2]) if server else 0
    timings = asyncio.run(drive(url, api_key, work, count, **load))
    point = load | summary(timings)
    if server:
        seconds = sum(server.cpu_times()[:2]) - cpu_before
        point["server_us_per_token"] = round(1e6 * seconds / point["output_tokens"], 1)
    return point


def summary(timings: Sequence[Timing]) -> Point:
    seconds = max(each.arrivals[-1] for each in timings) - min(each.sent for each in timings)
    tokens = sum(each.output_tokens for each in timings)
    gaps = [b - a for each in timings for a, b in itertools.pairwise(each.arrivals)]
    point = {
        "requests": len(timings),
        "output_tokens": tokens,
        "output_tokens_per_s": round(tokens / seconds, 1),
        "first_token_ms": _spread([each.arrivals[0] - each.sent for each in timings]),
        "gap_ms": _spread(gaps or [0.0]),
    }
    if earlier := sum(each.earlier_tokens for each in timings):
        reused = sum(min(each.cached_tokens, each.earlier_tokens) for each in timings)
        point["earlier_turns_cached"] = round(reused / earlier, 4)
    return point


def _spread(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    p99 = ordered[math.ceil(0.99 * len(ordered)) - 1]
    values = {"median": statistics.median(ordered), "p99": p99, "worst": ordered[-1]}
    return {name: round(1000 * value, 2) for name, value in values.items()}


def _beside_offline(settings: Settings, work: Workload, point: Point) -> Point:
    """As many sequences run at once as did in the server."""
    from deepinfer_bench.clients import random_prompt

    at_once = min(point["clients"], settings.max_num_seqs or point["clients"])
    given: dict[str, Any] = settings.model_dump(exclude_unset=True) | {"max_num_seqs": at_once}
    with LLM(config=os.devnull, **given) as llm:
        for count in (point["clients"], point["requests"]):  # The first is the warm-up.
            prompts = [random_prompt(work.input_tokens) for _ in range(count)]
            began = time.perf_counter()
            llm.generate(prompts, common.greedy(work.output_tokens))
            offline = count * work.output_tokens / (time.perf_counter() - began)
    share = point["output_tokens_per_s"] / offline
    return {"offline_tokens_per_s": round(offline, 1), "share_of_offline": round(share, 3)}


def _draw(points: list[Point], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5), dpi=130, layout="constrained")
    rates = [point["output_tokens_per_s"] for point in points]
    for axes, (key, label) in zip(figure.subplots(1, 2), LATENCIES.items(), strict=True):
        for name, legend in (("median", "Median"), ("p99", "99th percentile")):
            axes.plot([point[key][name] for point in points], rates, marker="o", label=legend)
        for point, rate in zip(points, rates, strict=True):
            note = f"{point['rate']:g}/s" if "rate" in point else str(point["clients"])
            place = point[key]["median"], rate
            axes.annotate(note, place, (5, 6), textcoords="offset points", fontsize=8)
        axes.set(xlabel=label, ylabel="Tokens/s in all", xlim=0, ylim=(0, 1.15 * max(rates)))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle("Serving: throughput against latency, by clients or arrival rate")
    figure.savefig(path)
