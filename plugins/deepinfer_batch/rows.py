"""What an input record means: its id, its fingerprint, and the request in it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from deepinfer_batch.inputs.shard import Record
from deepinfer_core.api import RequestError
from deepinfer_core.api.errors import nearest
from deepinfer_core.api.openai import CHAT, COMPLETIONS, Request, RequestParser

MAX_ID_LENGTH = 4096
_ENVELOPE = ("custom_id", "method", "url", "body")
_canonical = json.JSONEncoder(ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode

CustomId = str | int


class Label(NamedTuple):
    """All that is kept of a row while its request runs."""

    custom_id: CustomId
    fingerprint: bytes
    """A hash of the row's content, whatever its encoding, spacing and order of keys.

    Output files store it and later releases resume them, so how it is made must never change.
    """
    place: str
    """Its line in words, and its file if there are several."""
    line: int


class Row(NamedTuple):
    label: Label
    value: Any
    problem: str | None

    @property
    def model(self) -> Any:
        """The model that a well-formed row names, if any."""
        return (self.value.get("body") or self.value).get("model")


def read_rows(records: Iterable[tuple[str, Record]]) -> Iterator[Row]:
    for number, (unit, (line, value, problem)) in enumerate(records, 1):
        content = _canonical(value)
        try:
            data = content.encode()
        except UnicodeEncodeError:
            data = content.encode(errors="surrogatepass")
            problem = (
                "the text is not valid Unicode; save the file as UTF-8, or give its --encoding"
            )
        custom_id = value.get("custom_id") if isinstance(value, dict) else None
        if type(custom_id) is float and custom_id.is_integer() and abs(custom_id) < 2**53:
            custom_id = int(custom_id)  # A table with gaps exports its whole numbers as 48.0.
        if custom_id is not None and not _is_id(custom_id):
            custom_id = None
            problem = f"custom_id must be an integer, or text of 1 to {MAX_ID_LENGTH} characters"
        if custom_id is None:
            custom_id = f"auto-{number}"
        fingerprint = hashlib.blake2b(data, digest_size=8).digest()
        yield Row(Label(custom_id, fingerprint, f"{unit} {line}", line), value, problem)


def _is_id(value: Any) -> bool:
    return type(value) is int or (type(value) is str and 0 < len(value) <= MAX_ID_LENGTH)


@dataclass(frozen=True)
class RowParser:
    bodies: RequestParser
    chat: bool
    """A short row's text prompt is a user's message."""
    system: str | None = None
    """The system message of each conversation that has none."""

    def parse(self, row: Row) -> Request:
        """Return the row's request, or raise `RequestError`."""
        request = self._parse(row)
        if self.system is None:
            return request
        if request.messages is None:
            raise RequestError("--system needs messages, and this row has a raw prompt")
        if request.messages[0].get("role") in ("system", "developer"):
            return request
        system = {"role": "system", "content": self.system}
        return replace(request, messages=[system, *request.messages])

    def _parse(self, row: Row) -> Request:
        if row.problem:
            raise RequestError(row.problem)
        if not isinstance(row.value, dict):
            raise RequestError("a row must be a JSON object")
        # Tables write null into the columns that a row does not use.
        fields = {key: value for key, value in row.value.items() if value is not None}
        fields.pop("custom_id", None)
        if "body" in fields or "url" in fields:
            return self.bodies.parse(*_open_envelope(fields))
        if ("prompt" in fields) == ("messages" in fields):
            found = ", ".join(list(fields)[:8]) or "no fields"
            raise RequestError(f"a row needs one of prompt, messages and body; it has {found}")
        if self.chat and isinstance(fields.get("prompt"), str):
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        return self.bodies.parse(_url_for(fields), fields)


def _open_envelope(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    for key in fields:
        if key not in _ENVELOPE:
            raise RequestError(f"unknown field {key!r} beside body; {nearest(key, _ENVELOPE)}")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise RequestError("method must be POST")
    body = fields.get("body")
    if not isinstance(body, dict):
        raise RequestError("body must be an object")
    return str(fields.get("url") or _url_for(body)), body


def _url_for(body: dict[str, Any]) -> str:
    return COMPLETIONS if body.get("messages") is None else CHAT
