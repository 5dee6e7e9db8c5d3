"""Removing what a killed download has written, which the Hub's client never uses again.

Run as a program, this waits until its parent has ended, and then clears up after it.
"""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from deepinfer_core.loader.lock import exclusive

WATCH_SECONDS = 2.0

_cleaners: set[subprocess.Popen[bytes]] = set()
"""Each waits for its pipe to close, which must not happen before this process ends."""


def remove_abandoned(blobs: Path) -> None:
    """Call it with the download's lock. Another program's download is recognised, and spared."""
    if not (before := _progress(blobs)):
        return
    time.sleep(WATCH_SECONDS)  # A writer on another machine shows only by its progress.
    in_use = {
        file.path
        for process in psutil.process_iter(["open_files"])
        for file in process.info["open_files"] or ()
    }
    for path, _ in before.items() & _progress(blobs).items():
        if str(path) not in in_use:
            with suppress(OSError):
                path.unlink()


@contextmanager
def removed_if_killed(blobs: Path, lock: Path) -> Iterator[None]:
    """SIGKILL lets a process do nothing more, so another stands by."""
    cleaner = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(blobs), str(lock)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    _cleaners.add(cleaner)
    try:
        yield
    finally:
        # After an interruption the client's threads may still be writing, until they are killed.
        if not _progress(blobs):
            _cleaners.remove(cleaner)
            cleaner.kill()
            cleaner.communicate()


def _progress(blobs: Path) -> dict[Path, tuple[int, int]]:
    progress = {}
    for path in blobs.glob("*.incomplete"):
        with suppress(OSError):
            status = path.stat()
            progress[path] = status.st_size, status.st_mtime_ns
    return progress


if __name__ == "__main__":
    sys.stdin.read()
    with exclusive(Path(sys.argv[2])):
        remove_abandoned(Path(sys.argv[1]))
