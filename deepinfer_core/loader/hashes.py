"""The SHA-256 of a file of weights as it was at one moment, read at most once."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from deepinfer_core.api import StartupError
from deepinfer_core.loader.files import cache_folder
from deepinfer_core.loader.lock import exclusive

_SHA256 = re.compile(r"[0-9a-f]{64}")
_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


def digest(value: Any) -> str:
    """Return the SHA-256 of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class PinnedFile:
    """A file as it is now. What is read from it later is these bytes, or an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.real_path = Path(os.path.realpath(path))
        """The file to read, even if a link to it, such as `latest`, is moved on."""
        _outwait_clock_tick(path)
        self._named_hash = _hash_from_hub_client(path)
        self._stamp = _stamp(self.real_path)
        self.was_read = False

    def require_unchanged(self) -> None:
        """Call it after reading."""
        self.was_read = True
        if _stamp(self.real_path) != self._stamp:
            raise StartupError(f"{self.path} was changed while it was being read: start again")

    @cached_property
    def sha256(self) -> str:
        """If the file has changed, and was never hashed before, this matches nothing."""
        if self._stamp is None:
            return ""
        if known := self._named_hash or self._recall():
            return known
        # Ranks share the work: each file is read by the first to come, and the others wait.
        with exclusive(self._note.with_suffix(".lock")):
            return self._recall() or self._read_hash() or secrets.token_hex()

    def remember(self, sha256: str) -> None:
        with suppress(OSError):
            self._note.parent.mkdir(parents=True, exist_ok=True)
            self._note.write_text(sha256)

    def _recall(self) -> str | None:
        with suppress(OSError, ValueError):
            if _SHA256.fullmatch(known := self._note.read_text()):
                return known
        return None

    def _read_hash(self) -> str | None:
        with suppress(OSError), self.real_path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            if _stamp(self.real_path) == self._stamp:
                self.remember(sha256)
                return sha256
        return None

    @property
    def _note(self) -> Path:
        name = hashlib.sha256(os.fsencode(f"{self.real_path} {self._stamp}")).hexdigest()
        return cache_folder() / "hashes" / name


def _stamp(path: Path) -> str | None:
    """Return what changes whenever a file does, even if its modification time is put back."""
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return None


def _outwait_clock_tick(path: Path) -> None:
    """A second write within one tick of the file system's clock would leave the times alone."""
    with suppress(OSError):
        changed = path.stat().st_ctime_ns
        tick = _TICK_SECONDS if changed % 10**9 else _COARSE_TICK_SECONDS
        if 0 <= (age := time.time() - changed / 1e9) < tick:
            time.sleep(tick - age)


def _hash_from_hub_client(path: Path) -> str | None:
    """Return the hash that huggingface_hub left with a file, unless the file was written since."""
    with suppress(OSError, ValueError):
        written = path.stat().st_mtime
        # In its cache, a snapshot links to blobs/<SHA-256>. That may link on to a store shared
        # among repositories, whose names look alike but are Xet hashes.
        link = path
        while link.is_symlink():
            target = link.parent / link.readlink()
            if target.parent.name == "blobs" and _SHA256.fullmatch(target.name):
                return target.name if written <= link.lstat().st_mtime else None
            link = target
        # With --local-dir it keeps a record of each download.
        record = path.parent / ".cache" / "huggingface" / "download" / f"{path.name}.metadata"
        _commit, etag, downloaded = record.read_text().split()
        if _SHA256.fullmatch(etag) and path.stat().st_ctime <= float(downloaded):
            return etag
    return None
