"""Shows how far the weights have been read, once that has taken a while."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from deepinfer_core.api import TensorSpec, Weights
from deepinfer_core.loader.weights import WeightSource

logger = logging.getLogger("deepinfer")

SECONDS_BEFORE_BAR = 2
SECONDS_BETWEEN_LINES = 30


@contextmanager
def loading_progress(
    weights: Weights, specs: Mapping[str, TensorSpec], *, expert_share: float
) -> Iterator[None]:
    """Draw a bar on a terminal, and elsewhere log a line now and then.

    `expert_share` is the part of the routed experts that this process reads at start-up.
    """
    assert isinstance(weights, WeightSource)
    read = (spec for spec in specs.values() if not (spec.on_host or spec.tied_to))
    total = sum(math.prod(s.shape) * (expert_share if s.of_experts else 1) for s in read)
    console = Console(stderr=True)
    draws = console.is_terminal and logger.isEnabledFor(logging.INFO)
    columns = "Loading weights", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total)
    due = time.monotonic() + (SECONDS_BEFORE_BAR if draws else SECONDS_BETWEEN_LINES)

    def advance(name: str) -> None:
        nonlocal due
        bar.advance(task, math.prod(specs[name].shape))
        if (now := time.monotonic()) < due:
            return
        due = math.inf if draws else now + SECONDS_BETWEEN_LINES
        if draws:
            stack.enter_context(bar)
        else:
            logger.info("loading weights: %d%%", bar.tasks[0].percentage)

    with ExitStack() as stack:
        weights.on_read = advance
        stack.callback(setattr, weights, "on_read", None)
        yield
