"""Reading a checkpoint's small files, so that every failure names the file, and our own folder."""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import Any

from deepinfer_core.api import StartupError

MAX_BYTES = 256 << 20


def cache_folder() -> Path:
    """Return the place for what can be made again. A user without a home cannot write to it."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "deepinfer").expanduser()
    except RuntimeError:
        return Path(os.devnull, "deepinfer")


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise StartupError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text") from None


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(text := read_text(path))
        if "\\u" in text:  # An escape can spell half a character, which no library takes.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
