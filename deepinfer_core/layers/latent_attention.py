"""Multi-head latent attention, as in DeepSeek-V3."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    Cost,
    LatentAttentionSpec,
    LatentLayer,
    SettingsError,
    StateSpec,
    TensorGroup,
    Work,
)
from deepinfer_core.layers.linear import Linear
from deepinfer_core.layers.matrix import Matrix
from deepinfer_core.layers.module import Module, Parameter
from deepinfer_core.layers.norm import RMSNorm
from deepinfer_core.layers.residual import ResidualStream
from deepinfer_core.layers.rope import RotaryEmbedding


class MLA(Module):
    """One kind of latent attention. The layers of that kind share it, and so its plan of a step."""

    features = frozenset({"latent_attention"})
    _share: MLA | None = None

    def __init__(self, spec: LatentAttentionSpec, rope: RotaryEmbedding) -> None:
        self.spec, self.rope = spec, rope

    def share(self, group: TensorGroup) -> MLA:
        """Return the attention of a rank's heads. Each rank caches all the latents."""
        heads, rest = divmod(self.spec.num_heads, group.size)
        if rest:
            raise SettingsError(f"{self.spec.num_heads} heads do not divide among them")
        if self._share is None:
            self._share = copy.copy(self)
            self._share.spec = replace(self.spec, num_heads=heads)
        return self._share

    def bind(self, context: BuildContext) -> None:
        self.kernels = kernels = context.backends.attention.latent(self.spec)
        self.page_size, self.captures_prompts = kernels.page_size, kernels.captures_prompts

    def rebind(self, context: BuildContext) -> bool:
        return True

    def plan(self, batch: Batch) -> Any:
        return self.kernels.plan(batch)


class LatentSelfAttention(Module):
    """An attention sublayer under `name`, whose KV cache `cache` names.

    With a `query_rank`, queries too pass through a normalised latent.
    `eps` is that of both norms.
    """

    _group: TensorGroup | None = None

    def __init__(
        self,
        name: str,
        width: int,
        attention: MLA,
        *,
        cache: str,
        query_rank: int | None,
        eps: float,
        bias: bool = False,
    ) -> None:
        spec, self.attention, self.cache = attention.spec, attention, cache
        heads, latent = spec.num_heads, spec.latent_dim
        self.q_down: tuple[Linear, RMSNorm] | None = None
        if query_rank:
            down = Linear(width, {f"{name}.q_a_proj": query_rank}, bias=bias)
            self.q_down = down, RMSNorm(f"{name}.q_a_layernorm", query_rank, eps)
        q_name = f"{name}.q_b_proj" if query_rank else f"{name}.q_proj"
        self.q_proj = Linear(query_rank or width, {q_name: heads * (spec.nope_dim + spec.rope_dim)})
        entry = {f"{name}.kv_a_proj_with_mqa": latent + spec.rope_dim}
        self.kv_down = Linear(width, entry, bias=bias)
        self.gain, self.eps = Parameter(f"{name}.kv_a_layernorm.weight", latent), eps
        self.kv_up = Matrix(latent, {f"{name}.kv_b_proj": heads * (spec.nope_dim + spec.value_dim)})
        self.o_proj = Linear(heads * spec.value_dim, {f"{name}.o_proj": width}, bias=bias)

    def split(self, group: TensorGroup) -> None:
        """The products that give the latents stay whole: they are too small to repay a gather."""
        if self._group:
            return
        self.attention, self._group = self.attention.share(group), group
        for layer, rows in ((self.q_proj, self.q_proj.weight.rows), (self.kv_up, self.kv_up.rows)):
            each = rows // group.size
            layer.keep(range(group.rank * each, (group.rank + 1) * each))
        self.o_proj.split(group)

    def own_state(self) -> Mapping[str, StateSpec]:
        return {self.cache: self.attention.kernels.cache}

    def own_device_tensors(self) -> Iterable[Tensor]:
        return (self.weights.up,)

    def bind(self, context: BuildContext) -> None:
        table = self.attention.rope.table
        self.weights = LatentLayer(table, self.gain.data, self.eps, self._read_up(context))

    def rebind(self, context: BuildContext) -> bool:
        self.weights.up.copy_(self._read_up(context))
        return True

    def _read_up(self, context: BuildContext) -> Tensor:
        """Half of it is applied transposed, which a quantised layout does not allow. In float32 a
        format gives the values that its codes stand for."""
        values = self.kv_up.read_kept(replace(context, dtype=torch.float32)).data
        return values.to(context.dtype).reshape(self.attention.spec.num_heads, -1, values.shape[1])

    def cost(self, work: Work, rows: int) -> Cost:
        """A prompt takes least with its keys expanded, and a decode step with `kv_up` absorbed."""
        spec = self.attention.spec
        inner = 2 * spec.latent_dim if work.cached else spec.nope_dim + spec.value_dim
        flops = 2 * spec.num_heads * (inner + spec.rope_dim) * work.attended
        read = (spec.latent_dim + spec.rope_dim) * work.cached_tokens * work.element_bytes
        before = (self.q_proj, self.kv_down, self.kv_up, *(self.q_down or ()))
        products = sum(
            (part.cost(work, work.rows) for part in before), self.o_proj.cost(work, rows)
        )
        return products + Cost(flops, read)

    def __call__(self, x: Tensor, stream: ResidualStream) -> Tensor:
        attention, cache = self.attention, stream.batch.state[self.cache]
        attention.kernels.store(self.kv_down(x), self.weights, cache, stream.batch)
        if self.q_down:
            project, norm = self.q_down
            x = norm(project(x))
        queries = self.q_proj(x).unflatten(1, (attention.spec.num_heads, -1))
        heads = attention.kernels.attend(queries, self.weights, cache, stream.plans[attention])
        heads = stream.drop_unwanted(heads.flatten(1))
        return self.o_proj(self._group.join(heads) if self._group else heads)
