"""Gated DeltaNet: linear attention, which keeps recurrent state in place of a KV cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from deepinfer_core.api import (
    Batch,
    BuildContext,
    Cost,
    DeltaInputs,
    DeltaLayer,
    DeltaRuleSpec,
    SettingsError,
    StateSpec,
    TensorGroup,
    TensorSpec,
    Work,
)
from deepinfer_core.layers.linear import Linear
from deepinfer_core.layers.module import Module
from deepinfer_core.layers.residual import ResidualStream

_PREFIX = "recurrent."


class LinearAttention(Module):
    """What a model's `GatedDeltaNet` layers share: their shape, their state and a step's plan."""

    features = frozenset({"delta_rule"})

    def __init__(
        self,
        num_key_heads: int,
        num_value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        conv_width: int,
        eps: float,
    ) -> None:
        shape = num_key_heads, num_value_heads, key_dim, value_dim, conv_width
        self.whole = self.spec = DeltaRuleSpec(0, *shape, eps)
        """`spec` has only this rank's heads."""
        self.key_heads = range(num_key_heads)
        self._num_layers = 0

    def add_layer(self) -> int:
        self._num_layers += 1
        return self._num_layers - 1

    def split(self, group: TensorGroup) -> None:
        count, rest = divmod(total := self.whole.num_key_heads, group.size)
        if rest:
            raise SettingsError(f"{total} key heads of linear attention do not divide among them")
        self.key_heads = range(group.rank * count, (group.rank + 1) * count)
        self.spec = replace(self.spec, num_key_heads=count, num_value_heads=count * self.spec.group)

    def runs(self, *widths: int) -> list[range]:
        """Return this rank's part of consecutive blocks, given each one's width for a head."""
        runs, start, heads = [], 0, self.key_heads
        for width in widths:
            runs.append(range(start + heads.start * width, start + heads.stop * width))
            start += self.whole.num_key_heads * width
        return runs

    def bind(self, context: BuildContext) -> None:
        spec = replace(self.spec, num_layers=self._num_layers, rollback=context.rollback)
        self._kernels = context.backends.attention.delta_rule(spec)

    def rebind(self, context: BuildContext) -> bool:
        return True

    def own_state(self) -> Mapping[str, StateSpec]:
        return {_PREFIX + name: spec for name, spec in self._kernels.state.items()}

    def plan(self, batch: Batch) -> Any:
        state = {name: batch.state[_PREFIX + name] for name in self._kernels.state}
        return self._kernels.plan(batch, state)

    def run(self, inputs: DeltaInputs, layer: DeltaLayer, plan: Any) -> Tensor:
        return self._kernels.run(inputs, layer, plan)


class GatedDeltaNet(Module):
    """A sublayer of linear attention, whose tensors are under `name`. `DeltaRule` has the maths.

    Its projections are `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`. With `by_head` they
    are `in_proj_qkvz` and `in_proj_ba`, in which all the rows of a key head lie together.
    """

    _group: TensorGroup | None = None

    def __init__(
        self, name: str, width: int, attention: LinearAttention, *, by_head: bool = False
    ) -> None:
        spec, heads = attention.whole, attention.whole.num_value_heads
        channels, values = sum(spec.widths), spec.widths[2]
        wide, narrow = {"qkv": channels, "z": values}, {"b": heads, "a": heads}
        if by_head:
            wide, narrow = {"qkvz": channels + values}, {"ba": 2 * heads}
        # Apart, because quantised checkpoints leave the narrow one as it is.
        self.in_proj, self.rate_proj = (
            Linear(width, {f"{name}.in_proj_{part}": rows for part, rows in parts.items()})
            for parts in (wide, narrow)
        )
        self.out_proj = Linear(values, {f"{name}.out_proj": width})
        self.attention, self._number, self._by_head = attention, attention.add_layer(), by_head
        self._head_widths = (*[spec.key_dim] * 2, *[spec.group * spec.value_dim] * 2)
        self._tensors = {
            f"{name}.conv1d.weight": TensorSpec((channels, 1, spec.conv_width)),
            f"{name}.A_log": TensorSpec((heads,)),
            f"{name}.dt_bias": TensorSpec((heads,)),
            f"{name}.norm.weight": TensorSpec((spec.value_dim,)),
        }

    def split(self, group: TensorGroup) -> None:
        """Each rank has some of the key heads, and their state. The narrow product stays whole."""
        self.attention.split(group)
        widths = [sum(self._head_widths)] if self._by_head else self._head_widths
        self.in_proj.keep(*self.attention.runs(*widths))
        self.out_proj.split(group)
        self._group = group

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        return self._tensors

    def own_device_tensors(self) -> Iterable[Tensor]:
        return self._layer[1:]

    def bind(self, context: BuildContext) -> None:
        self._layer = self._read(context)

    def rebind(self, context: BuildContext) -> bool:
        for kept, new in zip(self._layer[1:], self._read(context)[1:], strict=True):
            kept.copy_(new)
        return True

    def cost(self, work: Work, rows: int) -> Cost:
        """A token reads a head's matrix twice and adds to it once. A step must only load it."""
        spec = self.attention.spec
        values = spec.num_value_heads * spec.key_dim * spec.value_dim
        own = Cost(6 * values * work.rows, 4 * values * work.sequences if work.cached else 0)
        inputs = self.in_proj.cost(work, work.rows) + self.rate_proj.cost(work, work.rows)
        return own + inputs + self.out_proj.cost(work, rows)

    def __call__(self, x: Tensor, stream: ResidualStream) -> Tensor:
        heads = self.attention.run(self._project(x), self._layer, stream.plans[self.attention])
        heads = stream.drop_unwanted(heads)
        return self.out_proj(self._group.join(heads) if self._group else heads)

    def _project(self, x: Tensor) -> DeltaInputs:
        wide, narrow = self.in_proj(x), self.rate_proj(x)
        heads, group = self.attention.key_heads, self.attention.spec.group
        if self._by_head:
            parts = wide.unflatten(1, (len(heads), -1)).split(self._head_widths, dim=2)
            rates = narrow.unflatten(1, (-1, 2, group)).transpose(1, 2)
        else:
            blocks = wide.split([len(heads) * width for width in self._head_widths], dim=1)
            parts = tuple(block.unflatten(1, (len(heads), -1)) for block in blocks)
            rates = narrow.unflatten(1, (2, -1, group))
        return DeltaInputs(*parts, *rates[:, :, heads.start : heads.stop].unbind(1))

    def _read(self, context: BuildContext) -> DeltaLayer:
        def cut(tensor: Tensor, *widths: int) -> Tensor:
            return torch.cat([tensor[run.start : run.stop] for run in self.attention.runs(*widths)])

        taps, *rates, gain = (context.weights.load(n, dtype=torch.float32) for n in self._tensors)
        taps = cut(taps[:, 0], *self._head_widths[:3]).T.contiguous()
        log_rate, step_bias = (cut(each, self.attention.spec.group) for each in rates)
        return DeltaLayer(self._number, taps, log_rate, step_bias, gain)
