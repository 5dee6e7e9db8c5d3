"""OpenAI Batch result rows, which are also a job's only saved state."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from deepinfer_batch.outputs.journal import Stream
from deepinfer_batch.rows import CustomId, Label
from deepinfer_core.api import StartupError

Json = dict[str, Any]

ROW_START = b'{"id": "batch_req_'
SECONDS_BETWEEN_CHECKS = 1.0
_ROW_ID = re.compile(r"batch_req_([0-9a-f]{16})_[0-9a-f]{12}")
_HEAD_BYTES = 1 << 16
# ASCII only: many readers of JSON lines would split a row at a raw U+2028.
_encode = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class Outcome(Enum):
    FINISHED = "finished"
    CUT_OFF = "cut off at the length limit"
    FAILED = "failed"

    @staticmethod
    def of(body: Json) -> Outcome:
        cut_off = any(choice.get("finish_reason") == "length" for choice in body["choices"])
        # A prompt that is only scored has no output to cut off.
        return (
            Outcome.CUT_OFF if cut_off and body["usage"]["completion_tokens"] else Outcome.FINISHED
        )


class Answer(NamedTuple):
    """A row of the file. It has a `body` or an `error`."""

    custom_id: CustomId
    fingerprint: bytes
    body: Json | None
    provenance: Json | None
    """None also in the rows of release 0.1."""
    error: str | None
    line: int = 0
    offset: int = 0
    size: int = 0


def request_name(label: Label) -> str:
    """The fingerprint ties a result to its input row. The rest tells equal rows apart."""
    suffix = hashlib.blake2b(ascii(label.custom_id).encode(), digest_size=6)
    return f"{label.fingerprint.hex()}_{suffix.hexdigest()}"


class Results:
    """Nothing in the file changes before `begin`."""

    def __init__(self, file: Stream) -> None:
        self.name = file.name
        self._file = file
        self._rows: list[str] = []
        self._torn_at: int | None = None
        self._lacks_newline = False
        self._checked = time.monotonic()

    def answers(self) -> Iterator[Answer]:
        """Yield the rows that are there, or raise if they are not ours."""
        head = self._file.read(0, _HEAD_BYTES)
        if len(head) == _HEAD_BYTES and b"batch_req_" not in head:  # It may be one endless line.
            raise self._not_ours(1)
        ours, offset = False, 0
        for line, text in enumerate(self._file.lines(), 1):
            ended = text.endswith(b"\n")
            if answer := _parse(text):
                ours, self._lacks_newline = True, not ended
                yield answer._replace(line=line, offset=offset, size=len(text))
            elif not ended and _is_torn(text, after_our_rows=ours):
                self._torn_at = offset
            elif text.strip():
                raise self._not_ours(line)
            offset += len(text)

    def at(self, offset: int, size: int) -> Answer:
        if not (answer := _parse(self._file.read(offset, size))):
            raise StartupError(f"{self.name} changed while it was read; run the job again")
        return answer

    def begin(self, outdated: Iterable[int]) -> None:
        """Mend a half-written last line, and drop the lines with these rising numbers."""
        self._file.check(thoroughly=True)
        if self._torn_at is not None:
            self._file.cut(self._torn_at)
        elif self._lacks_newline:
            self._file.append(b"\n")
        self._file.drop(outdated)

    def add_response(self, label: Label, name: str, body: Json, provenance: Json) -> None:
        response = {"status_code": 200, "request_id": name, "body": body, "provenance": provenance}
        self._add(label, name, response, None)

    def add_error(self, label: Label, message: str) -> None:
        error = {
            "code": "invalid_request",
            "message": f"{label.place}: {message}",
            "line": label.line,
        }
        self._add(label, request_name(label), None, error)

    def flush(self) -> None:
        """Hand the new rows to the system, where they outlive this process."""
        if self._rows:
            rows, self._rows = self._rows, []
            self._file.append("".join(rows).encode())
        if (now := time.monotonic()) - self._checked >= SECONDS_BETWEEN_CHECKS:
            self._checked = now
            self._file.check(thoroughly=False)

    def end(self) -> None:
        """Raise unless the file at the path holds just what this job has kept and added."""
        self.flush()
        self._file.check(thoroughly=True)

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


def _is_torn(text: bytes, *, after_our_rows: bool) -> bool:
    """Whether an unfinished last line is what a kill leaves, or a power cut with its zeros."""
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return False  # It is whole, and someone else's.
    text = text.rstrip(b"\0")
    return ROW_START.startswith(text[: len(ROW_START)]) or (after_our_rows and text[:1] == b"{")


def _parse(text: bytes) -> Answer | None:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        return None
    error: str | None
    match row:
        case {"error": {"message": str() as error}}:
            body = provenance = None
        case {"response": {"body": body} as response} if _is_whole(response):
            provenance, error = response.get("provenance"), None
        case _:
            return None
    named = _ROW_ID.fullmatch(str(row.get("id")))
    if named is None or not isinstance(row.get("custom_id"), str | int):
        return None
    return Answer(row["custom_id"], bytes.fromhex(named[1]), body, provenance, error)


def _is_whole(response: Json) -> bool:
    match response["body"]:
        case {"model": str(), "choices": [_, *_] as choices, "usage": {"completion_tokens": int()}}:
            if not all(isinstance(choice, dict) for choice in choices):
                return False
        case _:
            return False
    match response.get("provenance"):
        case None:
            return True
        case {
            "model": dict(),
            "settings": dict(),
            "automatic": list(),
            "request": dict(),
            "length": int() as length,
        } as record:
            return 0 <= length < 2**63 and isinstance(record.get("build", {}), dict)
    return False
