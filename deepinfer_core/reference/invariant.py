"""Building blocks whose results on the CPU do not depend on what else is in the tensor.

PyTorch's own do. `sigmoid`, `silu` and `softplus` round differently in a loop's vector body and
in its tail, while `exp` and `log1p` do not; a product's kernel is picked by its shape; `topk`
has no rule for ties. Threads also split reductions, so in invariant mode the platform uses one.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from deepinfer_core.api import Layer

TILE_ROWS = 16
TILE_COLUMNS = 128


def by_tiles(product: Layer, x: Tensor) -> Tensor:
    """Apply a row-wise product to `x`, always in calls of one shape."""
    rows = len(x)
    padded = x.new_zeros(max(1, -(-rows // TILE_ROWS)) * TILE_ROWS, x.shape[1])
    padded[:rows] = x
    return torch.cat([product(tile) for tile in padded.split(TILE_ROWS)])[:rows]


def matmul(x: Tensor, weight: Tensor, *, invariant: bool) -> Tensor:
    """Return [T, in] times the transpose of [out, in], in float32."""
    if not invariant:
        return x.float() @ weight.float().T
    # The outputs are tiled too, since under tensor parallelism a rank computes only some.
    *whole, last = weight.float().split(TILE_COLUMNS)
    blocks = [block.T for block in (*whole, pad(last, (0, 0, 0, TILE_COLUMNS - len(last))))]

    def product(tile: Tensor) -> Tensor:
        return torch.cat([tile @ block for block in blocks], dim=1)[:, : len(weight)]

    return by_tiles(product, x.float())


def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return [..., m, k] times [..., k, n], always in calls of `TILE_ROWS` rows."""
    rows = a.shape[-2]
    if rows == TILE_ROWS:
        return a @ b
    tiles = pad(a, (0, 0, 0, -rows % TILE_ROWS)).split(TILE_ROWS, dim=-2)
    return torch.cat([tile @ b for tile in tiles], dim=-2)[..., :rows, :]


def normalize(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Return the RMS norm over the last axis, in float32."""
    x = x.float()
    return x * torch.rsqrt((x * x).mean(dim=-1, keepdim=True) + eps) * gain


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + torch.exp(-x))


def silu(x: Tensor) -> Tensor:
    return x / (1 + torch.exp(-x))


def softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))


def top_indices(scores: Tensor, k: int) -> Tensor:
    """Return where each row's k largest are, largest first. Ties go to the lowest index."""
    # Adding zero turns -0.0 into 0.0. Flipping a negative float's magnitude bits then gives an
    # integer with the float's order, and the index below it makes every key distinct.
    bits = (scores.float() + 0.0).view(torch.int32).long()
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    keys = ordered * 2**32 + torch.arange(scores.shape[-1] - 1, -1, -1, device=scores.device)
    return keys.topk(k, dim=-1).indices
