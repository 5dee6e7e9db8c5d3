"""Finding each tensor's bytes in safetensors files, and checking them against the model's list.

We read the headers ourselves because the safetensors library does not tell a tensor's offset,
which is needed to read it straight into its place in a larger tensor, or to map it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from deepinfer_core.api import StartupError, TensorSpec
from deepinfer_core.loader.files import read_json

INDEX = "model.safetensors.index.json"
ONLY_SHARD = "model.safetensors"

FLOATS = ("BF16", "F16", "F32", "F64")
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E8M0"), 1),
    **dict.fromkeys(("I16", "F16", "BF16"), 2),
    **dict.fromkeys(("I32", "F32"), 4),
    **dict.fromkeys(("I64", "F64"), 8),
}

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_PROBLEMS_SHOWN = 3


class Stored(NamedTuple):
    """Where a tensor's bytes begin, and their safetensors type."""

    path: Path
    offset: int
    dtype: str


def assign_shards(folder: Path, specs: Mapping[str, TensorSpec]) -> dict[str, list[str]]:
    """Return the names of the wanted tensors in each shard. It reads only the index."""
    index = folder / INDEX
    if not index.exists():
        return {ONLY_SHARD: list(specs)}
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(s, str) for s in weight_map.values()):
        raise StartupError(f"{index} needs a weight_map from tensor names to file names")
    _report(index, [f"tensor {name} is missing" for name in specs if name not in weight_map])
    shards: dict[str, list[str]] = {}
    for name in specs:
        shards.setdefault(weight_map[name], []).append(name)
    for shard in shards:
        # The name is judged, not its target: the Hub's cache is made of links that lead outside.
        if PurePath(shard).anchor or ".." in PurePath(shard).parts:
            raise StartupError(f"{index} points outside its folder, to {shard!r}")
        if not shard.endswith(".safetensors"):
            raise StartupError(f"{index} points to {shard!r}, which is not a safetensors file")
    return shards


def locate(
    folder: Path, shards: Mapping[str, list[str]], specs: Mapping[str, TensorSpec]
) -> dict[str, Stored]:
    """Return where each tensor lies, or raise one error for all that is wrong."""
    if not (folder / INDEX).exists() and not (folder / ONLY_SHARD).exists():
        pickles = sorted(p.name for p in folder.iterdir() if p.suffix in (".bin", ".pt", ".pth"))
        raise StartupError(
            f"{folder} has neither {ONLY_SHARD} nor {INDEX}. Pickled weights"
            + (f" ({pickles[0]})" if pickles else "")
            + " are never loaded, because they can run code"
        )
    found, problems = {}, []
    for shard, names in shards.items():
        path = folder / shard
        try:
            header, start = _read_header(path)
        except ValueError as problem:
            problems.append(f"{shard} {problem}")
            continue
        for name in names:
            entry = header.get(name)
            if mismatch := _mismatch(entry, specs[name]):
                problems.append(f"tensor {name} in {shard} {mismatch}")
            else:
                found[name] = Stored(path, start + entry["data_offsets"][0], entry["dtype"])
    _report(folder, problems)
    return found


def _read_header(path: Path) -> tuple[Any, int]:
    """Return a shard's table of tensors and where their data starts, or raise `ValueError`."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise ValueError("is a Git LFS pointer: run `git lfs pull`")
            if length > _MAX_HEADER_BYTES:
                raise ValueError("is not a safetensors file")
            if size < 8 + length:
                raise ValueError(f"is truncated: it ends within its header, at {size:,} bytes")
            text = file.read(length)
    except FileNotFoundError:
        raise ValueError("is missing") from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        end = 0
        # In a sound file the tensors follow one another, with no gap or overlap.
        for first, last in sorted(entry["data_offsets"] for entry in header.values()):
            if type(first) is not int or type(last) is not int or not end == first <= last:
                raise ValueError
            end = last
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("has a damaged header") from None
    if size < (expected := 8 + length + end):
        raise ValueError(f"is truncated: it has {size:,} of {expected:,} bytes")
    return header, 8 + length


def _mismatch(entry: Mapping[str, Any] | None, spec: TensorSpec) -> str | None:
    if entry is None:
        return "is missing"
    dtype, shape = str(entry.get("dtype")), entry.get("shape")
    allowed = (spec.dtype,) if spec.dtype else FLOATS
    if dtype not in allowed:
        return f"has type {dtype}, not {' or '.join(allowed)}"
    if shape != list(spec.shape):
        return f"has shape {shape}, not {list(spec.shape)}"
    first, last = entry["data_offsets"]
    if last - first != math.prod(spec.shape) * ITEM_BYTES[dtype]:
        return f"has {last - first:,} bytes, which does not match its shape"
    return None


def _report(where: Path, problems: list[str]) -> None:
    if len(problems) > _PROBLEMS_SHOWN:
        problems = [*problems[:_PROBLEMS_SHOWN], f"and {len(problems) - _PROBLEMS_SHOWN:,} more"]
    if problems:
        raise StartupError(f"{where}: {'; '.join(problems)}")
