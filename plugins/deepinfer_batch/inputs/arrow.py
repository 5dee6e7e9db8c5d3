"""Parquet and Arrow files. Hugging Face's `save_to_disk` writes the latter."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from deepinfer_batch.inputs.files import File
from deepinfer_batch.inputs.shard import Record, Shard

BATCH_ROWS = 1024
BUFFER_BYTES = 1 << 20
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ArrowTable(Shard):
    unit = "row"

    def __init__(self, file: File, *, partitioned: bool) -> None:
        """A partitioned table keeps some columns only in its folders' names, as in `lang=de`."""
        super().__init__(file)
        with file.binary() as opened:
            self.schema = self._open(opened, None)[0]
        folders = takewhile(lambda name: "=" in name, reversed(file.path.absolute().parent.parts))
        pairs = (map(unquote, name.split("=", 1)) for name in reversed([*folders]))
        self._partitions = {
            column: None if value == NULL_PARTITION else value
            for column, value in pairs
            if partitioned and column not in self.schema.names
        }
        for column in self._partitions:
            self.schema = self.schema.append(pa.field(column, pa.string()))

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    def records(self, needed: Collection[str] | None = None) -> Iterator[Record]:
        rows = (row for batch in self.batches(needed) for row in batch.to_pylist())
        yield from (Record(number, row) for number, row in enumerate(rows, 1))

    def batches(self, needed: Collection[str] | None = None) -> Iterator[pa.RecordBatch]:
        stored = [name for name in needed or () if name not in self._partitions]
        with self.file.binary() as file:
            for batch in self._open(file, stored or None)[1]:
                for column, value in self._partitions.items():
                    batch = batch.append_column(column, pa.array([value] * len(batch), pa.string()))
                yield batch

    def _open(
        self, file: IO[bytes], names: list[str] | None
    ) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        magic = self.file.head(6)
        if magic == b"ARROW1":
            reader = pa.ipc.open_file(file)
            whole = map(reader.get_batch, range(reader.num_record_batches))
        elif magic.startswith(b"\xff\xff\xff\xff"):
            whole = reader = pa.ipc.open_stream(file)
        else:  # Without a buffer, a whole row group would be held.
            parquet = pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)
            batches = parquet.iter_batches(BATCH_ROWS, columns=names, use_threads=False)
            return parquet.schema_arrow, batches
        return reader.schema, (
            batch.select(names or batch.schema.names).slice(start, BATCH_ROWS)
            for batch in whole
            for start in range(0, len(batch), BATCH_ROWS)
        )
