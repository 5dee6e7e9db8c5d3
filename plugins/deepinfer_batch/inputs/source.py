"""A job's whole input: its shards, in order."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from deepinfer_batch.columns import Columns, fold
from deepinfer_batch.inputs.files import File, expand
from deepinfer_batch.inputs.formats import Format, detect
from deepinfer_batch.inputs.grids import Separated, Workbook
from deepinfer_batch.inputs.shard import Record, Shard
from deepinfer_batch.inputs.text import JsonRows, PromptLines
from deepinfer_core.api import SettingsError, StartupError


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns
    format: Format | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise SettingsError(f"--encoding: {self.encoding!r} is no encoding of text") from None


class Source:
    def __init__(
        self, files: list[File], options: ReadOptions, find: Callable[[], list[Path]]
    ) -> None:
        self._find, self._found = find, find()
        self._stamps = {file: _stamp(file.path) for file in files}
        self.name = files[0].name + (f" and {len(files) - 1} more" if files[1:] else "")
        self.shards = [_open_shard(file, options, among_others=len(files) > 1) for file in files]
        self.is_table = bool(options.columns.template) or any(s.is_table for s in self.shards)
        self._requests = {
            shard: options.columns.bind(shard.file.name, shard.columns)
            for shard in self.shards
            if self.is_table and shard.columns
        }

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.spellings for name in names))

    @cached_property
    def spellings(self) -> list[dict[str, str]]:
        """For each shard, its columns by their names in the first that has them in any case."""
        first: dict[str, str] = {}
        spellings = []
        for shard in self.shards:
            names = {first.setdefault(fold(name), name): name for name in shard.columns}
            is_clear = len(names) == len(shard.columns)
            spellings.append(names if is_clear else {name: name for name in shard.columns})
        return spellings

    def requests(self) -> Iterator[tuple[str, Record]]:
        """Yield each row as a request, after the words that go before its line's number."""
        for shard in self.shards:
            place = f"{shard.file.name}, {shard.unit}" if self.shards[1:] else shard.unit
            maker = self._requests.get(shard)
            for record in shard.records(maker.needed if maker else None):
                if maker and isinstance(record.value, dict):
                    record = Record(record.line, *maker.request(record.value))
                yield place, record

    def check_unchanged(self) -> None:
        for file, stamp in self._stamps.items():
            if _stamp(file.path) != stamp:
                raise changed(file.name)
        if self._find() != self._found:
            raise StartupError("the input gained a shard while the job ran; run it again")


def changed(name: str) -> StartupError:
    return StartupError(f"{name} changed while the job ran; run it again")


@contextmanager
def open_source(paths: list[Path], output: Path, options: ReadOptions) -> Iterator[Source]:
    """`-` is standard input. A pipe is copied, because it is read more than once."""
    find = partial(_find, paths, output)
    with ExitStack() as stack:
        yield Source([_file(path, options.encoding, stack) for path in find()], options, find)


def _find(paths: list[Path], output: Path) -> list[Path]:
    """An output that lies among the shards of a folder or a pattern is passed over."""
    try:
        found = [file for path in paths for file in ([path] if str(path) == "-" else expand(path))]
        others = [file for file in found if not _is_same(file, output)]
        if not others or any(_is_same(path, output) for path in paths):
            raise StartupError(f"{output} is the input file too; choose another output file")
    except OSError as error:
        raise StartupError(f"{error.filename}: {error.strerror}") from None
    return others


def _file(path: Path, encoding: str | None, stack: ExitStack) -> File:
    piped = str(path) == "-"
    if not piped and path.is_file():
        return File(str(path), path, encoding)
    try:
        pipe = sys.stdin.buffer if piped else stack.enter_context(path.open("rb"))
        copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="deepinfer-"))  # noqa: SIM115
        shutil.copyfileobj(pipe, copy)
        copy.flush()
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from None
    return File("standard input" if piped else str(path), Path(copy.name), encoding)


def _open_shard(file: File, options: ReadOptions, *, among_others: bool) -> Shard:
    match options.format or detect(file, options.columns):
        case Format.JSON:
            rows = JsonRows(file)
            if options.columns.template:
                rows.refuse_columns_as_a_row()
            return rows
        case Format.TEXT:
            return PromptLines(file)
        case Format.CSV:
            return Separated(file, options.columns)
        case Format.EXCEL:
            return Workbook(file, options.columns, options.sheet)
        case Format.PARQUET:
            from deepinfer_batch.inputs.arrow import ArrowTable

            return ArrowTable(file, partitioned=among_others)


def _is_same(path: Path, output: Path) -> bool:
    return str(output) != "-" and output.is_file() and path.exists() and path.samefile(output)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
