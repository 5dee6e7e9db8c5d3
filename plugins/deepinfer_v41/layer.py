"""One layer, or one draft stage: attention and experts, each behind a hyper-connection."""

from __future__ import annotations

import torch
from torch import Tensor

from deepinfer_core.api import HyperConnection, HyperConnectionSpec, Residual, SparseAttention
from deepinfer_v41.attention import Attention
from deepinfer_v41.loader import Loader
from deepinfer_v41.moe import MixtureOfExperts
from deepinfer_v41.rope import RotaryTables
from deepinfer_v41.tensors import layer_prefix


class Layer:
    def __init__(
        self, root: Loader, index: int, backend: SparseAttention, tables: RotaryTables
    ) -> None:
        load = root.under(layer_prefix(root.config.text, index))
        self.to_attention = _hyper_connection(load, "attn")
        self.attention = Attention(load.under("attn."), index, backend, tables)
        self.to_experts = _hyper_connection(load, "ffn")
        self.experts = MixtureOfExperts(load.under("ffn."), index)

    def feed_forward(
        self, attended: Tensor, residual: Residual, is_media: Tensor | None = None
    ) -> tuple[Tensor, Residual]:
        """Return the experts' output, which the next hyper-connection has yet to add."""
        x, residual = self.to_experts.cross(attended, residual)
        return self.experts(x, is_media), residual


def first_streams(vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `count` copies of each vector as streams, and the weights that pick the first."""
    pre = vectors.new_zeros((len(vectors), count), dtype=torch.float32)
    pre[:, 0].fill_(1)
    return vectors[:, None].repeat(1, count, 1), pre


def _hyper_connection(load: Loader, sublayer: str) -> HyperConnection:
    text = load.config.text
    return load.context.backends.layer_ops.hyper_connection(
        HyperConnectionSpec(
            projection=load.tensor(f"hc_{sublayer}_fn", dtype=torch.float32),
            base=load.tensor(f"hc_{sublayer}_base", dtype=torch.float32),
            scales=load.tensor(f"hc_{sublayer}_scale", dtype=torch.float32),
            gain=load.tensor(f"{sublayer}_norm.weight"),
            iterations=text.hc_sinkhorn_iters,
            eps=text.hc_eps,
            norm_eps=text.rms_norm_eps,
        )
    )
