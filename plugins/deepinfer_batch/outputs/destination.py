"""Where a job's results go, and what is made of them at its end.

Only JSON lines can be appended to. For any other output they are kept in a folder beside it, and
the output is made from them and from the input once every row has its result.
"""

from __future__ import annotations

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deepinfer_batch.compression import split_suffix
from deepinfer_batch.inputs.source import Source
from deepinfer_batch.outputs import writers
from deepinfer_batch.outputs.journal import (
    Journal,
    is_file,
    naming,
    open_journal,
    open_stream,
    sync,
)
from deepinfer_batch.outputs.results import ROW_START, Results
from deepinfer_batch.outputs.table import open_table
from deepinfer_core.api import StartupError

# JSON lines under one of these names would only fail later, in another program.
NOT_WRITTEN = {
    *(".arrow", ".feather", ".orc", ".avro", ".h5", ".hdf5", ".npy", ".npz", ".pkl", ".pickle"),
    *(".xls", ".xlsm", ".xlsb", ".ods", ".db", ".sqlite", ".duckdb", ".xml", ".html"),
    *(".zip", ".tar", ".tgz", ".7z", ".lz4", ".br", ".gzip", ".zstd"),
}

log = logging.getLogger("deepinfer")

Publish = Callable[[], None]
Write = Callable[[Journal, Path], None]


@contextmanager
def open_destination(path: Path, source: Source) -> Iterator[tuple[Results, Publish]]:
    """Yield the results so far, and what makes the output of them when they are complete."""
    suffix, codec = split_suffix(path.name)
    if suffix in NOT_WRITTEN or (codec and suffix in writers.BINARY):
        raise StartupError(
            f"{path} cannot be written: end its name with .parquet, .xlsx, .csv, .tsv or .jsonl; "
            "the last three may go on with .gz, .bz2, .xz or .zst"
        )
    as_table = source.is_table or suffix in writers.BY_SUFFIX
    if not (as_table or codec):
        with open_stream(path) as stream:
            yield Results(stream), lambda: None
        return
    if suffix == ".xlsx":
        writers.check_fits_a_sheet(source)

    def write(journal: Journal, target: Path) -> None:
        with naming(str(path)), codec.open(target, "wb") if codec else target.open("wb") as file:
            if as_table:
                with open_table(source, Results(journal)) as table:
                    writers.BY_SUFFIX.get(suffix, writers.json_lines)(table, file)
            else:
                file.writelines(journal.lines())

    with (_beside if is_file(path) else _to_a_stream)(path, write) as (journal, publish):
        yield Results(journal), publish


@contextmanager
def _to_a_stream(path: Path, write: Write) -> Iterator[tuple[Journal, Publish]]:
    with (
        open_stream(path) as stream,
        tempfile.TemporaryDirectory(prefix="deepinfer-") as folder,
        open_journal(Path(folder, "results.jsonl")) as journal,
    ):

        def publish() -> None:
            write(journal, whole := Path(folder, "whole"))
            with whole.open("rb") as file:
                while block := file.read(1 << 20):
                    stream.append(block)

        yield journal, publish


@contextmanager
def _beside(path: Path, write: Write) -> Iterator[tuple[Journal, Publish]]:
    folder = _JobFolder(path)
    try:
        with open_journal(folder.results) as journal:
            with naming(str(path)):
                folder.claim_output(journal)
            yield journal, lambda: folder.publish(journal, write)
    finally:
        with suppress(OSError):  # It is empty if the job could not start.
            folder.results.parent.rmdir()


class _JobFolder:
    def __init__(self, output: Path) -> None:
        folder = output.with_name(f"{output.name}.job")
        self._output = output
        self.results = folder / "results.jsonl"
        self._draft = folder / "draft"
        self._receipt = folder / "published"
        """A line for each output that this job has made: its digest, and the results' stamp."""

    def claim_output(self, journal: Journal) -> None:
        if not self._output.exists():
            # As with JSON lines, to remove the output is to start over. Later work is kept.
            if self._published()[-1:] == [journal.stamp] and not self._draft.exists():
                log.info("%s is gone, so the job starts over", self._output)
                journal.cut(0)
                self._receipt.unlink()
            return
        with self._output.open("rb") as file:
            # Release 0.1 wrote JSON lines under any name.
            if not self._receipt.exists() and file.read(len(ROW_START)) == ROW_START:
                journal.cut(0)
                file.seek(0)
                for line in file:
                    journal.append(line)
                self._note(self._output, journal)
        self._check_output()

    def publish(self, journal: Journal, write: Write) -> None:
        with naming(str(self._output)):
            write(journal, self._draft)
            with self._draft.open("rb") as file:
                sync(file.fileno())
            self._note(self._draft, journal)
            if self._output.exists():
                self._check_output()
                shutil.copymode(self._output, self._draft)
            shutil.move(self._draft, self._output.resolve())

    def _check_output(self) -> None:
        if self._output.stat().st_size and _digest(self._output) not in self._published():
            raise StartupError(
                f"{self._output} was not written by this job, or has been edited since, so it is "
                "left as it is; move it away, or choose another output file"
            )

    def _published(self) -> list[str]:
        return self._receipt.read_text().split() if self._receipt.exists() else []

    def _note(self, file: Path, journal: Journal) -> None:
        with self._receipt.open("a") as receipt:
            print(_digest(file), journal.stamp, file=receipt, flush=True)
            sync(receipt.fileno())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
