"""Finding each tensor's bytes in safetensors files, and checking them against the model's list.

We read the headers ourselves because the safetensors library does not tell a tensor's offset,
which is needed to read it straight into its place in a larger tensor, or to map it.
"""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from deepinfer_core.api import StartupError
from deepinfer_core.loader.files import read_json
from deepinfer_core.loader.folder import INDEX, Folder
from deepinfer_core.loader.hashes import PinnedFile, digest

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
    """Where a tensor's bytes begin, and what the header says of them."""

    file: PinnedFile
    offset: int
    dtype: str
    shape: Any
    nbytes: int

    def skip(self, elements: int) -> Stored:
        return self._replace(offset=self.offset + elements * ITEM_BYTES[self.dtype])


@dataclass(frozen=True)
class Shards:
    """The files that hold a model's weights."""

    folder: Folder
    files: tuple[str, ...]
    index: Mapping[str, str] | None = None
    """The file of each tensor. None if there is only one file."""

    @classmethod
    def find(cls, folder: Folder, config: Mapping[str, Any]) -> Shards:
        """Choose as transformers does: the file that the config names, one file, or an index."""
        if (named := config.get("transformers_weights")) is not None:
            named = str(named)
            _check_file_name(
                "transformers_weights in config.json", named.removesuffix(".index.json")
            )
            if not named.endswith(".json"):
                return cls(folder, (named,))
            folder.fetch([named])
            return cls.indexed(folder, named)
        if folder.has(ONLY_SHARD):
            _refuse_if_superseded(folder)
            return cls(folder, (ONLY_SHARD,))
        if folder.has(INDEX):
            return cls.indexed(folder, INDEX)
        if not (folder.is_local or folder.files()):  # Nothing is known until the Hub answers.
            return cls(folder, (ONLY_SHARD,))
        raise StartupError(f"{folder.name} has neither {ONLY_SHARD} nor {INDEX}{_instead(folder)}")

    @classmethod
    def indexed(cls, folder: Folder, file: str) -> Shards:
        path = folder.path / file
        index = read_json(path).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(s, str) for s in index.values()):
            raise StartupError(f"{path} needs a weight_map from tensor names to file names")
        files = tuple(sorted(set(index.values())))
        for shard in files:
            _check_file_name(str(path), shard)
        return cls(folder, files, index)

    def content(self) -> str:
        """Return a digest of the weights, in which the files' names play no part."""
        hashes = dict(zip(self.files, self.folder.hashes(self.files), strict=True))
        if self.index is None:
            return digest(list(hashes.values()))
        return digest({tensor: hashes[file] for tensor, file in self.index.items()})

    def tensor_names(self) -> Collection[str]:
        """No weights are downloaded for this. It is empty if the names cannot be had."""
        if self.index is not None:
            return self.index
        remote = self.folder.remote_tensor_names(self.files[0])
        return self.read_headers(self.files)[0] if remote is None else remote

    def read_headers(self, files: Iterable[str]) -> tuple[dict[str, Stored], dict[str, str]]:
        """Return the tensors in these files, and what is wrong with each that cannot be read."""
        tensors, faults = {}, {}
        for file in files:
            try:
                header = _read_header(self.folder.pin(file))
            except ValueError as fault:
                faults[file] = str(fault)
                continue
            for name, stored in header.items():
                if name not in tensors or (self.index or {}).get(name) == file:
                    tensors[name] = stored
        return tensors, faults


def _check_file_name(source: str, file: str) -> None:
    # The name is judged, not its target: the Hub's cache is made of links that lead outside.
    if PurePath(file).anchor or ".." in PurePath(file).parts:
        raise StartupError(f"{source} points outside its folder, to {file!r}")
    if not file.endswith(".safetensors") or "\0" in file:
        raise StartupError(f"{source} points to {file!r}, which is not a safetensors file")


def _refuse_if_superseded(folder: Folder) -> None:
    """Saving in shards leaves an earlier single file in place, and that is the one preferred."""
    if not (folder.is_local and folder.has(INDEX)):
        return
    single, index = (folder.path / ONLY_SHARD).stat(), (folder.path / INDEX).stat()
    try:
        shards = Shards.indexed(folder, INDEX).files
    except StartupError:  # Then it describes no weights.
        return
    complete = shards and ONLY_SHARD not in shards and all(map(folder.has, shards))
    if complete and index.st_mtime_ns > single.st_mtime_ns:
        raise StartupError(
            f"{folder.name} has two sets of weights, {ONLY_SHARD} and the newer shards of {INDEX}:"
            " remove the one that is not meant"
        )


def _instead(folder: Folder) -> str:
    """Say what a folder has in place of weights that can be loaded."""
    for file in folder.files():
        if file.endswith((".safetensors", ".safetensors.index.json")):
            return f". To load {file}, name it as transformers_weights in hf_overrides"
    for file in folder.files():
        if file.endswith((".bin", ".pt", ".pth", ".distcp")) and file != "training_args.bin":
            return f". Pickled weights ({file}) are never loaded, because they can run code"
        if file.endswith(".gguf"):
            return f". GGUF files ({file}) are not supported"
    return ""


def _read_header(pinned: PinnedFile) -> dict[str, Stored]:
    """Return a shard's table of tensors, or raise `ValueError`."""
    try:
        size = pinned.real_path.stat().st_size
        with pinned.real_path.open("rb") as file:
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
    tensors = {}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        dtype, shape = str(entry.get("dtype")), entry.get("shape")
        tensors[name] = Stored(pinned, 8 + length + first, dtype, shape, last - first)
    return tensors


def mismatch(stored: Stored, shape: tuple[int, ...], dtype: str | None = None) -> str | None:
    allowed = (dtype,) if dtype else FLOATS
    if stored.dtype not in allowed:
        return f"has type {stored.dtype}, not {' or '.join(allowed)}"
    if stored.shape != list(shape):
        return f"has shape {stored.shape}, not {list(shape)}"
    if stored.nbytes != math.prod(shape) * ITEM_BYTES[stored.dtype]:
        return f"has {stored.nbytes:,} bytes, which does not match its shape"
    return None


def report(where: str, problems: list[str]) -> None:
    """Raise one error for all that is wrong, if anything is."""
    if len(problems) > _PROBLEMS_SHOWN:
        problems = [*problems[:_PROBLEMS_SHOWN], f"and {len(problems) - _PROBLEMS_SHOWN:,} more"]
    if problems:
        raise StartupError(f"{where}: {'; '.join(problems)}")
