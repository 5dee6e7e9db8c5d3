"""Tables that people edit: CSV, TSV and Excel.

The header is the first row with the columns that the job needs. That tells the separator too, and
passes over a title. `csv.Sniffer` lost, since it takes the commas of prose for separators.
"""

from __future__ import annotations

import csv
import logging
import re
import warnings
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, NamedTuple

from deepinfer_batch.columns import Columns, cell_text, is_blank
from deepinfer_batch.inputs.files import File
from deepinfer_batch.inputs.shard import MAX_ROW_CHARACTERS, Record, Shard
from deepinfer_core.api import StartupError
from deepinfer_core.api.errors import nearest

# The header is looked for among this many of the first rows that are not empty.
HEAD_ROWS = 20
TITLE_ROWS = 4
# With one column there is nothing to separate, and many programs then leave a comma unquoted.
NO_SEPARATOR = "\uffff"

log = logging.getLogger("deepinfer")

Rows = Iterator[tuple[int, Sequence[Any]]]


class _Header(NamedTuple):
    reading: str
    line: int
    names: list[str]


class Grid(Shard):
    """A *reading* is one way to take the file: a separator, or a sheet."""

    surplus_advice: str

    def __init__(self, file: File, wanted: Columns, readings: Sequence[str]) -> None:
        super().__init__(file)
        heads = [self._head(reading) for reading in readings]
        found = [header for head in heads if (header := _find_header(head, wanted))]
        # Without one, the likeliest header gives the error its list of the real columns.
        rows = [row for head in heads for row in head[:3]]
        likeliest = max(rows, key=_width, default=_Header(readings[0], 0, []))
        self._header = self._choose(found) if found else likeliest
        self._names = self._name_columns() if found else dict(enumerate(likeliest.names))
        if found and (line := self._header.line) > 1:
            log.info(
                "%s: the header is %s %d; what is above it is left out", file.name, self.unit, line
            )

    @property
    def columns(self) -> list[str]:
        return list(self._names.values())

    def records(self, needed: Collection[str] | None = None) -> Iterator[Record]:
        width = len(self._header.names)
        for line, cells in self._body():
            if not all(map(is_blank, cells[width:])):
                raise self._fault(line, f"it has more cells than the header; {self.surplus_advice}")
            yield Record(
                line, {name: cells[i] for i, name in self._names.items() if i < len(cells)}
            )

    @abstractmethod
    def _rows(self, reading: str, *, strict: bool) -> Rows:
        """Yield every row after the number of its line."""

    @abstractmethod
    def _choose(self, headers: list[_Header]) -> _Header: ...

    def _filled(self, reading: str, *, strict: bool) -> Rows:
        return (row for row in self._rows(reading, strict=strict) if not all(map(is_blank, row[1])))

    def _head(self, reading: str) -> list[_Header]:
        rows = islice(self._filled(reading, strict=False), HEAD_ROWS)
        return [_Header(reading, line, [*map(cell_text, cells)]) for line, cells in rows]

    def _body(self) -> Rows:
        reading, header_line, names = self._header
        for line, cells in self._filled(reading, strict=True):
            # Tables that were joined with `cat` repeat their header.
            if line > header_line and (len(names) == 1 or cells != names):
                yield line, cells

    def _name_columns(self) -> dict[int, str]:
        """A column without a name is left out if it is empty too."""
        names = dict(enumerate(self._header.names))
        empty = {index for index, name in names.items() if is_blank(name)}
        for _, cells in self._body() if empty else ():
            empty = {index for index in empty if index >= len(cells) or is_blank(cells[index])}
        kept = {index: name for index, name in names.items() if index not in empty}
        seen = set()
        for index, name in kept.items():
            if name in seen and not is_blank(name):
                raise self._fault(self._header.line, f"two columns are named {name!r}; rename one")
            kept[index] = f"column {index + 1}" if name in seen else name
            seen.add(name)
        return kept

    def _fault(self, line: int, cause: str) -> StartupError:
        return StartupError(f"{self.file.name}, {self.unit} {line}: {cause}")


