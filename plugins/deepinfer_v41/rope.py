"""The two rotary tables: plain for layers with only a window, long for those that look further."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from deepinfer_v41.config import TextConfig

_POSITIONS_AT_ONCE = 1 << 16


class RotaryTables(NamedTuple):
    plain: Tensor
    long: Tensor


def rotary_tables(text: TextConfig, positions: int, device: torch.device) -> RotaryTables:
    plain = _frequencies(text.rope_theta, text.qk_rope_head_dim)
    return RotaryTables(*(_table(f, positions).to(device) for f in (plain, _long(text))))


def _frequencies(base: float, dim: int) -> Tensor:
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    return frequencies


def _long(text: TextConfig) -> Tensor:
    """YaRN slows the pairs that turn seldom, at every position and with no change of magnitude."""
    base, dim, yarn = text.compress_rope_theta, text.qk_rope_head_dim, text.rope_scaling
    frequencies = _frequencies(base, dim)
    if yarn is None:
        return frequencies

    def pair_with(turns: float) -> float:
        wavelength = yarn.original_max_position_embeddings / turns
        return dim / 2 * math.log(wavelength / (2 * math.pi), base)

    low = max(math.floor(pair_with(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_with(yarn.beta_slow)), dim - 1)
    kept = 1 - ((torch.arange(dim // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
    return frequencies / yarn.factor * (1 - kept) + frequencies * kept


def _table(frequencies: Tensor, positions: int) -> Tensor:
    table = frequencies.new_empty(positions, 2 * len(frequencies))
    for index, part in enumerate(table.split(_POSITIONS_AT_ONCE)):
        at = index * _POSITIONS_AT_ONCE + torch.arange(len(part))
        # The model's angles are float32. Their cosines are not, so that all hosts agree on them.
        angles = (at[:, None] * frequencies).double()
        part.copy_(torch.cat([angles.cos(), angles.sin()], dim=1).float())
    return table
