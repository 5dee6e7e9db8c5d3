"""Parquet and Arrow files. Hugging Face's `save_to_disk` writes the latter."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from deepinfer_batch.inputs.shard import Record, Shard

BATCH_ROWS = 1024
BUFFER_BYTES = 1 << 20


class ArrowTable(Shard):
    unit = "row"

    @cached_property
    def schema(self) -> pa.Schema:
        with self.file.binary() as file:
            return self._open(file, None)[0]

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    def records(self, needed: Collection[str] | None = None) -> Iterator[Record]:
        with self.file.binary() as file:
            rows = (row for batch in self._open(file, needed)[1] for row in batch.to_pylist())
            yield from (Record(number, row) for number, row in enumerate(rows, 1))

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self.file.binary() as file:
            yield from self._open(file, None)[1]

    def _open(
        self, file: IO[bytes], needed: Collection[str] | None
    ) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        names = None if needed is None else list(needed)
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
