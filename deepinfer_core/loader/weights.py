"""Reading checked tensors from their shards, with no second copy in memory."""

from __future__ import annotations

import math
import mmap
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
from torch import Tensor

from deepinfer_core.api import StartupError, TensorSpec
from deepinfer_core.loader.adapter import LowRankUpdate
from deepinfer_core.loader.hashes import PinnedFile
from deepinfer_core.loader.shards import Stored

TORCH_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.uint8,
    "F8_E8M0": torch.uint8,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}

_STAGING_BYTES = 32 << 20
_BYTES_PER_READ = 4 << 20
_MERGE_ELEMENTS = 1 << 22
_HAVE_FLOAT64 = ("cpu", "cuda")
_READERS = 8  # One thread copies from the page cache far slower than a GPU's link takes it.


class WeightSource(ABC):
    """Allocates what `Weights.load` returns, and has each named tensor written into its place."""

    def __init__(
        self, specs: Mapping[str, TensorSpec], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._specs = specs
        self._device = device
        self._dtype = dtype
        self.on_read: Callable[[str], None] | None = None
        """Told the name of each tensor that `load` has read."""

    def load(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        specs = [self._specs[name] for name in names]
        first = specs[0]
        if any(spec.shape[1:] != first.shape[1:] or spec.dtype != first.dtype for spec in specs):
            raise ValueError(f"cannot join tensors of different widths or types: {names}")
        dtype = dtype or (TORCH_TYPES[first.dtype] if first.dtype else self._dtype)
        counts = [math.prod(spec.shape) for spec in specs]
        shape = first.shape
        if len(specs) > 1:
            shape = (sum(spec.shape[0] for spec in specs), *shape[1:])
        joined = torch.empty(shape, dtype=dtype, device=self._device)
        for name, part in zip(names, torch.split(joined.view(-1), counts), strict=True):
            self._fill(name, part)
            if self.on_read:
                self.on_read(name)
        return joined

    @abstractmethod
    def _fill(self, name: str, out: Tensor) -> None:
        """Write a tensor's elements into the flat tensor `out`, converting them to its type."""


class StoredWeights(WeightSource):
    def __init__(
        self,
        specs: Mapping[str, TensorSpec],
        stored: Mapping[str, Stored],
        device: torch.device,
        dtype: torch.dtype,
        updates: Mapping[str, LowRankUpdate] | None = None,
    ) -> None:
        super().__init__(specs, device, dtype)
        self._stored, self._updates = stored, updates or {}
        self._readers = ThreadPoolExecutor(_READERS, "deepinfer-read")

    def map(self, name: str) -> Tensor:
        pinned, offset, stored_type, *_ = self._stored[name]
        shape = self._specs[name].shape
        if name in self._updates:
            merged = torch.empty(shape, dtype=self._dtype, device="cpu")
            self._fill(name, merged.view(-1))
            return merged
        # A writable mapping, even a private one, would count against the memory commit limit.
        try:
            with pinned.real_path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        finally:
            pinned.require_unchanged()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            flat = torch.frombuffer(
                mapping, dtype=TORCH_TYPES[stored_type], count=math.prod(shape), offset=offset
            )
        return flat.view(shape)

    def _fill(self, name: str, out: Tensor) -> None:
        if name in self._updates:
            self._merge(self._stored[name], self._updates[name], out)
        else:
            self._copy(self._stored[name], out)

    def _merge(self, stored: Stored, update: LowRankUpdate, out: Tensor) -> None:
        """Add in float64 and round once, so that the bits depend on no device or thread count."""
        device = self._device if self._device.type in _HAVE_FLOAT64 else torch.device("cpu")

        def read(source: Stored, *shape: int) -> Tensor:
            values = torch.empty(shape, dtype=torch.float64, device=device)
            self._copy(source, values.view(-1))
            return values

        left, right = update.stacks(*(read(each, *each.shape) for each in (update.a, update.b)))
        height, width = left.shape[1], right.shape[2]
        rows, done = out.view(-1, width), 0
        while done < len(rows):
            expert, row = divmod(update.first_row + done, height)
            count = min(len(rows) - done, height - row, max(1, _MERGE_ELEMENTS // width))
            block = read(stored.skip(done * width), count, width)
            block.addmm_(left[expert, row : row + count], right[expert], alpha=update.scale)
            rows[done : done + count].copy_(block.to(out.dtype))
            done += count

    def _copy(self, stored: Stored, out: Tensor) -> None:
        pinned, offset, stored_type, *_ = stored
        dtype = TORCH_TYPES[stored_type]
        if out.is_cpu and out.dtype == dtype:
            self._read(pinned, offset, out.view(torch.uint8))
            return
        for part in torch.split(out, _STAGING_BYTES // dtype.itemsize):
            staged = self._staging[: len(part) * dtype.itemsize]
            self._read(pinned, offset, staged)
            offset += len(staged)
            # The move waits for the copy, so the buffer is free again. The device converts.
            part.copy_(staged.view(dtype).to(out.device))

    @cached_property
    def _staging(self) -> Tensor:
        pinned = self._device.type != "cpu" and torch.accelerator.is_available()
        return torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned)

    def _read(self, pinned: PinnedFile, offset: int, out: Tensor) -> None:
        path, buffer = pinned.path, out.numpy().data

        def read_piece(start: int) -> None:
            piece = buffer[start : start + _BYTES_PER_READ]
            with pinned.real_path.open("rb") as file:
                file.seek(offset + start)
                if file.readinto(piece) < len(piece):
                    raise StartupError(f"{path} was truncated while it was being read")

        try:
            if len(buffer) <= _BYTES_PER_READ:
                read_piece(0)
            else:
                list(self._readers.map(read_piece, range(0, len(buffer), _BYTES_PER_READ)))
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        pinned.require_unchanged()
