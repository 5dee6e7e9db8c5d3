"""Attention with a gate on each channel of its heads."""

from __future__ import annotations

from torch import Tensor

from deepinfer_core.api import BuildContext, TensorGroup
from deepinfer_core.layers.attention import Attention, SelfAttention
from deepinfer_core.layers.linear import Linear
from deepinfer_core.layers.residual import ResidualStream


class GatedSelfAttention(SelfAttention):
    """In `q_proj` each head's query is followed by as many logits, whose sigmoids scale its output.

    The rows are put into another order as they are loaded, with the gates after the values.
    """

    def __init__(
        self,
        name: str,
        width: int,
        attention: Attention,
        *,
        cache: str,
        bias: bool = False,
        qk_norm_eps: float | None = None,
        qk_norm_offset: float = 0,
    ) -> None:
        super().__init__(
            name,
            width,
            attention,
            cache=cache,
            out_bias=bias,
            qk_norm_eps=qk_norm_eps,
            qk_norm_offset=qk_norm_offset,
        )
        parts = dict(self.qkv_proj.weight.parts)
        parts[f"{name}.q_proj"] *= 2
        self.qkv_proj, self._whole = Linear(width, parts, bias=bias), attention
        self._keep(range(attention.spec.num_heads), range(attention.spec.num_kv_heads))

    def split(self, group: TensorGroup) -> None:
        self.split_heads(group)
        self._keep(*self._whole.heads(group))

    def bind(self, context: BuildContext) -> None:
        super().bind(context)
        self._gate = context.backends.layer_ops.sigmoid_gate

    def __call__(self, x: Tensor, stream: ResidualStream) -> Tensor:
        attention, cache = self.attention, stream.batch.state[self.cache]
        projected, gates = self.project(x), attention.spec.num_heads * attention.spec.head_dim
        queries = attention.store(projected[:, :-gates], self.rotary, cache, stream.batch)
        heads = attention.attend(queries, cache, stream.plans[attention]).flatten(1)
        return self.output(stream.drop_unwanted(self._gate(heads, projected[:, -gates:])))

    def _keep(self, queries: range, keys: range) -> None:
        spec = self._whole.spec
        firsts = 2 * spec.num_heads, 2 * spec.num_heads + spec.num_kv_heads
        order = [2 * head for head in queries] + [at + head for at in firsts for head in keys]
        order += [2 * head + 1 for head in queries]
        self.qkv_proj.keep(*(range(i * spec.head_dim, (i + 1) * spec.head_dim) for i in order))
