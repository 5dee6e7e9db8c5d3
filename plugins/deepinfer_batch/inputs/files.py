"""Finds the files that `-i` names, and opens one as bytes or as text."""

from __future__ import annotations

import glob
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from deepinfer_batch.compression import open_to_read, split_suffix
from deepinfer_core.api import StartupError

SHARD_SUFFIXES = {
    ".jsonl",
    ".ndjson",
    ".json",
    ".txt",
    ".csv",
    ".tsv",
    ".xlsx",
    ".parquet",
    ".arrow",
}


@dataclass(frozen=True)
class File:
    name: str
    path: Path
    encoding: str | None = None

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Whatever goes wrong while it is open is laid at the file's door."""
        try:
            with open_to_read(self.path) as file:
                yield file
        except StartupError:
            raise
        except Exception as error:  # Each library has errors of its own for a damaged file.
            cause = getattr(error, "strerror", None) or f"cannot be read: {error}"
            raise StartupError(f"{self.name}: {cause}") from None

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[IO[str]]:
        # This tells the Unicode encodings apart, for any text. Others are not guessed:
        # charset-normalizer misread three of four short Windows-1252 tables, without a word.
        encoding = self.encoding or json.detect_encoding(self.head(4))
        # Bytes that spell no character become lone surrogates, and so fail only their own row.
        wide = "a".encode(encoding).count(0) > 0
        errors = "surrogatepass" if wide else "surrogateescape"
        with self.binary() as file, io.TextIOWrapper(file, encoding, errors, newline) as text:
            yield text

    def head(self, size: int) -> bytes:
        with self.binary() as file:
            return file.read(size)


def expand(path: Path) -> list[Path]:
    """Return the files of a folder or of a pattern, in the order of their numbers."""
    if not path.exists():
        matches = sorted(map(Path, glob.glob(str(path))), key=_natural)  # noqa: PTH207
        return [f for match in matches if match.suffix != ".job" for f in _within(match)] or [path]
    return _within(path)


def _within(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "dataset_dict.json").exists():
        splits = sorted(str(state.parent) for state in path.glob("*/state.json"))
        if len(splits) != 1:
            raise StartupError(f"{path} holds several splits; choose from: {', '.join(splits)}")
        return _within(Path(splits[0]))
    if (path / "state.json").exists() and (path / "dataset_info.json").exists():
        # `Dataset.save_to_disk` wrote it. Any other Arrow file there is a cache of `map`.
        shards = list(path.glob("data-*.arrow")) or list(path.glob("dataset.arrow"))
    else:
        shards = list(filter(_is_shard, path.iterdir()))
        partitions = sorted(filter(Path.is_dir, path.glob("?*=*")), key=_natural)
        shards += [file for each in partitions for file in _within(each) if _is_parquet(file)]
    if not shards:
        raise StartupError(f"{path} holds no file of rows; for its subfolders, give a pattern")
    return sorted(shards, key=_natural)


def _is_shard(path: Path) -> bool:
    ignored = path.name.lower().startswith((".", "_", "~$", "readme", "license"))
    return not ignored and split_suffix(path.name)[0] in SHARD_SUFFIXES and path.is_file()


def _is_parquet(path: Path) -> bool:
    return path.suffix == ".parquet"


def _natural(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
