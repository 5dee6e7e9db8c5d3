"""Writes a table as Parquet. Columns that were read as Arrow pass through untouched."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO, Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from deepinfer_batch.columns import cell_text
from deepinfer_batch.inputs.arrow import BATCH_ROWS, ArrowTable
from deepinfer_batch.outputs.table import TOKEN_IDS, Table
from deepinfer_core.api import StartupError

T = TypeVar("T")

_TEXT = pa.string()
_NO_COMMON_TYPE = (pa.ArrowException, OverflowError, TypeError, ValueError)


def write_parquet(table: Table, file: IO[bytes]) -> None:
    try:
        schema, parts = _from_arrow(table) or _from_cells(table)
        added = [
            pa.field(column, pa.list_(pa.int32()) if name == TOKEN_IDS else _TEXT)
            for name, column in table.added.items()
        ]
        whole, generated = pa.schema([*schema, *added], schema.metadata), table.generated()
        with pq.ParquetWriter(file, whole) as writer:
            for part in parts:
                rows = list(islice(generated, len(part)))
                outputs = [output for row in rows for output in row]
                if len(outputs) > len(rows):
                    part = part.take([index for index, row in enumerate(rows) for _ in row])
                columns = [
                    pa.array([_as_text(cells[index], field) for cells in outputs], field.type)
                    for index, field in enumerate(added)
                ]
                writer.write_table(pa.table([*part.columns, *columns], schema=whole))
    except pa.ArrowException as error:
        raise StartupError(f"{table.source.name} cannot be written as Parquet: {error}") from None


def _from_arrow(table: Table) -> tuple[pa.Schema, Iterator[Any]] | None:
    shards = [shard for shard in table.source.shards if isinstance(shard, ArrowTable)]
    if shards != table.source.shards or any(shard.schema != shards[0].schema for shard in shards):
        return None
    return shards[0].schema, (batch for shard in shards for batch in shard.batches())


def _from_cells(table: Table) -> tuple[pa.Schema, Iterator[Any]]:
    """A column whose values have no type in common becomes text."""
    types = [pa.null()] * len(table.columns)
    for rows in _chunks(table.cells()):
        types = [_widened(*pair) for pair in zip(types, zip(*rows, strict=True), strict=True)]
    fields = [
        pa.field(_valid(name), _TEXT if kind is None or "struct<>" in str(kind) else kind)
        for name, kind in zip(table.columns, types, strict=True)
    ]

    def parts() -> Iterator[Any]:
        for rows in _chunks(table.cells()):
            columns = {
                field.name: pa.array([_as_text(cells[index], field) for cells in rows], field.type)
                for index, field in enumerate(fields)
            }
            # A table has a length even without columns only if one is taken away.
            yield pa.table(columns) if columns else pa.table({"": pa.nulls(len(rows))}).select([])

    return pa.schema(fields), parts()


def _widened(kind: pa.DataType | None, values: Iterable[Any]) -> pa.DataType | None:
    if kind is None:
        return None
    try:
        schemas = [pa.schema({"": each}) for each in (kind, pa.array(values).type)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except _NO_COMMON_TYPE:
        return None


def _as_text(value: Any, field: pa.Field) -> Any:
    return _valid(cell_text(value)) if value is not None and field.type == _TEXT else value


def _valid(text: str) -> str:
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _chunks(items: Iterator[T]) -> Iterator[list[T]]:
    return iter(lambda: list(islice(items, BATCH_ROWS)), [])
