"""The progress bar of `LLM.generate` and `LLM.chat`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import islice

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from deepinfer_core.api import Result

# The bar is drawn between steps, since a thread of its own would hold up the host's work for them.
REFRESH_SECONDS = 0.25


@contextmanager
def progress_bar(
    results: dict[int, Result], total: int, *, wanted: bool
) -> Iterator[Callable[[], None]]:
    """Yield what to call after each step. It draws only on a terminal or in a notebook.

    `results` grows as requests end, and the rates count the tokens of those.
    """
    console = Console(stderr=True)
    if not (wanted and total and (console.is_terminal or console.is_jupyter)):
        yield lambda: None
        return

    columns = "Prompts", BarColumn(), MofNCompleteColumn(), "{task.description}"
    bar = Progress(
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total)
    began = drawn = time.monotonic()
    counted = taken = made = cut_off = refused = 0

    def update() -> None:
        nonlocal drawn, counted, taken, made, cut_off, refused
        if (now := time.monotonic()) - drawn < REFRESH_SECONDS and len(results) < total:
            return
        for result in islice(reversed(results.values()), len(results) - counted):
            taken += len(result.prompt_token_ids)
            made += sum(len(output.token_ids) for output in result.outputs)
            if result.prompt_logprobs is None:  # To score a prompt, one asks for a single token.
                cut_off += any(output.finish_reason == "length" for output in result.outputs)
            refused += result.error is not None
        drawn, counted, seconds = now, len(results), max(now - began, 1e-9)
        rates = f"{taken / seconds:,.0f} tokens/s in, {made / seconds:,.0f} out"
        bar.update(task, completed=counted, description=rates)
        draw()

    with _shown(bar) as draw:
        yield update
    finished = total - cut_off - refused
    outcomes = f"{finished:,} finished, {cut_off:,} cut off at the length limit, {refused:,} failed"
    console.print(outcomes, highlight=False)


@contextmanager
def _shown(bar: Progress) -> Iterator[Callable[[], None]]:
    """Yield what redraws a bar. In a notebook rich's own way needs ipywidgets, which many lack."""
    if bar.console.is_jupyter:
        output = import_module("IPython.display").display(bar, display_id=True)
        yield lambda: output.update(bar)
    else:
        with bar:
            yield bar.refresh
