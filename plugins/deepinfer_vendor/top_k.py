"""The best few scores of each row, with ties going to the lowest index."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.functional import pad

TopK = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""Given bfloat16 scores, how many of each row count, and k: the best values and their indices, in
any order and with any of those that tie. A short row is filled with minus infinity."""


def hide_rest(scores: Tensor, counts: Tensor) -> Tensor:
    numbers = torch.arange(scores.shape[1], device=scores.device)
    return scores.masked_fill(numbers >= counts[:, None], -torch.inf)


def by_torch(scores: Tensor, counts: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if scores.shape[1] < k:
        scores = pad(scores, (0, k - scores.shape[1]))
    values, indices = hide_rest(scores, counts).topk(k, sorted=False)
    return values, indices.int()


def by_deep_select(scores: Tensor, counts: Tensor, k: int) -> tuple[Tensor, Tensor]:
    library = import_module("deep_select")
    step = library.get_stride_requirement()[0] // scores.element_size()
    if scores.stride(0) % step:
        rows, width = scores.shape
        scores = scores.new_empty(rows, width + -width % step)[:, :width].copy_(scores)
    found: tuple[Tensor, Tensor] = library.topk(
        scores,
        k,
        end=counts.int(),
        indices_type=torch.int32,
        idx_oob_fill_value=-1,
        abort_when_nan_found=False,  # A padding token's scores may be anything.
    )
    return found


def best(top_k: TopK, scores: Tensor, counts: Tensor, k: int) -> Tensor:
    """Return [rows, k] int32: where the best of each row's first `counts` are, rising, then -1."""
    values, indices = top_k(scores, counts, k)
    # In bfloat16 many scores equal the last one taken, and neither top-k says which it takes. So
    # their places go to the first that have that score, as the model defines.
    last, width = values.amin(dim=1, keepdim=True), scores.shape[1]
    tied, seen = values == last, (scores == last).cumsum(1, dtype=torch.int32)
    firsts = torch.searchsorted(seen, tied.cumsum(1, dtype=torch.int32), out_int32=True)
    indices = torch.where(tied, firsts, indices)
    # After a NaN the indices may be anything, and they become addresses.
    valid = (values > -torch.inf) & (indices >= 0) & (indices < counts[:, None])
    rising = indices.masked_fill(~valid, width).sort().values
    return rising.masked_fill(rising == width, -1)
