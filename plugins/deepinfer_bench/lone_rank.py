"""The engine's exchange of experts' rows for a rank slice, with no other rank at the far end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deepinfer_core.api import Backends, BuildContext, Ranks, Target
from deepinfer_core.reference import AllToAllDispatch

# Beyond one machine a deployment takes DeepEP, whose kernels are part of the network.
MAX_RANKS = 8
NO_PICKS = 0xFF  # A packed row of this byte names slot -1.


class LoneRank(Ranks):
    """Rank 0, which gets back what it sends to itself. The others' rows are all padding."""

    def __init__(self, size: int) -> None:
        self.rank, self.size, self.direct = 0, size, True

    def exchange(
        self, rows: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()
    ) -> Callable[[], Tensor]:
        if not sent and not rows.is_floating_point():  # Packed rows, or else their counts.
            rows[len(rows) // self.size :].fill_(NO_PICKS if rows.dtype == torch.uint8 else 0)
        return lambda: rows


def lone_backends(context: BuildContext, features: frozenset[str], ranks: LoneRank) -> Backends:
    """Return the context's backends, with those that heed other ranks made anew for `ranks`."""
    backends = context.backends
    target = Target(context.settings, context.platform, context.dtype, features, ranks)
    if context.platform.device.type != "cuda":
        return replace(backends, dispatch=AllToAllDispatch(target))
    from deepinfer_nvidia.all_to_all import TritonAllToAll
    from deepinfer_nvidia.gemm import TritonGemm

    if isinstance(backends.gemm, TritonGemm):  # Its experts' tiles depend on the number of ranks.
        backends = replace(backends, gemm=type(backends.gemm)(target))
    return replace(backends, dispatch=TritonAllToAll(target))
