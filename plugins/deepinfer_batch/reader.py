"""Splits an input file, however it was saved, into records, holding one at a time."""

from __future__ import annotations

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from deepinfer_core.api import StartupError

MAX_ROW_CHARACTERS = 64 << 20
MAX_DEPTH = 128
CHUNK_CHARACTERS = 1 << 16

# What surrounds a row. Files joined with `cat` keep their byte-order marks; DOS ends one with ^Z.
_PADDING = " \t\n\ufeff\x1a"
_STRUCTURE = re.compile(r'\\.|["\[\]{},]', re.DOTALL)
# How a file of rows begins: an array on several lines, or an object with one of a row's keys.
_JSON_START = re.compile(
    r'\[[ \t]*\n|\[?\s*\{\s*(?=")(?:[^\n]*|[^{}]*)"(?:custom_id|body|prompt|messages)"\s*:'
)
_NOT_TEXT = {
    b"\x1f\x8b": "compressed; unpack it, or pipe it to `-i -`",
    b"\x28\xb5\x2f\xfd": "compressed; unpack it, or pipe it to `-i -`",
    b"PK\x03\x04": "a zip archive or a spreadsheet; export its rows as JSON lines",
    b"PAR1\x15": "a Parquet file; export its rows as JSON lines",
}
_decode = json.JSONDecoder(strict=False).decode  # A tab typed inside a string is only a tab.


class Record(NamedTuple):
    line: int
    value: Any
    """The parsed JSON, or the text that could not be parsed."""
    problem: str | None = None


class InputFile:
    """Can be iterated again and again. A fault that hides where rows end is a `StartupError`."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self.fileno = file.fileno
        head = file.read(8)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise StartupError(f"{name} is {what}")
        encoding = json.detect_encoding(head)
        # Bytes that spell no character become lone surrogates, and so fail only their own row.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(file, encoding, errors)

    def __iter__(self) -> Iterator[Record]:
        try:
            self._text.seek(0)
            head = self._text.read(CHUNK_CHARACTERS).lstrip(_PADDING)
            self._text.seek(0)
            yield from self._records(head)
        except UnicodeDecodeError as error:
            raise StartupError(
                f"{self.name} is not valid {error.encoding}: {error.reason}"
            ) from None
        except OSError as error:
            raise StartupError(f"{self.name}: {error.strerror}") from None

    def _records(self, head: str) -> Iterable[Record]:
        """The beginning tells the layout. It outweighs the suffix: Notepad adds .txt to any."""
        if not _JSON_START.match(head):
            if self.name.lower().endswith(".txt"):
                return (_as_prompt(line, text) for line, text in self._lines())
            if self.name.lower().endswith((".csv", ".tsv")):
                raise StartupError(f"{self.name} is a table; export its rows as JSON lines")
        first_line, _, rest = (part.strip(_PADDING) for part in head.partition("\n"))
        if first_line.startswith("[") and (_parse(1, first_line).problem or not rest):
            return map(_text_as_prompt, self._values(in_array=True))
        if first_line == "{" and rest.startswith('"'):  # Indented objects, as jq prints them.
            return self._values(in_array=False)
        return (_parse(line, text) for line, text in self._lines())

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield the lines that are not blank, cutting an overlong one just past the limit."""
        number = 0
        while text := self._text.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            skipped = text
            while skipped and not skipped.endswith("\n"):
                skipped = self._text.readline(CHUNK_CHARACTERS)
            if text.strip(_PADDING).strip():
                yield number, text.removesuffix("\n")

    def _values(self, *, in_array: bool) -> Iterator[Record]:
        """Cut the text between values by quotes and brackets alone, so that one can be invalid."""
        row_depth = int(in_array)
        depth, in_string = 0, False
        held, line = "", 1  # The text since the last cut, and the line on which it begins.
        for chunk in self._chunks():
            start = 0
            for match in _STRUCTURE.finditer(chunk):
                mark = match[0]
                if mark == '"':
                    in_string = not in_string
                if in_string or mark not in "[]{},":
                    continue
                before = depth
                depth += (mark in "[{") - (mark in "]}")
                if min(before, depth) < row_depth or before == depth == row_depth:
                    end = match.start()  # The array's own bracket, or a comma between rows.
                elif depth == row_depth:
                    end = match.end()
                else:
                    continue
                text, held, start = held + chunk[start:end], "", match.end()
                blank = not text.strip(_PADDING)
                if depth < 0 or (before < row_depth and not (blank and mark == "[")):
                    raise self._unbalanced(line, text)
                if not blank:
                    yield _parse(_first_line(line, text), text)
                line += text.count("\n")
            held += chunk[start:]
            if len(held) > MAX_ROW_CHARACTERS:
                raise self._unbalanced(line, held)
        if depth or held.strip(_PADDING):
            raise self._unbalanced(line, held)

    def _chunks(self) -> Iterator[str]:
        while chunk := self._text.read(CHUNK_CHARACTERS):
            if (len(chunk) - len(chunk.rstrip("\\"))) % 2:  # Keep an escape in one piece.
                chunk += self._text.read(1)
            yield chunk

    def _unbalanced(self, line: int, text: str) -> StartupError:
        where = f"{self.name}, line {_first_line(line, text)}"
        if len(text) > MAX_ROW_CHARACTERS:
            return StartupError(f"{where}: no row ends within {MAX_ROW_CHARACTERS:,} characters")
        return StartupError(f"{where}: quotes or brackets do not pair up, or the file is cut short")


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    """Open a file, or standard input for `-`. A pipe is copied, because it is read twice."""
    with ExitStack() as stack:
        try:
            piped = str(path) == "-"
            file: IO[bytes] = sys.stdin.buffer if piped else stack.enter_context(path.open("rb"))
            if piped or not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            source = InputFile("standard input" if piped else str(path), file)
        except OSError as error:
            raise StartupError(f"{path}: {error.strerror}") from None
        yield source


def _first_line(line: int, text: str) -> int:
    """Return the line on which the padding ends, in text that starts on `line`."""
    return line + text.count("\n", 0, len(text) - len(text.lstrip(_PADDING)))


def _too_long(line: int, text: str) -> Record:
    return Record(line, text[:1024], f"the row is longer than {MAX_ROW_CHARACTERS:,} characters")


def _as_prompt(line: int, text: str) -> Record:
    if len(text) > MAX_ROW_CHARACTERS:
        return _too_long(line, text)
    return Record(line, {"prompt": text.removeprefix("\ufeff")})


def _text_as_prompt(record: Record) -> Record:
    if isinstance(record.value, str) and not record.problem:
        return Record(record.line, {"prompt": record.value})
    return record


def _parse(line: int, text: str) -> Record:
    if len(text) > MAX_ROW_CHARACTERS:
        return _too_long(line, text)
    text = text.strip(_PADDING)
    try:
        value = _decode(text)
        if text.count("[") + text.count("{") <= MAX_DEPTH or _is_shallow(value):
            return Record(line, value)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        return Record(line, text, f"not valid JSON: {cause}")
    except ValueError:
        return Record(line, text, "a number has too many digits")
    except RecursionError:
        pass
    return Record(line, text, f"the row is nested more than {MAX_DEPTH} levels deep")


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [v for item in containers for v in (item.values() if type(item) is dict else item)]
        if not level:
            return True
    return not any(isinstance(item, dict | list) for item in level)
