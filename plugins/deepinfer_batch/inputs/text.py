"""Files of JSON, in any of its layouts, and files with a prompt a line."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import islice
from typing import IO, Any

from deepinfer_batch.inputs.shard import MAX_ROW_CHARACTERS, Record, Shard
from deepinfer_core.api import StartupError

MAX_DEPTH = 128
MAX_COLUMNS = 16_384
CHUNK_CHARACTERS = 1 << 16

# What surrounds a row. Files joined with `cat` keep their byte-order marks; DOS ends one with ^Z.
_PADDING = " \t\n\ufeff\x1a"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")
# How a file of rows begins: an array on several lines or of strings, or an object with a row's key.
_JSON_START = re.compile(
    r'\[[ \t]*["\n]|\[?\s*\{\s*(?=")(?:[^\n]*|[^{}]*)"(?:custom_id|body|prompt|messages)"\s*:'
)
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep"
_decoder = json.JSONDecoder(strict=False)  # A tab typed inside a string is only a tab.


def begins_like_json(head: str) -> bool:
    head = head.strip(_PADDING)
    return bool(_JSON_START.match(head)) or isinstance(_parse(1, head).value, list)


class PromptLines(Shard):
    is_table = False

    @property
    def columns(self) -> list[str]:
        return ["prompt"]

    def records(self, needed: Collection[str] | None = None) -> Iterator[Record]:
        with self.file.text() as file:
            for line, text in _lines(file):
                yield _too_long(line, text) or Record(line, {"prompt": text.removeprefix("\ufeff")})


class JsonRows(Shard):
    is_table = False

    @cached_property
    def columns(self) -> list[str]:
        found: dict[str, None] = {}
        for record in self.records():
            if isinstance(record.value, dict):
                found |= dict.fromkeys(record.value)
            if len(found) > MAX_COLUMNS:
                raise StartupError(f"{self.file.name} has more than {MAX_COLUMNS:,} columns")
        return list(found)

    def refuse_columns_as_a_row(self) -> None:
        """By default pandas saves a table as one object of columns, which reads like one row."""
        match [record.value for record in islice(self.records(), 2)]:
            case [dict(row)] if all(isinstance(cell, dict | list) for cell in row.values()):
                shapes = {len(c) if isinstance(c, list) else frozenset(c) for c in row.values()}
                if len(shapes) == 1:
                    raise StartupError(
                        f"{self.file.name} is one object of whole columns or rows; save an object "
                        "for each row, as pandas' to_json(orient='records') does"
                    )

    def records(self, needed: Collection[str] | None = None) -> Iterator[Record]:
        with self.file.text() as file:
            head = file.read(CHUNK_CHARACTERS).lstrip(_PADDING)
        first_line, _, rest = (part.strip(_PADDING) for part in head.partition("\n"))
        with self.file.text() as file:
            if first_line.startswith("[") and (_parse(1, first_line).problem or not rest):
                yield from map(_text_as_prompt, _Values(self.file.name, file).in_arrays())
            elif first_line == "{" and rest.startswith('"'):  # Indented objects, as jq prints them.
                yield from _Values(self.file.name, file).in_a_row()
            else:
                yield from (_parse(line, text) for line, text in _lines(file))


class _Values:
    """Feeds the standard decoder, which finds where each value ends, from a window on the file.

    ijson lost: it tells no line, and its C parser turns a lone surrogate into `?` without a word.
    """

    def __init__(self, name: str, file: IO[str]) -> None:
        self._name, self._file = name, file
        self._text, self._at, self._line = "", 0, 1

    def in_a_row(self) -> Iterator[Record]:
        while self._peek():
            yield self._value()
            self._take(",")

    def in_arrays(self) -> Iterator[Record]:
        while self._take("["):
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise self._fault("a comma or `]` is missing, or the file is cut short")
        if self._peek():
            raise self._fault("there is more after the array's end")

    def _value(self) -> Record:
        while True:
            try:
                value, end = _decoder.raw_decode(self._text, self._at)
                # A number at the window's edge may go on: `1` of `1e+5`.
                if end + 2 < len(self._text) or not self._widen():
                    break
            except json.JSONDecodeError as error:
                if not self._widen():
                    self._advance(error.pos)
                    cause = error.msg.removesuffix(" at")
                    raise self._fault(f"not valid JSON, or cut short: {cause}") from None
            except ValueError:
                raise self._fault("a number has too many digits") from None
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
        record = _within_limits(self._line, self._text[self._at : end], value)
        self._advance(end)
        return record

    def _take(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self._at += 1
        return found

    def _peek(self) -> str:
        """Skip any padding, and return the next character if there is one."""
        while not (match := _NOT_PADDING.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._widen():
                return ""
        self._advance(match.start())
        return match[0]

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARACTERS:
            raise self._fault(f"no valid row ends within {MAX_ROW_CHARACTERS:,} characters")
        if more := self._file.read(max(min(held, MAX_ROW_CHARACTERS - held), CHUNK_CHARACTERS)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _fault(self, cause: str) -> StartupError:
        return StartupError(f"{self._name}, line {self._line}: {cause}")


def _lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, cutting an overlong one just past the limit."""
    number = 0
    while text := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        skipped = text
        while skipped and not skipped.endswith("\n"):
            skipped = file.readline(CHUNK_CHARACTERS)
        if text.strip(_PADDING).strip():
            yield number, text.removesuffix("\n")


def _too_long(line: int, text: str) -> Record | None:
    if len(text) <= MAX_ROW_CHARACTERS:
        return None
    return Record(line, text[:1024], f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")


def _text_as_prompt(record: Record) -> Record:
    if isinstance(record.value, str) and not record.problem:
        return Record(record.line, {"prompt": record.value})
    return record


def _parse(line: int, text: str) -> Record:
    if refused := _too_long(line, text):
        return refused
    text = text.strip(_PADDING)
    try:
        return _within_limits(line, text, _decoder.decode(text))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        return Record(line, text, f"not valid JSON: {cause}")
    except ValueError:
        return Record(line, text, "a number has too many digits")
    except RecursionError:
        return Record(line, text, _TOO_DEEP)


def _within_limits(line: int, text: str, value: Any) -> Record:
    if text.count("[") + text.count("{") > MAX_DEPTH and not _is_shallow(value):
        return Record(line, text, _TOO_DEEP)
    return _too_long(line, text) or Record(line, value)


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [v for item in containers for v in (item.values() if type(item) is dict else item)]
        if not level:
            return True
    return not any(isinstance(item, dict | list) for item in level)
