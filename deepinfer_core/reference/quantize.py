"""FP8 and FP4 with a scale for each short run of channels. `LayerOps.quantize` defines them."""

from __future__ import annotations

from functools import cache
from typing import Literal

import torch
from torch import Tensor

from deepinfer_core.api import Weight

Format = Literal["fp8", "fp4", "fp4_e4m3"]

RUN: dict[Format, int] = {"fp8": 32, "fp4": 32, "fp4_e4m3": 16}
"""How many channels share a scale."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def quantize(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of the last axis, as bytes."""
    runs = x.float().unflatten(-1, (-1, RUN[format]))
    peak = runs.abs().amax(-1)
    if format == "fp8":
        scales = _fp8_scales(peak)
    elif format == "fp4":
        scales = _e8m0_above(peak.clamp(min=6 * 2.0**-126) * (1 / 6))
    else:
        # A GPU would turn a division by a Python number into a product, which rounds otherwise.
        scales = _e4m3(peak.clamp(min=6 * 2.0**-9) / torch.full_like(peak, 6))
    scaled = (runs / _scale_values(scales, format)[..., None]).flatten(-2)
    return _e4m3(scaled) if format == "fp8" else _e2m1_pairs(scaled), scales


def dequantize(codes: Tensor, scales: Tensor, format: Format) -> Tensor:
    """Return the values as float32. They are exact in bfloat16 too."""
    values = _decode(codes, "e4m3") if format == "fp8" else _decode(codes, "e2m1").flatten(-2)
    runs = values.unflatten(-1, (-1, RUN[format]))
    return torch.flatten(runs * _scale_values(scales, format)[..., None], -2)


def round_to(x: Tensor, format: Format) -> Tensor:
    return dequantize(*quantize(x, format), format).to(x.dtype)


def round_rows(x: Tensor) -> Tensor:
    """Return the float32 values of fp8 with one scale for each row."""
    scales = _decode(_fp8_scales(x.abs().amax(-1, keepdim=True).float()), "e8m0")
    return _decode(_e4m3(x / scales), "e4m3") * scales


def weight_values(weight: Weight) -> Tensor:
    """Return a matrix, or a stack of them, as float32."""
    if weight.format == "plain":
        return weight.data.float()
    if weight.format not in ("fp8", "fp4"):
        return _unpack(weight)
    return dequantize(weight.data, weight.run_scales(), weight.format)


def _unpack(weight: Weight) -> Tensor:
    def by_column(groups: Tensor) -> Tensor:
        return groups.repeat_interleave(weight.group_size, -1)[..., : weight.shape[1]]

    values = _decode(weight.data, weight.format).view(*weight.data.shape[:-1], -1)
    if weight.format == "int4":
        values -= 8 if weight.zeros is None else by_column(weight.zeros)
    if (scales := weight.scales) is not None:
        values *= by_column(_decode(scales, "e4m3") if scales.dtype == torch.uint8 else scales)
    if weight.row_scales is not None:
        values *= weight.row_scales[..., None]
    if weight.order is not None:
        values = values.gather(-1, weight.order.argsort()[..., None, :].expand_as(values))
    return values


def _fp8_scales(peak: Tensor) -> Tensor:
    return _e8m0_above(peak.clamp(min=1e-4) * (1 / 448))


def _e8m0_above(x: Tensor) -> Tensor:
    """The exponent's bits, plus one if any bit of the fraction is set. A logarithm would round."""
    return ((x.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)


def _e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _e2m1_pairs(x: Tensor) -> Tensor:
    size = x.abs()
    # The steps are 1/2 up to 2, then 1 up to 4, then 2. `round` sends a tie to the even code.
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4))
    code = code.round().clamp(max=7).to(torch.uint8) | (x.signbit().to(torch.uint8) << 3)
    return code[..., 0::2] | (code[..., 1::2] << 4)


def _scale_values(scales: Tensor, format: Format) -> Tensor:
    return _decode(scales, "e4m3" if format == "fp4_e4m3" else "e8m0")


def _decode(data: Tensor, kind: str) -> Tensor:
    table = _byte_values(kind, data.device)
    return table.index_select(0, data.flatten().int()).view(*data.shape, *table.shape[1:])


@cache
def _byte_values(kind: str, device: torch.device) -> Tensor:
    byte = torch.arange(256)
    if kind == "int4":
        return torch.stack([byte % 16, byte // 16], -1).float().to(device)
    if kind == "e2m1":
        nibble = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
        return torch.stack([nibble[byte % 16], nibble[byte // 16]], -1).to(device)
    dtype = torch.float8_e4m3fn if kind == "e4m3" else torch.float8_e8m0fnu
    return byte.to(torch.uint8).view(dtype).float().to(device)
