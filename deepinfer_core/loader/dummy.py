"""Made-up weights, for measuring a model without its checkpoint.

A tensor repeats a pool of random values, from a place in it that the tensor's name picks. That is
as fast as a copy, and gives the same weights on every device and in every dtype.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from deepinfer_core.api import TensorSpec
from deepinfer_core.loader.shards import FLOATS
from deepinfer_core.loader.weights import TORCH_TYPES, WeightSource

_PERIOD = 1_048_573  # A prime, so that a matrix of any width has this many different rows.
_MAX_TABLE_ELEMENTS = 1 << 30
_DEVIATION = 0.02


class DummyWeights(WeightSource):
    def __init__(
        self, specs: Mapping[str, TensorSpec], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(specs, device, dtype)
        self._pools: dict[tuple[str, torch.device], Tensor] = {}

    def map(self, name: str) -> Tensor:
        spec = self._specs[name]
        dtype = TORCH_TYPES[spec.dtype or "BF16"]
        if math.prod(spec.shape) <= _MAX_TABLE_ELEMENTS:
            table = torch.empty(spec.shape, dtype=dtype, device="cpu")
            self._fill(name, table.view(-1))
            return table
        # No file backs a table that may be larger than memory, so its rows overlap.
        values = torch.empty(sum(spec.shape), dtype=dtype, device="cpu")
        self._fill(name, values)
        return values.as_strided(spec.shape, [1] * len(spec.shape))

    def _fill(self, name: str, out: Tensor) -> None:
        if (given := self._specs[name].dummy) is not None:
            out.copy_(torch.tensor(given, device="cpu"))
            return
        name = self._specs[name].tied_to or name
        key = self._kind(name), out.device
        if key not in self._pools:
            self._pools[key] = _draw(key[0]).to(out.device).repeat(2)
        start = zlib.crc32(name.encode()) % _PERIOD
        period = self._pools[key][start : start + _PERIOD]
        repeats, rest = divmod(len(out), _PERIOD)
        out[: repeats * _PERIOD].view(repeats, _PERIOD).copy_(period)
        out[repeats * _PERIOD :].copy_(period[:rest])

    def _kind(self, name: str) -> str:
        spec = self._specs[name]
        if spec.dtype is None or spec.dtype in FLOATS:
            return "gain" if len(spec.shape) == 1 and "norm" in name else "float"
        if spec.bits == 4:
            return "words" if spec.dtype == "I32" else "bytes"
        if spec.dtype == "F8_E8M0":
            scaled = self._specs.get(name.rpartition(".")[0] + ".weight")
            return "fp4 scale" if scaled and scaled.dtype == "I8" else "fp8 scale"
        return {"F8_E4M3": "fp8", "I8": "fp4"}.get(spec.dtype, "zero")


def _draw(kind: str) -> Tensor:
    """Return a pool. Codes times scales have about the deviation of the unquantised weights."""
    generator = torch.Generator().manual_seed(0)

    def normal(mean: float, deviation: float) -> Tensor:
        return torch.empty(_PERIOD, device="cpu").normal_(mean, deviation, generator=generator)

    def uniform(low: int, high: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        pool = torch.empty(_PERIOD, dtype=dtype, device="cpu")
        return pool.random_(low, high + 1, generator=generator)

    match kind:
        case "float":
            return normal(0, _DEVIATION).bfloat16()
        case "gain":
            return normal(1, _DEVIATION).bfloat16()
        case "fp8":
            return normal(0, 52).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        case "fp8 scale":
            return uniform(127 - 12, 127 - 11)
        case "fp4":
            return uniform(-128, 127, torch.int8)
        case "bytes":
            return uniform(0, 255)
        case "words":
            return uniform(-(1 << 31), (1 << 31) - 1, torch.int32)
        case "fp4 scale":
            return uniform(127 - 8, 127 - 7)
        case _:
            return uniform(0, 0)
