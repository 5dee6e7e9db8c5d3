"""What the ranks of a tensor group do together, besides the gathers in their layers.

Each runs a whole engine on the same requests, so no step has to be described to another. All get
the same logits, and so draw the same tokens.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from deepinfer_core.api import Dispatch, Mixture, Ranks, Rewritable, TensorGroup
from deepinfer_core.distributed.groups import HostGroup
from deepinfer_core.engine.peers import Peers

T = TypeVar("T")


class TensorPeers(Peers):
    def __init__(self, host: HostGroup, group: TensorGroup) -> None:
        self.rank, self.size = group.rank, group.size
        self.host, self._group = host, group

    def gather(self, value: T) -> list[T]:
        if self.rank:
            self.host.send({0: value})
            return self.first([])
        return self.first([value, *self.host.receive(range(1, self.size))])

    def first(self, value: T) -> T:
        if self.rank:
            [value] = self.host.receive([0])
        else:
            self.host.send(dict.fromkeys(range(1, self.size), value))
        return value

    def first_on_device(self, tensor: Tensor) -> Tensor:
        return self._group.gather(tensor)[0]

    def common(self, sets: Mapping[int, Set[bytes]]) -> Mapping[int, Set[bytes]]:
        tables = self.gather({str(key): list(map(bytes.hex, items)) for key, items in sets.items()})
        return {
            key: set(map(bytes.fromhex, set.intersection(*(set(t[str(key)]) for t in tables))))
            for key in sets
            if all(str(key) in table for table in tables)
        }


@dataclass(frozen=True)
class DividedDispatch:
    """Experts stay whole, and are spread over all ranks, as without tensor parallelism.

    But a group's ranks have the same tokens. So each sends only its share of them to the experts.
    """

    inner: Dispatch
    group: TensorGroup
    ranks: Ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def mixture(self, *arguments: Any, **options: Any) -> Mixture:
        mixture = self.inner.mixture(*arguments, **options)
        return Rewritable.of(partial(self._run, mixture), mixture)

    def _run(self, mixture: Mixture, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        if not (tokens := len(x)):
            return mixture(x, expert_ids, weights)
        each, live = -(-tokens // self.group.size), self.ranks.live_tokens
        start = self.group.rank * each
        ours = torch.arange(start, start + each, device=x.device).clamp(max=tokens - 1)
        if live is not None:
            self.ranks.live_tokens = (live.clamp(max=tokens) - start).clamp(min=0)
        try:
            outputs = mixture(*(rows.index_select(0, ours) for rows in (x, expert_ids, weights)))
        finally:
            self.ranks.live_tokens = live
        return self.group.gather(outputs).flatten(0, 1)[:tokens]
