"""What every kind of input file offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from deepinfer_batch.inputs.files import File

MAX_ROW_CHARACTERS = 64 << 20


class Record(NamedTuple):
    line: int
    value: Any
    """The parsed JSON, a table's cells by their columns, or the text that could not be parsed."""
    problem: str | None = None


class Shard(ABC):
    """One file. A fault that hides where its rows end is a `StartupError`."""

    unit = "line"
    """What `Record.line` counts."""
    is_table = True

    def __init__(self, file: File) -> None:
        self.file = file

    @property
    @abstractmethod
    def columns(self) -> list[str]: ...

    @abstractmethod
    def records(self, needed: Collection[str] | None = None) -> Iterator[Record]:
        """Read the file again. A record may lack the columns that are not `needed`."""
