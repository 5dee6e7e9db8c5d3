"""Tells what a file holds. Its first bytes outweigh its suffix: Notepad adds .txt to any name."""

from __future__ import annotations

import csv
import io
import re
from enum import StrEnum
from itertools import islice

from deepinfer_batch.columns import Columns, is_blank
from deepinfer_batch.compression import split_suffix
from deepinfer_batch.inputs.files import File
from deepinfer_batch.inputs.grids import HEAD_ROWS
from deepinfer_batch.inputs.text import CHUNK_CHARACTERS, begins_like_json
from deepinfer_core.api import StartupError


class Format(StrEnum):
    JSON = "json"
    TEXT = "text"
    CSV = "csv"
    EXCEL = "excel"
    PARQUET = "parquet"


_MAGIC = {
    rb"PAR1\x15|ARROW1\0\0|\xff\xff\xff\xff": Format.PARQUET,
    rb"PK\x03\x04": Format.EXCEL,
}
_UNREADABLE = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file; save it as a plain .xlsx",
    rb"PK\x03\x04.{26}mimetype": "an OpenDocument file; save it as .xlsx or .csv",
    rb".{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a": "an archive; unpack it",
    rb"\x80[\x02-\x05]": "a pickle, which could run code; save its rows as Parquet",
    rb"SQLite format 3\0|Obj\x01|ORC[\0\n]": "a kind of table that is not read; save it as Parquet",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
}


def detect(file: File, wanted: Columns) -> Format:
    start, (suffix, _) = file.head(512), split_suffix(file.name)
    for pattern, what in _UNREADABLE.items():
        if re.match(pattern, start, re.DOTALL):
            raise StartupError(f"{file.name} is {what}")
    if suffix == ".zip":
        raise StartupError(f"{file.name} is an archive; unpack it")
    for pattern, format in _MAGIC.items():
        if re.match(pattern, start):
            return format
    with file.text() as text:
        head = text.read(CHUNK_CHARACTERS)
    if begins_like_json(head):
        return Format.JSON
    if suffix in (".csv", ".tsv", ".tab"):
        return Format.CSV
    if wanted.template:
        if head.lstrip().startswith(("{", "[")):
            return Format.JSON
        return Format.TEXT if suffix == ".txt" and _only_lines(file, head, wanted) else Format.CSV
    if suffix == ".txt":
        return Format.TEXT if _only_lines(file, head, wanted) else Format.CSV
    return Format.CSV if any(wanted.fit(rows[0]) for rows in _as_tables(head)) else Format.JSON


def _only_lines(file: File, head: str, wanted: Columns) -> bool:
    """Whether a .txt has a prompt a line. Excel saves a table as "Unicode Text" under that name."""
    if not (tables := _as_tables(head)):
        return True
    by_tabs, *by_others = tables
    if wanted.fit(by_tabs[0]) or any(len(row) > 1 and wanted.fit(row) for row in by_tabs):
        return False
    if not wanted.fit(["prompt"]):
        return False
    tabular = len(by_tabs) > 1 and len({len(row) for row in by_tabs[:-1] or by_tabs}) == 1
    if (tabular and len(by_tabs[0]) > 1) or any(wanted.fit(rows[0]) for rows in by_others):
        raise StartupError(
            f"{file.name} is ambiguous: it may be a table with a header, or have a prompt a line; "
            "give --input-format csv or --input-format text"
        )
    return True


def _as_tables(head: str) -> list[list[list[str]]]:
    """Return the first rows under each separator, tabs first. Nothing if there are no rows."""

    def rows(separator: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(head), delimiter=separator)
        return list(islice((row for row in reader if not all(map(is_blank, row))), HEAD_ROWS))

    return list(filter(None, map(rows, "\t,;")))
