"""The matrices of a checkpoint. They alone know a weight's names, format and size."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from deepinfer_core.api import (
    BuildContext,
    Cost,
    MatrixKind,
    Quantization,
    StartupError,
    TensorPart,
    TensorSpec,
    Weight,
    WeightFormat,
    Weights,
    Work,
)
from deepinfer_core.layers.module import Module


@dataclass(frozen=True)
class Plain(WeightFormat):
    """Floats, in `NAME.weight`."""

    stored: str | None = None
    """The type that the checkpoint must have. None: any."""
    tied_to: str | None = None
    """As in `TensorSpec`."""

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        return {f"{name}.weight": TensorSpec(shape, self.stored, tied_to=self.tied_to)}

    def load(self, names: Sequence[str], weights: Weights, dtype: torch.dtype) -> Weight:
        return Weight(weights.load(*(f"{name}.weight" for name in names), dtype=dtype))

    def nbytes(self, rows: int, columns: int, element_bytes: int) -> float:
        return rows * columns * element_bytes


class Matrix(Module):
    """Matrices with one input, joined by rows. `parts` gives the name and the rows of each."""

    quantizable = True
    """False if every checkpoint keeps it plain, whatever its `quantization_config` covers."""
    _runs: Sequence[range] | None = None

    def __init__(
        self,
        columns: int,
        parts: Mapping[str, int],
        format: WeightFormat | None = None,
        kind: MatrixKind = "linear",
    ) -> None:
        self.columns, self.parts, self.rows = columns, parts, sum(parts.values())
        self.format, self.kind = format or Plain(), kind
        self.features = self.format.features

    def names(self) -> Iterable[str]:
        return self.parts

    def quantize(self, quantization: Quantization) -> None:
        (first, format), *others = ((n, quantization(n, self.kind)) for n in self.names())
        if odd := next((name for name, other in others if other != format), None):
            raise StartupError(f"{first} and {odd} are loaded as one, but differ in their format")
        if format and type(self.format) is not Plain:
            raise StartupError(f"{first} has a format of its model's own, and cannot be quantised")
        self.format = format or self.format
        self.features = self.format.features

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        listed = (self.format.tensors(n, (rows, self.columns)) for n, rows in self.parts.items())
        return {name: spec for tensors in listed for name, spec in tensors.items()}

    def read(self, context: BuildContext) -> Weight:
        return self.format.load(list(self.parts), context.weights, context.dtype)

    @property
    def splits(self) -> bool:
        """Whether its rows can be shared out. Scales that span several rows would be cut."""
        return self.kind != "router" and "quantized_weights" not in self.features

    def keep(self, *runs: range) -> None:
        """Have `read_kept` give only these runs of rows, joined."""
        self._runs, self.kept = runs, sum(map(len, runs)) / self.rows

    def read_kept(self, context: BuildContext) -> Weight:
        return self.cut(self.read(context))

    def cut(self, weight: Weight) -> Weight:
        """Every format is cut once it is loaded, when each of its tensors has a line for a row."""
        by_row = {name: tensor for name, tensor in weight.tensors.items() if name != "order"}
        return weight.with_tensors({name: self.cut_rows(rows) for name, rows in by_row.items()})

    def cut_rows(self, rows: Tensor) -> Tensor:
        if self._runs is None:
            return rows
        return torch.cat([rows[run.start : run.stop] for run in self._runs])

    def cost(self, work: Work, rows: int) -> Cost:
        size = self.format.nbytes(self.rows, self.columns, work.element_bytes)
        return Cost(2 * self.rows * self.columns * rows * self.kept, size * self.kept)


class ExpertMatrices(Matrix):
    """A matrix for each expert. In the names of its `parts`, `{}` stands for the expert.

    A checkpoint may instead hold them all in one [experts, rows, columns] tensor, named `stacked`.
    """

    skipped: bool = False

    def __init__(
        self,
        count: int,
        columns: int,
        parts: Mapping[str, int],
        format: WeightFormat | None = None,
        *,
        stacked: str | None = None,
    ) -> None:
        super().__init__(columns, parts, format)
        self.count, self.stacked = count, stacked

    def names(self) -> Iterable[str]:
        return self._names(range(self.count))

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        one = {name: self._marked(spec) for name, spec in super().own_tensors().items()}
        tensors = {n.format(e): _of_expert(s, e) for e in range(self.count) for n, s in one.items()}
        if self.stacked and isinstance(self.format, Plain):
            shape, start = (self.count, self.rows, self.columns), 0
            for name, spec in tensors.items():
                tensors[name] = replace(spec, also=(TensorPart(self.stacked, shape, start),))
                start += spec.shape[0] * self.columns
        return tensors

    def read_experts(self, context: BuildContext, experts: Sequence[int]) -> Weight:
        """Return a stack of these experts alone."""
        names = [self._names([expert]) for expert in experts]
        return self.format.load_stack(names, context.weights, context.dtype)

    def read_biases(self, context: BuildContext, experts: Sequence[int]) -> Tensor | None:
        """Return [experts, rows], if the matrices have biases."""
        return None

    def _marked(self, spec: TensorSpec) -> TensorSpec:
        return replace(spec, of_experts=self.count, skipped=self.skipped)

    def _names(self, experts: Iterable[int]) -> list[str]:
        return [name.format(expert) for expert in experts for name in self.parts]


def _of_expert(spec: TensorSpec, expert: int) -> TensorSpec:
    also = tuple(replace(part, name=part.name.format(expert)) for part in spec.also)
    return replace(spec, also=also) if also else spec


class StackedMatrices(ExpertMatrices):
    """The matrices of all the experts, stored as one [experts, rows, columns] tensor."""

    def __init__(self, name: str, count: int, columns: int, rows: int) -> None:
        super().__init__(count, columns, {name: rows})
        self.name, self.kind = name, "stack"

    def names(self) -> Iterable[str]:
        return [self.name]

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        tensors = self.format.tensors(self.name, (self.count, self.rows, self.columns))
        return {name: self._marked(spec) for name, spec in tensors.items()}

    def read_experts(self, context: BuildContext, experts: Sequence[int]) -> Weight:
        return self.format.load([self.name], self._source(context, experts), context.dtype)

    def _source(self, context: BuildContext, experts: Sequence[int]) -> Weights:
        everyone = list(experts) == list(range(self.count))
        return context.weights if everyone else _SomeExperts(context, list(experts))


class BiasedStack(StackedMatrices):
    """Experts as gpt-oss stores them: `NAME` is [experts, columns, rows], beside `NAME_bias`.

    In the checkpoint, the gate and up rows of a `gated` stack alternate.
    """

    def __init__(
        self, name: str, count: int, columns: int, rows: int, *, gated: bool = False
    ) -> None:
        super().__init__(name, count, columns, rows)
        self.gated = gated
        self.features |= {"expert_biases"}

    def quantize(self, quantization: Quantization) -> None:
        super().quantize(quantization)
        self.features |= {"expert_biases"}
        # Other formats store tensors under a module's name, and this name is a parameter's.
        of_module = any(name.startswith(f"{self.name}.") for name in super().own_tensors())
        if of_module and type(self.format) is not Plain:
            raise StartupError(f"{self.name} can be quantised only by the method mxfp4")

    def own_tensors(self) -> Mapping[str, TensorSpec]:
        count = self.count
        bias = {f"{self.name}_bias": self._marked(TensorSpec((count, self.rows)))}
        if not isinstance(self.format, Plain):
            return {**super().own_tensors(), **bias}
        shape = count, self.columns, self.rows
        return {self.name: self._marked(TensorSpec(shape, transposed=True)), **bias}

    def read_experts(self, context: BuildContext, experts: Sequence[int]) -> Weight:
        if not isinstance(self.format, Plain):
            return super().read_experts(context, experts).map(self._in_order)
        stored = self._source(context, experts).load(self.name, dtype=context.dtype)
        return Weight(self._in_order(stored.mT))

    def read_biases(self, context: BuildContext, experts: Sequence[int]) -> Tensor:
        stored = self._source(context, experts).load(f"{self.name}_bias", dtype=context.dtype)
        return self._in_order(stored)

    def _in_order(self, stack: Tensor) -> Tensor:
        if self.gated:
            stack = stack.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
        return stack.contiguous()


@dataclass(frozen=True)
class _SomeExperts:
    """Reads some rows of stacked tensors. Of a mapping, only what is touched is read."""

    context: BuildContext
    experts: list[int]

    def load(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        return self.map(*names).to(self.context.platform.device, dtype)

    def map(self, name: str) -> Tensor:
        return self.context.weights.map(name)[self.experts]
