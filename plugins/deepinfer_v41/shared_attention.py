"""What the attention sublayers of all the layers and draft stages have in common."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import Batch, BuildContext, SparseAttentionSpec
from deepinfer_core.layers import Module
from deepinfer_v41.config import TextConfig
from deepinfer_v41.rope import rotary_tables
from deepinfer_v41.settings import V41Settings


class SharedAttention(Module):
    """The backend's kernels and the two rotary tables."""

    features = frozenset({"sparse_attention"})

    def __init__(self, text: TextConfig) -> None:
        self.text = text

    def bind(self, context: BuildContext) -> None:
        text, quantized = self.text, context.dtype != torch.float32
        self.quantizes_output = V41Settings.of(context.settings).quantize_attention_output
        rounded = quantized and self.quantizes_output
        spec = SparseAttentionSpec(
            num_heads=text.num_attention_heads,
            head_dim=text.head_dim,
            rope_dim=text.qk_rope_head_dim,
            window=text.sliding_window,
            ratios=tuple(sorted(set(text.compress_ratios) - {0})),
            index_heads=text.index_n_heads,
            index_dim=text.index_head_dim,
            top_k=text.index_topk,
            candidate_blocks=text.candidate_topk_blocks,
            candidate_block_size=text.candidate_block_size,
            eps=text.rms_norm_eps,
            rollback=context.rollback,
            dtype=context.dtype,
            quantized=quantized,
            may_round_output=rounded,
            output_groups=text.o_groups,
            output_encoder=context.backends.gemm.encoder() if rounded else None,
        )
        self.kernels = context.backends.attention.sparse(spec)
        # A block of drafts may reach past the context's end.
        positions = context.max_model_len + context.rollback + text.dspark_block_size
        self.rotary = rotary_tables(text, positions, context.platform.device)

    def rebind(self, context: BuildContext) -> bool:
        return True

    def plan(self, batch: Batch, floors: Tensor | None = None) -> Any:
        return self.kernels.plan(batch, floors)
