"""The two ways in which ranks talk: tensors between their devices, and JSON between their hosts.

The groups are made directly, so that torch.distributed's default group stays the user's.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroupGloo, Store  # type: ignore[attr-defined]

from deepinfer_core.api import Ranks

FOREVER = timedelta(days=3650)
_BYTES, _ARRAY = "$bytes", "$array"


def gloo(store: Store, rank: int, size: int, timeout: timedelta, *, loopback: bool) -> Any:
    group: Any = ProcessGroupGloo
    if not loopback:
        return group(store, rank, size, timeout)
    options = group._Options()
    options._timeout, options._devices = timeout, [group.create_device(hostname="127.0.0.1")]
    return group(store, rank, size, options)


class DeviceGroup(Ranks):
    """Unless `direct`, the backend is gloo, and tensors go by way of the host."""

    def __init__(self, backend: Any, *, direct: bool, store: Store | None = None) -> None:
        self.backend, self.store = backend, store
        self.rank, self.size = backend.rank(), backend.size()
        self.direct = direct
        self._releases: list[Callable[[], object]] = []

    def exchange(
        self, rows: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()
    ) -> Callable[[], Tensor]:
        source = (rows if self.direct else rows.cpu()).contiguous()
        target = source.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        as_bytes = (
            tensor.unsqueeze(-1).flatten(1).view(torch.uint8) for tensor in (target, source)
        )
        work = self.backend.alltoall_base(*as_bytes, list(received), list(sent))

        def wait() -> Tensor:
            work.wait()
            return target.to(rows.device)

        return wait

    def at_close(self, release: Callable[[], object]) -> None:
        self._releases.append(release)

    def close(self) -> None:
        while self._releases:
            self._releases.pop()()
        if self.store:  # gloo's groups end by themselves.
            self.backend.shutdown()

    def gather(self, rows: Tensor) -> Tensor:
        """Return [ranks, *rows.shape]."""
        source = (rows if self.direct else rows.cpu()).contiguous()
        target = source.new_empty(self.size, *rows.shape)
        if source.numel():
            as_bytes = (tensor.view(-1).view(torch.uint8) for tensor in (target, source))
            self.backend._allgather_base(*as_bytes).wait()
        return target.to(rows.device)

    def broadcast(self, rows: Tensor) -> Tensor:
        """Return rank 0's rows. The others' give only the shape."""
        nothing, others = [0] * self.size, self.size - 1
        if self.rank:
            return self.exchange(rows[:0], nothing, [len(rows)] + [0] * others)()
        self.exchange(torch.cat([rows] * others), [0] + [len(rows)] * others, nothing)()
        return rows


class HostGroup:
    def __init__(self, backend: Any, timeout: timedelta) -> None:
        self._backend, self._timeout = backend, timeout
        self.rank: int = backend.rank()
        self.size: int = backend.size()

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Return every rank's numbers."""
        mine = torch.tensor([numbers] * self.size, dtype=torch.int64)
        theirs = torch.empty_like(mine)
        self._backend.alltoall_base(theirs, mine, [], []).wait()
        return theirs.tolist()

    def add_up(self, tensor: Tensor) -> Tensor:
        self._backend.allreduce([tensor]).wait()
        return tensor

    def send(self, messages: Mapping[int, Any], timeout: timedelta | None = None) -> None:
        """Send each of some ranks its message: JSON data, dataclasses, bytes and arrays."""
        works = []
        for rank, message in messages.items():
            parts = _encode(message)
            works.append(self._backend.send([torch.tensor([len(p) for p in parts])], rank, 0))
            data = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
            works.append(self._backend.send([data], rank, 0))
        for work in works:
            work.wait(timeout or self._timeout)

    def receive(self, ranks: Iterable[int], timeout: timedelta | None = None) -> list[Any]:
        messages = []
        for rank in ranks:
            sizes = torch.empty(2, dtype=torch.int64)
            self._backend.recv([sizes], rank, 0).wait(timeout or self._timeout)
            text_size, bytes_size = sizes.tolist()
            data = bytearray(text_size + bytes_size)
            work = self._backend.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0)
            work.wait(self._timeout)
            messages.append(_decode(data[:text_size], memoryview(data)[text_size:]))
        return messages


def _encode(message: Any) -> tuple[bytes, bytearray]:
    attached = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return {_ARRAY: [value.tobytes(), value.dtype.name, value.shape]}
        if not isinstance(value, bytes | bytearray | memoryview):
            return vars(value)
        start = len(attached)
        attached.extend(value)
        return {_BYTES: [start, len(attached)]}

    return json.dumps(message, default=plain).encode(), attached


def _decode(text: bytearray, attached: memoryview) -> Any:
    def restore(table: dict[str, Any]) -> Any:
        if _ARRAY in table:
            data, dtype, shape = table[_ARRAY]
            return np.frombuffer(data, dtype).reshape(shape).copy()
        return attached[slice(*table[_BYTES])] if _BYTES in table else table

    return json.loads(text, object_hook=restore if attached else None)
