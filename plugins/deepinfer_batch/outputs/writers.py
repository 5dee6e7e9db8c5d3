"""Writes a table in each format. A library is imported only when its format is asked for."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import IO, Any

from deepinfer_batch.columns import cell_text
from deepinfer_batch.inputs.source import Source
from deepinfer_batch.outputs.table import Table
from deepinfer_core.api import StartupError

SHEET_ROWS = (1 << 20) - 1
CELL_CHARACTERS = 32_767
# Excel keeps 15 digits of a number.
MAX_EXACT = 10**15

_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"\s*[-+]\d+(\.\d+)?\s*")
# XML cannot hold most control characters, so Excel spells them `_x0007_`.
_ESCAPED_IN_A_SHEET = re.compile(
    r"[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)"
)


def json_lines(table: Table, file: IO[bytes]) -> None:
    header, encode = table.header, json.JSONEncoder(default=cell_text, allow_nan=False).encode
    for cells, added in table.rows():
        row = dict(zip(header, map(_finite, cells + added), strict=True))
        file.write(encode(row).encode() + b"\n")


def separated(table: Table, file: IO[bytes], *, separator: str) -> None:
    with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(table.header)
        for cells, added in table.rows():
            writer.writerow([*map(cell_text, cells), *map(_no_formula, map(cell_text, added))])


def parquet(table: Table, file: IO[bytes]) -> None:
    from deepinfer_batch.outputs.parquet import write_parquet

    write_parquet(table, file)


def workbook(table: Table, file: IO[bytes]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Answers")

    def cell(value: Any, row: int) -> Any:
        if _is_native_to_a_sheet(value):
            return value
        text = _ESCAPED_IN_A_SHEET.sub(lambda match: f"_x{ord(match[0]):04X}_", cell_text(value))
        if len(text.encode("utf-16-le")) > 2 * CELL_CHARACTERS:
            raise _too_large(f"row {row} has a text of more than {CELL_CHARACTERS:,} characters")
        written = WriteOnlyCell(sheet, text)
        written.data_type = "s"  # Text, even if it begins with `=`.
        return written

    try:
        sheet.append([cell(name, 1) for name in table.header])
        for row, (cells, added) in enumerate(table.rows(), 2):
            if row > 1 + SHEET_ROWS:
                raise _too_large(f"there are more than {SHEET_ROWS:,} outputs")
            sheet.append([cell(value, row) for value in cells + added])
    finally:
        book.save(file)  # This also removes the library's temporary file.


def check_fits_a_sheet(source: Source) -> None:
    """Refuse, before the work, what is already too large without any answers."""
    records = (record for shard in source.shards for record in shard.records())
    for count, (_, cells, _) in enumerate(records, 1):
        values = cells.values() if isinstance(cells, dict) else ()
        if count > SHEET_ROWS or any(len(cell_text(value)) > CELL_CHARACTERS for value in values):
            raise StartupError(
                f"row {count:,} of {source.name} does not fit in Excel's {SHEET_ROWS:,} rows of "
                f"{CELL_CHARACTERS:,} characters a cell; write .parquet or .csv"
            )


BY_SUFFIX: dict[str, Callable[[Table, IO[bytes]], None]] = {
    ".csv": partial(separated, separator=","),
    ".tsv": partial(separated, separator="\t"),
    ".parquet": parquet,
    ".pq": parquet,
    ".xlsx": workbook,
}
BINARY = {".parquet", ".pq", ".xlsx"}


def _finite(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return cell_text(value) or None
    return value


def _no_formula(text: str) -> str:
    """A spreadsheet runs a cell of a CSV file that begins like a formula, even in quotes."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _is_native_to_a_sheet(value: Any) -> bool:
    if isinstance(value, int | float):
        return abs(value) < MAX_EXACT
    if isinstance(value, datetime | time):
        return value.tzinfo is None
    return value is None or isinstance(value, date | timedelta)


def _too_large(cause: str) -> StartupError:
    return StartupError(
        f"Excel cannot hold the output: {cause}. The results are kept: rename the folder "
        "NAME.xlsx.job to NAME.parquet.job, and run the job again with -o NAME.parquet"
    )
