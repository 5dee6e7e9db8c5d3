"""A file of lines that one job appends to, and that survives a kill at any moment."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from deepinfer_core.api import StartupError

BLOCK_BYTES = 1 << 20
_APPEND = os.O_CREAT | os.O_APPEND

log = logging.getLogger("deepinfer")


class Stream:
    """A pipe, a device or standard output. It is only written."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name, self._descriptor = name, descriptor

    def read(self, offset: int, size: int) -> bytes:
        return b""

    def lines(self) -> Iterator[bytes]:
        return iter(())

    def append(self, data: bytes) -> None:
        with naming(self.name):
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def cut(self, size: int) -> None:
        pass

    def drop(self, numbers: Iterable[int]) -> None:
        pass

    def check(self, *, thoroughly: bool) -> None:
        pass

    def close(self) -> None:
        os.close(self._descriptor)


class Journal(Stream):
    """A locked file. It knows the bytes that it should hold, and so notices another writer."""

    def __init__(self, path: Path, descriptor: int) -> None:
        super().__init__(str(path), descriptor)
        self._path = path
        self.size, self._checksum = self._measure()

    @property
    def stamp(self) -> str:
        return f"{self.size}:{self._checksum:08x}"

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def lines(self) -> Iterator[bytes]:
        # Closing any other descriptor of the file would drop the lock.
        with naming(self.name), os.fdopen(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def append(self, data: bytes) -> None:
        super().append(data)
        self.size, self._checksum = self.size + len(data), zlib.crc32(data, self._checksum)

    def cut(self, size: int) -> None:
        with naming(self.name):
            os.ftruncate(self._descriptor, size)
        self.size, self._checksum = self._measure()

    def drop(self, numbers: Iterable[int]) -> None:
        """Take out the lines with these rising numbers. A copy replaces the file in one step."""
        numbers = iter(numbers)
        if (unwanted := next(numbers, None)) is None:
            return
        path = self._path.resolve()
        spare = path.with_name(f".{path.name[:200]}.new")
        with naming(str(spare)):
            spare.unlink(missing_ok=True)
            descriptor = os.open(spare, os.O_RDWR | os.O_EXCL | _APPEND, 0o600)
            try:
                _lock(spare, descriptor)
                with os.fdopen(descriptor, "ab", closefd=False) as copy:
                    for number, line in enumerate(self.lines(), 1):
                        if number == unwanted:
                            unwanted = next(numbers, None)
                        else:
                            copy.write(line)
                with suppress(OSError):  # Not every file system has modes.
                    os.fchmod(descriptor, stat.S_IMODE(os.fstat(self._descriptor).st_mode))
                sync(descriptor)
                spare.replace(path)
                self._descriptor, descriptor = descriptor, self._descriptor
            finally:
                os.close(descriptor)
                spare.unlink(missing_ok=True)
        self.size, self._checksum = self._measure()

    def check(self, *, thoroughly: bool) -> None:
        """Raise unless the path still leads to this file, as this job has left it."""
        intact = _is_at(self._path, self._descriptor)
        intact = intact and os.fstat(self._descriptor).st_size == self.size
        if intact and thoroughly:
            with naming(self.name):
                sync(self._descriptor)  # A network file system may only now report a full disk.
            intact = self._measure() == (self.size, self._checksum)
        if not intact:
            raise StartupError(
                f"{self.name} was changed, replaced or removed while the job ran; "
                "run the same command to complete it"
            )

    def _measure(self) -> tuple[int, int]:
        size = checksum = 0
        with naming(self.name):
            while block := self.read(size, BLOCK_BYTES):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
        return size, checksum


@contextmanager
def open_stream(path: Path) -> Iterator[Stream]:
    """Open a `Journal` if the path is that of a file. `-` is standard output."""
    if not is_file(path):
        with naming(str(path)):
            piped = str(path) == "-"
            descriptor = os.dup(sys.stdout.fileno()) if piped else os.open(path, os.O_WRONLY)
        with closing(Stream("standard output" if piped else str(path), descriptor)) as stream:
            yield stream
        return
    with open_journal(path) as journal:
        yield journal


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    with naming(str(path)):
        is_new = not path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | _APPEND, 0o666)
    try:
        _lock(path, descriptor)
        journal = Journal(path, descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    with closing(journal):
        try:
            yield journal
        except BaseException:
            with suppress(OSError):
                if is_new and not path.stat().st_size:
                    path.unlink()
            raise


def is_file(path: Path) -> bool:
    """Whether the path is that of a regular file, or would be once it is written."""
    with naming(str(path)):
        return str(path) != "-" and (path.is_file() or not path.exists())


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"{name}: {error.strerror or error}") from None


def _lock(path: Path, descriptor: int) -> None:
    """The system drops this kind of lock when the process dies, and no child inherits it."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The job that had it may have removed or replaced the file just after we opened it.
        taken = not _is_at(path, descriptor)
    except OSError as error:
        taken = error.errno in (errno.EACCES, errno.EAGAIN)
        if not taken:
            log.warning("%s cannot be locked (%s); run one job on it", path, error.strerror)
    if taken:
        raise StartupError(f"another job is writing {path}")


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
