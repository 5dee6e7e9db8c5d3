"""The output file: OpenAI Batch result rows, which are also the job's only saved state."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import json
import logging
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from deepinfer_batch.reader import InputFile
from deepinfer_batch.rows import CustomId, Label
from deepinfer_core.api import StartupError

_ROW_START = b'{"id": "batch_req_'
_ROW_ID = re.compile(r"batch_req_([0-9a-f]{16})_[0-9a-f]{12}")
_HEAD_BYTES = 1 << 16
# ASCII only: many readers of JSON lines would split a row at a raw U+2028.
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode

log = logging.getLogger("deepinfer")


class Answer(NamedTuple):
    """A row that an earlier run wrote."""

    custom_id: CustomId
    fingerprint: bytes
    model: str | None
    """None in a failed row."""
    line: int


def request_name(label: Label) -> str:
    """The fingerprint ties a result to its input row. The rest tells equal rows apart."""
    suffix = hashlib.blake2b(ascii(label.custom_id).encode(), digest_size=6)
    return f"{label.fingerprint.hex()}_{suffix.hexdigest()}"


class OutputFile:
    """Nothing in the file changes before the first `flush`."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self._file = file
        self._rows: list[str] = []
        self._torn_at: int | None = None
        self._lacks_newline = False

    def answers(self) -> Iterator[Answer]:
        """Yield the rows that are already there, or raise if they are not ours."""
        if not self._file.readable():
            return
        self._file.seek(0)
        head = self._file.read(_HEAD_BYTES)
        if len(head) == _HEAD_BYTES and b"batch_req_" not in head:  # It may be one endless line.
            raise self._not_ours(1)
        self._file.seek(0)
        ours = False
        for line, text in enumerate(self._file, 1):
            ended = text.endswith(b"\n")
            if answer := _parse(line, text):
                ours, self._lacks_newline = True, not ended
                yield answer
            elif not ended and _is_torn(text, after_our_rows=ours):
                self._torn_at = self._file.tell() - len(text)
            elif text.strip():
                raise self._not_ours(line)

    def add_response(self, label: Label, name: str, body: dict[str, Any]) -> None:
        self._add(label, name, {"status_code": 200, "request_id": name, "body": body}, None)

    def add_error(self, label: Label, message: str) -> None:
        error = {
            "code": "invalid_request",
            "message": f"line {label.line}: {message}",
            "line": label.line,
        }
        self._add(label, request_name(label), None, error)

    def flush(self) -> None:
        """Hand the new rows to the system, where they outlive this process."""
        data = "".join(self._rows).encode()
        self._rows.clear()
        try:
            if self._torn_at is not None:
                os.ftruncate(self._file.fileno(), self._torn_at)
            elif self._lacks_newline:
                data = b"\n" + data
            self._torn_at, self._lacks_newline = None, False
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            raise StartupError(f"{self.name}: {error.strerror}") from None

    def _add(self, label: Label, name: str, response: Any, error: Any) -> None:
        row = {
            "id": f"batch_req_{name}",
            "custom_id": label.custom_id,
            "response": response,
            "error": error,
        }
        self._rows.append(_encode(row) + "\n")

    def _not_ours(self, line: int) -> StartupError:
        return StartupError(
            f"{self.name}, line {line} is not a result of `deepinfer batch`, so the file is left "
            "as it is; choose another output file"
        )


@contextmanager
def open_output(path: Path, source: InputFile) -> Iterator[OutputFile]:
    """Open and lock a file to resume and append to. `-`, a pipe or a device is only written."""
    if str(path) == "-":
        yield OutputFile("standard output", os.fdopen(sys.stdout.fileno(), "wb", closefd=False))
        return
    try:
        before = path.stat() if path.exists() else None
        if before and os.path.samestat(before, os.fstat(source.fileno())):
            raise StartupError(f"{path} is the input file too; choose another output file")
        regular = before is None or stat.S_ISREG(before.st_mode)
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b" if regular else "ab")
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    with file:
        if regular:
            _lock(path, file)
        try:
            yield OutputFile(str(path), file)
        except BaseException:
            if before is None and os.fstat(file.fileno()).st_size == 0:
                path.unlink(missing_ok=True)
            raise
        finally:
            with suppress(OSError):  # Pipes, and some network file systems, cannot.
                os.fsync(file.fileno())


def _lock(path: Path, file: IO[bytes]) -> None:
    """The system drops this kind of lock when the process dies, and no child inherits it."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A job that could not start removes its empty file, perhaps just after we opened it.
        taken = os.fstat(file.fileno()).st_nlink == 0
    except OSError as error:
        taken = error.errno in (errno.EACCES, errno.EAGAIN)
        if not taken:
            log.warning("%s cannot be locked (%s); run one job on it", path, error.strerror)
    if taken:
        raise StartupError(f"another job is writing {path}")


def _is_torn(text: bytes, *, after_our_rows: bool) -> bool:
    """Whether an unfinished last line is what a kill leaves, or a power cut with its zeros."""
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return False  # It is whole, and someone else's.
    text = text.rstrip(b"\0")
    return _ROW_START.startswith(text[: len(_ROW_START)]) or (after_our_rows and text[:1] == b"{")


def _parse(line: int, text: bytes) -> Answer | None:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match row:
        case {"error": dict()}:
            model = None
        case {"response": {"body": {"model": str() as model}}}:
            pass
        case _:
            return None
    named = _ROW_ID.fullmatch(str(row.get("id")))
    if named is None or not isinstance(row.get("custom_id"), str | int):
        return None
    return Answer(row["custom_id"], bytes.fromhex(named[1]), model, line)
