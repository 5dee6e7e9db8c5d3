"""Notices that a rank has failed, died or hung, and settles on one cause for all ranks."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torch.distributed import Store  # type: ignore[attr-defined]

from deepinfer_core.api import EngineDeadError, StartupError
from deepinfer_core.distributed.interrupts import Interrupts
from deepinfer_core.distributed.launcher import EXIT_SECONDS, POLL_SECONDS, Launcher
from deepinfer_core.distributed.world import World

logger = logging.getLogger("deepinfer")

ECHO_SECONDS = 0.5
"""How long an error that may well be this rank's own waits for a cause in another."""
FAILED = 2
SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


class TimeLimit(NamedTuple):
    seconds: float
    failure: str
    """What it means if the time runs out."""


class Monitor:
    """It has a thread of its own, which can act while the main one waits for a device."""

    def __init__(self, world: World, store: Store, launcher: Launcher | None) -> None:
        self.failure: str | None = None
        self.interrupts = Interrupts()
        self.exits = False
        """Whether the process ends when another rank fails."""
        self._world, self._store, self._launcher = world, store, launcher
        self._name = f"rank {world.rank}"
        self._releases: list[Callable[[], object]] = [launcher.terminate] if launcher else []
        self._deadline: tuple[float, str] | None = None
        self._presses = 0
        self._failing = threading.RLock()
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="deepinfer-monitor", daemon=True).start()

    def check(self) -> None:
        if self.failure:
            raise EngineDeadError(self.failure)

    def on_failure(self, release: Callable[[], object]) -> None:
        """Register what frees a thread or a device that would otherwise wait for a lost rank."""
        self._releases.append(release)

    @contextmanager
    def guard(self, limit: TimeLimit | None = None) -> Iterator[None]:
        """Work that needs all ranks. Whatever cuts it short leaves them out of step for good."""
        self.check()
        self._deadline = (time.monotonic() + limit.seconds, limit.failure) if limit else None
        try:
            with self.interrupts.counted():
                yield
        except EngineDeadError as error:
            self._fail(str(error))
            raise
        except StartupError as error:
            self._fail(f"{self._name}: {error}")
            raise
        except Exception as error:
            self._deadline = None
            self._fail(self._explain(error, limit))
            raise EngineDeadError(self.failure) from error
        except BaseException:
            self._fail(f"{self._name} was interrupted")
            raise
        finally:
            self._deadline = None
        self.check()  # Collectives that were aborted have left nonsense.

    def stop(self) -> None:
        """From here on, a rank that ends has not failed."""
        self._stopped.set()

    def close(self) -> None:
        self.stop()
        self._releases.clear()
        self.interrupts.close()

    def _watch(self) -> None:
        while not self._stopped.wait(4 * POLL_SECONDS):
            failure = self._overdue() or self._interrupted() or self._failure_elsewhere()
            if failure and not self._stopped.is_set():
                self._fail(failure)
                if self.exits:
                    logger.error("%s", self.failure)
                    os._exit(FAILED)

    def _overdue(self) -> str | None:
        deadline = self._deadline
        return deadline[1] if deadline and time.monotonic() > deadline[0] else None

    def _interrupted(self) -> str | None:
        before, self._presses = self._presses, self.interrupts.count()
        if self._presses == 1 and not before and self._world.rank == 0:
            logger.warning("waiting for the other ranks; press Ctrl-C again to end them")
        return f"{self._name} was interrupted" if self._presses > 1 else None

    def _failure_elsewhere(self) -> str | None:
        statuses = self._launcher.exit_statuses() if self._launcher else {}
        for rank, status in statuses.items():
            if -status in SIGNAL_NAMES:
                return f"rank {rank} was ended by {SIGNAL_NAMES[-status]}"
            return self._reported() or f"rank {rank} ended with status {status}"
        return self._reported()

    def _reported(self) -> str | None:
        with suppress(RuntimeError):  # The store may have gone with the rank.
            if self._store.check(["failure"]):
                return self._store.get("failure").decode()
        return None

    def _explain(self, error: Exception, limit: TimeLimit | None) -> str:
        """An error is often only the echo of another rank's end, which takes a while to show."""
        text, patience = " ".join(str(error).split()), ECHO_SECONDS
        if "gloo" not in text:
            own = f"{self._name}: {type(error).__name__}: {text}"
        elif "Timed out" in text:
            own = limit.failure if limit else "a rank did not answer in time (rank_timeout)"
        else:
            own, patience = f"another rank was lost ({text})", EXIT_SECONDS
        # Under torchrun no rank sees another's process, so there is nothing to wait for.
        deadline = time.monotonic() + (patience if self._world.folder else 0)
        while not (cause := self.failure or self._failure_elsewhere()):
            if time.monotonic() >= deadline:
                return own
            time.sleep(POLL_SECONDS)
        return cause

    def _fail(self, failure: str) -> None:
        with self._failing:
            if self.failure:
                return
            self.failure = failure
        self.stop()
        # Each on a thread: NCCL's abort, for one, returns only once the graphs are gone.
        for release in self._releases:
            threading.Thread(target=release, daemon=True).start()
        with suppress(RuntimeError):
            self._store.compare_set("failure", "", failure)
