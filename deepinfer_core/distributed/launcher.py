"""Launches the workers on this machine, where torchrun has not, and sees that they end.

`torch.distributed.elastic` starts and stops the processes. Its agent is not used, because that
makes every rank a child and must own the program, while here rank 0 is a script or a notebook.
"""

from __future__ import annotations

import ctypes
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext

from deepinfer_core.api import Settings
from deepinfer_core.distributed.world import World, world_size

EXIT_SECONDS = 10
"""How long a worker has to clean up and end, before it is killed."""
POLL_SECONDS = 0.05
PR_SET_PDEATHSIG = 1
# Rank 0's standard input and output may be a job's rows and results.
REDIRECTED = ("-c", 'exec "$@" </dev/null >&2', "sh")


class Launcher:
    """Makes this process rank 0. Each worker runs `module`, which begins with `attach`."""

    def __init__(self, settings: Settings, module: str) -> None:
        size, self._folder = world_size(settings), tempfile.mkdtemp(prefix="deepinfer-")
        self.world = World(0, size, 0, size, self._folder)
        # In a file that only this user can read: settings may hold a store's password.
        written = settings.model_dump(mode="json", exclude_unset=True)
        Path(self._folder, "settings.json").write_text(json.dumps(written))
        # The same path finds the same plugins. Imports pass over entries that are not text.
        path = os.pathsep.join(entry or "." for entry in sys.path if isinstance(entry, str))
        # A program of their own, unlike multiprocessing's spawn, does not run the caller's again.
        command = (*REDIRECTED, sys.executable, "-P", "-m", module, self._folder, str(os.getpid()))
        self._processes = SubprocessContext(
            "deepinfer",
            "/bin/sh",
            args={index: (*command, str(index + 1), str(size)) for index in range(size - 1)},
            envs={index: {"PYTHONPATH": path} for index in range(size - 1)},
            logs_specs=DefaultLogsSpecs(self._folder),
        )
        self._terminating = threading.Lock()

    def start(self) -> None:
        # On the main thread, elastic would take over the program's signal handlers for good.
        with _elastic_silenced(), ThreadPoolExecutor(1) as thread:
            thread.submit(self._processes.start).result()

    def exit_statuses(self) -> dict[int, int]:
        """Return the status of each worker that has ended, by its rank.

        Elastic's `wait` would tell of one only after it has ended the rest, which can take 30 s.
        """
        handlers = self._processes.subprocess_handlers.items()
        statuses = {index + 1: handler.proc.poll() for index, handler in handlers}
        return {rank: status for rank, status in statuses.items() if status is not None}

    def wait(self) -> None:
        """Give workers that were told to end the time to do so."""
        deadline = time.monotonic() + EXIT_SECONDS
        while len(self.exit_statuses()) < self.world.size - 1 and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def terminate(self) -> None:
        """Send SIGTERM to the workers and their children, and SIGKILL to any that outlast it."""
        with self._terminating, _elastic_silenced():
            for handler in self._processes.subprocess_handlers.values():
                handler.proc.send_signal(signal.SIGCONT)  # A stopped one could not clean up.
            self._processes.close(timeout=EXIT_SECONDS)

    def close(self) -> None:
        self.terminate()
        shutil.rmtree(self._folder, ignore_errors=True)


def attach() -> tuple[World, Settings]:
    """Call it in a launched worker, which from here on ends when rank 0's process does."""
    folder, (parent, rank, size) = sys.argv[1], map(int, sys.argv[2:])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Rank 0 may ignore it, which is inherited.
    if sys.platform == "linux":
        # A stopped worker must wake to see that end. Not SIGKILL: Linux also sends the signal when
        # only the thread that started this process ends.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    settings = Settings.model_validate(json.loads(Path(folder, "settings.json").read_text()))
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()
    return World(rank, size, rank, size, folder), settings


def _end_with(parent: int, folder: str) -> None:
    """Elastic leaves its processes running if their parent is killed."""
    while os.getppid() == parent:
        time.sleep(4 * POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(ProcessLookupError):
        os.killpg(0, signal.SIGTERM)
        time.sleep(EXIT_SECONDS)
        os.killpg(0, signal.SIGKILL)


@contextmanager
def _elastic_silenced() -> Iterator[None]:
    """It would warn of every signal that it sends, beside the engine's one line with the cause."""
    logger = logging.getLogger(SubprocessContext.__module__)

    def only_errors(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger.addFilter(only_errors)
    try:
        yield
    finally:
        logger.removeFilter(only_errors)