class Separated(Grid):
    """Every cell stays text, so `007` is not taken for a number."""

    surplus_advice = "a cell that holds the separator needs double quotes around it"

    def __init__(self, file: File, wanted: Columns) -> None:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        super().__init__(file, wanted, [NO_SEPARATOR, ",", "\t", ";", "|"])

    def _choose(self, headers: list[_Header]) -> _Header:
        reading, line, names = header = max(headers, key=lambda header: len(header.names))
        if names[1:] and all(name.startswith(" ") for name in names[1:]):  # Typed as `a, b, c`.
            return _Header(f"{reading} ", line, [name.lstrip(" ") for name in names])
        return header

    def _rows(self, reading: str, *, strict: bool) -> Rows:
        with self.file.text(newline="") as file:
            separator, spaced = reading[0], reading.endswith(" ")
            reader = csv.reader(
                self._lines(file), delimiter=separator, skipinitialspace=spaced, strict=strict
            )
            line = 1
            try:
                for cells in reader:
                    # A line break in a cell is the same prompt, whichever system saved it.
                    yield line, [cell.replace("\r\n", "\n") for cell in cells]
                    line = reader.line_num + 1
            except csv.Error as error:
                raise self._fault(
                    line,
                    f"the double quotes do not pair up ({error}); "
                    "quote a cell whole, and write each quote inside it twice",
                ) from None

    def _lines(self, file: Any) -> Iterator[str]:
        for number, text in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(text) > MAX_ROW_CHARACTERS:
                raise self._fault(number, f"it is longer than {MAX_ROW_CHARACTERS:,} characters")
            try:
                text.encode()
            except UnicodeError:
                advice = "save the file as UTF-8, or give its --encoding, such as cp1252"
                raise self._fault(number, f"the text is not valid Unicode; {advice}") from None
            yield text.removeprefix("\ufeff").removesuffix("\x1a")


class Workbook(Grid):
    """Cells keep their types. A formula gives the value that was saved with it."""

    unit = "row"
    surplus_advice = "give that column a name"

    def __init__(self, file: File, wanted: Columns, sheet: str | None) -> None:
        self.file = file
        with self._open() as book:
            sheets = [each.title for each in book.worksheets]
        if sheet is not None and sheet not in sheets:
            raise StartupError(f"{file.name} has no sheet {sheet!r}; {nearest(sheet, sheets)}")
        super().__init__(file, wanted, sheets if sheet is None else [sheet])
        self._refuse_formulas_without_values()

    def _refuse_formulas_without_values(self) -> None:
        """A library that writes a formula does not compute it, and the cell would read as empty."""
        with self._open() as values, self._open(formulas=True) as formulas:
            sheets = [book[self._header.reading] for book in (values, formulas)]
            for sheet in sheets:
                sheet.reset_dimensions()
            rows = zip(*(sheet.iter_rows(self._header.line) for sheet in sheets), strict=True)
            for saved, cell in (pair for row in rows for pair in zip(*row, strict=True)):
                if cell.data_type == "f" and (saved.value, saved.data_type) == (None, "n"):
                    cause = f"the formula in {cell.coordinate} has no saved value"
                    raise self._fault(cell.row, f"{cause}; open the file in Excel and save it")

    def _choose(self, headers: list[_Header]) -> _Header:
        if len(headers) > 1:
            sheets = ", ".join(repr(header.reading) for header in headers)
            raise StartupError(
                f"{self.file.name}: the sheets {sheets} all fit; choose with --sheet"
            )
        return headers[0]

    def _rows(self, reading: str, *, strict: bool) -> Rows:
        from openpyxl.utils.escape import unescape

        def value(cell: Any) -> Any:
            if isinstance(cell.value, str):
                return unescape(cell.value).replace("\r\n", "\n")
            if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
                return f"{cell.value:0{len(cell.number_format)}}"  # As it is shown: 007.
            return cell.value

        with self._open() as book:
            sheet = book[reading]
            sheet.reset_dimensions()  # Many programs save wrong ones, which would cut rows off.
            for line, cells in enumerate(sheet.iter_rows(), 1):
                yield line, [*map(value, cells)]

    @contextmanager
    def _open(self, *, formulas: bool = False) -> Iterator[Any]:
        from openpyxl import load_workbook

        with self.file.binary() as file:
            with warnings.catch_warnings(action="ignore"):  # Of styles, which are not needed.
                book = load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
            with closing(book):
                yield book


def _find_header(head: list[_Header], wanted: Columns) -> _Header | None:
    fitting = [index for index, row in enumerate(head) if wanted.fit(row.names)]
    if not fitting:
        return None
    # A title may spell a column's name. The real header is then close below, and wider.
    near = [index for index in fitting if index < fitting[0] + TITLE_ROWS]
    index = next((index for index in near if _width(head[index]) > 1), fitting[0])
    # So may a cell, in a table that lacks the column. The rows above it then look just like it.
    row, above = head[index], head[:index]
    like_a_body = all(_width(other) >= _width(row) for other in above)
    if above and like_a_body and above[-1].line == row.line - 1:
        return row if _width(row) == 1 == index else None
    return row


def _width(row: _Header) -> int:
    return sum(not is_blank(name) for name in row.names)
