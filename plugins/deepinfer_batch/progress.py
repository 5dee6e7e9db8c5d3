"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections import Counter
from datetime import timedelta
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from deepinfer_batch.outputs.results import Outcome
from deepinfer_core.api import Engine

SECONDS_BETWEEN_BARS = 0.25
SECONDS_BETWEEN_LINES = 10.0

log = logging.getLogger("deepinfer")


class Progress:
    """Draws only in `tick`: a thread of its own would take the GIL from the step at odd times."""

    def __init__(self, engine: Engine, total: int, outcomes: Counter[Outcome]) -> None:
        self.total, self.outcomes = total, outcomes
        self._engine = engine
        self._done_before = self.done
        self._started = self._shown = time.monotonic()
        self._interval = SECONDS_BETWEEN_LINES
        self._bar: bars.Progress | None = None

    @property
    def done(self) -> int:
        return self.outcomes.total()

    def __enter__(self) -> Self:
        console = Console(stderr=True)
        if sys.stderr.isatty() and console.is_interactive:
            text = bars.TextColumn("{task.description}", table_column=Column(no_wrap=True))
            self._bar = bars.Progress(
                bars.BarColumn(12), text, console=console, auto_refresh=False, transient=True
            )
            self._task = self._bar.add_task("", total=self.total, completed=self.done)
            self._interval = SECONDS_BETWEEN_BARS
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        seconds = time.monotonic() - self._started
        log.info("%s, %s in all", self._status(seconds), _clock(seconds))

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._shown < self._interval:
            return
        self._shown = now
        seconds = now - self._started
        status = self._status(seconds)
        if finished := self.done - self._done_before:
            status += f", {_clock(seconds * (self.total - self.done) / finished)} left"
        if self._bar:
            self._bar.update(self._task, completed=self.done, description=status, refresh=True)
        else:
            log.info("%s", status)

    def _status(self, seconds: float) -> str:
        stats = self._engine.stats()
        read, written = (stats[key] / seconds for key in ("prompt_tokens", "generated_tokens"))
        failed = f" ({count:,} failed)" if (count := self.outcomes[Outcome.FAILED]) else ""
        speed = f"{read:,.0f} in + {written:,.0f} out tokens/s"
        return f"{self.done:,}/{self.total:,} rows{failed}, {speed}"


def summary(outcomes: Counter[Outcome]) -> str:
    counts = ", ".join(f"{outcomes[outcome]:,} {outcome.value}" for outcome in Outcome)
    return f"{outcomes.total():,} {'row' if outcomes.total() == 1 else 'rows'}: {counts}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
