"""State as bytes: how it leaves and enters the device, and the format that it travels in."""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from deepinfer_core.api import Media, Platform

# Stores outlive releases. Another layout takes another version, and an unknown one is a miss.
VERSION = 1
_MAGIC = b"DIKV"
_HEADER = struct.Struct("<4sHHI")  # Magic, version, zero, and the CRC-32 of name and payload.
# State moves in pieces of about this size, which bounds the device's scratch memory.
PIECE_BYTES = 32 << 20
MEDIA = b"media"
"""With an image's digest, this is the key of its vectors."""


def entry_name(identity: str, key: bytes) -> str:
    return hashlib.sha256(identity.encode() + key).hexdigest()


def pack_entry(name: str, payload: memoryview) -> bytes:
    return _header(name, payload) + payload


def unpack_entry(name: str, entry: bytes) -> memoryview | None:
    """Return the payload, or None if the entry is damaged, misnamed or of another version."""
    payload = memoryview(entry)[_HEADER.size :]
    return payload if entry[: _HEADER.size] == _header(name, payload) else None


def pack_vectors(vectors: Tensor) -> memoryview:
    return memoryview(safetensors.torch.save({"vectors": vectors}))


def with_vectors(media: Media, payload: memoryview | None) -> Media:
    """Return the span with the payload's vectors, or as it was if there are none that fit."""
    with suppress(safetensors.SafetensorError, KeyError):
        vectors = safetensors.torch.load(bytes(payload or b""))["vectors"]
        if vectors.shape[:-1] == (media.length,):
            return replace(media, vectors=vectors)
    return media


def _header(name: str, payload: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, 0, zlib.crc32(payload, zlib.crc32(name.encode())))


class StateItems:
    """Pages, or else rows and snapshot slots. An item's payload is its part of every tensor."""

    def __init__(self, platform: Platform, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self._platform = platform
        self._widths = [tensor[0].nbytes for tensor in tensors]
        self.item_bytes = sum(self._widths)
        self._piece = max(1, PIECE_BYTES // max(1, self.item_bytes))

    def read(self, items: Sequence[int]) -> Callable[[], list[memoryview]]:
        """Queue copies to the host. Any thread may call the result, which waits for them."""
        downloads = []
        for first in range(0, len(items), self._piece):
            index = self._platform.upload(torch.tensor(items[first : first + self._piece]))
            parts = [tensor.index_select(0, index).view(len(index), -1) for tensor in self.tensors]
            joined = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
            downloads.append(self._platform.download([joined]))
        return lambda: [row.data for wait in downloads for row in wait()[0].numpy()]

    def write(self, payloads: Sequence[tuple[memoryview, int]]) -> None:
        """Queue copies of payloads into the items beside them."""
        for first in range(0, len(payloads), self._piece):
            piece, items = zip(*payloads[first : first + self._piece], strict=True)
            index = self._platform.upload(torch.tensor(items))
            joined = self._platform.upload(torch.from_numpy(np.stack(piece)))
            for tensor, part in zip(self.tensors, joined.split(self._widths, dim=1), strict=True):
                aligned = part.clone(memory_format=torch.contiguous_format)
                tensor[index] = aligned.view(tensor.dtype).view(-1, *tensor.shape[1:])
