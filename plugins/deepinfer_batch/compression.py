"""Compressed files. The standard library does the work, so reading one needs no other package."""

from __future__ import annotations

import re
import sys
from importlib import import_module
from pathlib import Path
from typing import IO, NamedTuple, cast

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"


class Codec(NamedTuple):
    module: str
    magic: bytes
    """A pattern for a file's first bytes."""

    def open(self, path: Path, mode: str) -> IO[bytes]:
        return cast(IO[bytes], import_module(self.module).open(path, mode))


CODECS = {
    ".gz": Codec("gzip", rb"\x1f\x8b"),
    ".bz2": Codec("bz2", rb"BZh\d(1AY&SY|\x17rE8P\x90)"),
    ".xz": Codec("lzma", rb"\xfd7zXZ\x00"),
    ".zst": Codec(_ZSTD, rb"\x28\xb5\x2f\xfd"),
}


def open_to_read(path: Path) -> IO[bytes]:
    """The content tells the codec, since a pipe has no name and a download may have a wrong one."""
    with path.open("rb") as file:
        head = file.read(16)
    codec = next((codec for codec in CODECS.values() if re.match(codec.magic, head)), None)
    return codec.open(path, "rb") if codec else path.open("rb")


def split_suffix(name: str) -> tuple[str, Codec | None]:
    """Return `.jsonl` and gzip for `Rows.JSONL.gz`."""
    path = Path(name.lower())
    codec = CODECS.get(path.suffix)
    return (Path(path.stem) if codec else path).suffix, codec
