"""Notes on each row by its id, kept on disk so that memory does not grow with the input."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from deepinfer_core.api import StartupError


@contextmanager
def scratch_database(*tables: str) -> Iterator[sqlite3.Connection]:
    """SQLite holds 2 MB of it in memory, and the rest in a temporary file without a name."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            for table in tables:
                database.execute(f"CREATE TABLE {table} WITHOUT ROWID")
            yield database
    except sqlite3.OperationalError as error:
        raise StartupError(f"the rows' ids cannot be kept in TMPDIR: {error}") from None
