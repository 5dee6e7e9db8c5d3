"""4-bit integers, eight to a word, with a scale and a zero point for each group of a row."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from deepinfer_core.api import StartupError, TensorSpec, Weight, Weights
from deepinfer_quant.formats.packed import (
    PackedFormat,
    count_groups,
    read_floats,
    require_multiple,
    scales_spec,
)

PER_WORD = 8
# The nibble of a word in which AWQ puts each of eight neighbouring rows.
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
ONE_IN_EACH_NIBBLE = 0x11111111


@dataclass(frozen=True)
class _Int4(PackedFormat):
    group_size: int | None
    """None: a whole row."""

    bits = 4

    def scale_bytes(self, columns: int) -> float:
        return 5 * count_groups(columns, self.group_size)

    def _weight(
        self, name: str, data: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None
    ) -> Weight:
        """`groups` has each column's group, under act-order. The columns are then sorted by it."""
        columns = 2 * data.shape[-1]
        size, order = min(self.group_size or columns, columns), None
        if groups is not None:
            groups, order = groups.sort(stable=True)
            if (groups != torch.arange(columns, device=data.device) // size).any():
                raise StartupError(f"{name}: its g_idx does not make groups of {size} columns")
            data, order = _pack(_nibbles(data)[..., order]), order.int()
        return Weight(data, "int4", scales, group_size=size, zeros=zeros, order=order)

    def _groups_spec(self, columns: int) -> TensorSpec:
        return TensorSpec((columns,), "I32", dummy=_in_order(columns, self.group_size or columns))

    def _by_columns(self, name: str, rows: int, columns: int) -> dict[str, TensorSpec]:
        """The scales and zero points of AWQ and GPTQ, which store a matrix transposed."""
        require_multiple(name, "rows", rows, PER_WORD)
        require_multiple(name, "columns", columns, PER_WORD)
        groups = count_groups(columns, self.group_size)
        return {
            f"{name}.qzeros": TensorSpec((groups, rows // PER_WORD), "I32", dummy=0x77777777),
            f"{name}.scales": scales_spec((groups, rows)),
        }


@dataclass(frozen=True)
class AwqInt4(_Int4):
    """A word holds one column's codes for eight rows."""

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        rows, columns = shape
        codes = TensorSpec((columns, rows // PER_WORD), "I32", bits=4)
        return {f"{name}.qweight": codes, **self._by_columns(name, rows, columns)}

    def read(self, name: str, weights: Weights) -> Weight:
        def unpack(part: str) -> Tensor:
            words: Tensor = _nibbles(weights.load(f"{name}.{part}")).unflatten(1, (-1, PER_WORD))
            return words[..., AWQ_NIBBLES].flatten(1).T

        scales = read_floats(f"{name}.scales", weights).T
        return self._weight(name, _pack(unpack("qweight")), scales, unpack("qzeros"), None)


@dataclass(frozen=True)
class GptqInt4(_Int4):
    """A word holds one row's codes for eight columns."""

    act_order: bool
    zeros_less_one: bool
    """As in the first version of the format."""

    # AutoGPTQ gives every matrix a bias, which is zero unless the model has one.
    redundant = frozenset({"g_idx", "bias"})

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        rows, columns = shape
        tensors = self._by_columns(name, rows, columns)
        tensors[f"{name}.qweight"] = TensorSpec((columns // PER_WORD, rows), "I32", bits=4)
        if self.act_order:
            tensors[f"{name}.g_idx"] = self._groups_spec(columns)
        return tensors

    def read(self, name: str, weights: Weights) -> Weight:
        data = _bytes(weights.load(f"{name}.qweight").T)
        zeros = weights.load(f"{name}.qzeros")
        if self.zeros_less_one:
            # Whole words were subtracted from, so a zero point of 0 has borrowed from the next.
            zeros = zeros + ONE_IN_EACH_NIBBLE
        groups = weights.load(f"{name}.g_idx") if self.act_order else None
        scales = read_floats(f"{name}.scales", weights).T
        return self._weight(name, data, scales, _nibbles(zeros).T, groups)


@dataclass(frozen=True)
class CompressedInt4(_Int4):
    """The `pack-quantized` format of compressed-tensors. It adds 8 to codes and zero points."""

    symmetric: bool
    act_order: bool

    redundant = frozenset({"weight_shape"})

    def tensors(self, name: str, shape: tuple[int, ...]) -> Mapping[str, TensorSpec]:
        *stack, rows, columns = shape
        require_multiple(name, "columns", columns, PER_WORD)
        groups = count_groups(columns, self.group_size)
        tensors = {
            f"{name}.weight_packed": TensorSpec((*stack, rows, columns // PER_WORD), "I32", bits=4),
            f"{name}.weight_scale": scales_spec((*stack, rows, groups)),
        }
        if not self.symmetric:
            zeros = *stack, count_groups(rows, PER_WORD), groups
            tensors[f"{name}.weight_zero_point"] = TensorSpec(zeros, "I32", dummy=0x77777777)
        if self.act_order:
            if stack:
                raise StartupError(f"{name}: act-order is not supported in a stack of experts")
            tensors[f"{name}.weight_g_idx"] = self._groups_spec(columns)
        return tensors

    def read(self, name: str, weights: Weights) -> Weight:
        data, zeros = _bytes(weights.load(f"{name}.weight_packed")), None
        if not self.symmetric:
            zeros = _nibbles(weights.load(f"{name}.weight_zero_point").mT)[..., : data.shape[-2]].mT
        groups = weights.load(f"{name}.weight_g_idx") if self.act_order else None
        return self._weight(name, data, read_floats(f"{name}.weight_scale", weights), zeros, groups)

    def scale_bytes(self, columns: int) -> float:
        return (4 if self.symmetric else 5) * count_groups(columns, self.group_size)


@cache
def _in_order(columns: int, group_size: int) -> tuple[int, ...]:
    return tuple(column // group_size for column in range(columns))


def _bytes(words: Tensor) -> Tensor:
    """Return the bytes along the last axis. Words are little-endian, so low nibbles come first."""
    return words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(words: Tensor) -> Tensor:
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _pack(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)
