"""A lock among processes, on one machine or several, so that only one does a long job.

filelock lost here: `flock` succeeds for everyone on Lustre and GPFS, and a soft lock outlives a
holder that was killed. This lock is a directory that holds one file, named after the holder.
Renaming a directory onto it succeeds only while it is empty or absent, and removing a dead
holder's file can never remove its successor's.
"""

from __future__ import annotations

import errno
import hashlib
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.05
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 90.0
"""A holder that shows no sign of life for this long is gone. NFS caches times for up to 60 s."""


@contextmanager
def exclusive(lock: Path) -> Iterator[None]:
    """Wait for the lock. It only saves work, so where none can be made the job goes ahead."""
    holder = lock / f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
    done = threading.Event()
    try:
        with suppress(OSError):
            _acquire(holder)
            threading.Thread(target=_show_life, args=(holder, done), daemon=True).start()
        yield
    finally:
        done.set()
        with suppress(OSError):
            holder.unlink()
            lock.rmdir()


def _acquire(holder: Path) -> None:
    last_signs: dict[tuple[str, int], float] = {}
    while not _try_to_take(holder):
        with suppress(FileNotFoundError):
            for other in holder.parent.iterdir():
                # The silence is timed by our own clock, since the holder's may differ.
                sign = other.name, other.stat().st_mtime_ns
                last_signs = {sign: last_signs.get(sign, time.monotonic())}
                if _has_ended(other.name) or time.monotonic() - last_signs[sign] > SILENCE_SECONDS:
                    other.unlink()
        time.sleep(POLL_SECONDS)


def _try_to_take(holder: Path) -> bool:
    lock = holder.parent
    with suppress(FileNotFoundError):
        if any(lock.iterdir()):
            return False
    claim = lock.with_name(f"{lock.name}.{holder.name}")
    claim.mkdir(parents=True)
    try:
        (claim / holder.name).touch()
        claim.rename(lock)
    except OSError as error:
        shutil.rmtree(claim, ignore_errors=True)
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _show_life(holder: Path, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            os.utime(holder)


def _machine() -> str:
    """Name the place in which process ids have one meaning. Containers may share a host's name."""
    place = f"{socket.gethostname()} {os.path.realpath('/proc/self/ns/pid').rpartition('/')[2]}"
    return hashlib.sha256(place.encode()).hexdigest()[:12]


def _has_ended(holder: str) -> bool:
    machine, _, rest = holder.partition("-")
    if machine != _machine():
        return False
    try:
        return bool(psutil.Process(int(rest.partition("-")[0])).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
