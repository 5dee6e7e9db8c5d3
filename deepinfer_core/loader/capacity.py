"""Refusing a model that is too large, before it is downloaded."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import cache

from deepinfer_core.api import KnownModel, Platform, StartupError, TensorSpec
from deepinfer_core.loader.shards import ITEM_BYTES

_HEADROOM = 1.25  # A suggestion must leave room for a cache.

# float32 dequantises: an FP8 byte becomes one float, and a byte of two FP4 values becomes two.
_DEQUANTISED_BYTES = {"F8_E4M3": 4, "I8": 8}


def _device_bytes(
    specs: Iterable[TensorSpec], float_bytes: int, held: Callable[[int], Sized]
) -> float:
    widths = ITEM_BYTES | _DEQUANTISED_BYTES if float_bytes == 4 else ITEM_BYTES
    share = cache(lambda experts: len(held(experts)) / experts if experts else 1)

    def element_bytes(spec: TensorSpec) -> float:
        if spec.bits is None:
            return widths[spec.dtype] if spec.dtype else float_bytes
        values = 8 * ITEM_BYTES[spec.dtype] / spec.bits if spec.dtype else 1
        return values * (4 if float_bytes == 4 else spec.bits / 8)

    return sum(
        math.prod(spec.shape) * element_bytes(spec) * share(spec.of_experts) * spec.kept
        for spec in specs
        if not (spec.on_host or spec.tied_to)
    )


def check_capacity(
    model: str,
    specs: Mapping[str, TensorSpec],
    *,
    platform: Platform,
    float_bytes: int,
    download: int,
    free_disk: int,
    held: Callable[[int], Sized] = range,
    known: Sequence[KnownModel] = (),
) -> None:
    """Raise unless the weights fit the device, and the `download` bytes fit the disk.

    `held` is `Dispatch.held`. The error suggests the largest of the `known` models that would fit.
    """
    needed, memory = _device_bytes(specs.values(), float_bytes, held), platform.memory()
    shortages = []
    if needed > memory.free:
        shortages.append(
            f"its weights need {_size(needed)} of memory, and {platform.description} has"
            f" {_size(memory.free)} free of {_size(memory.total)}"
        )
    if download > free_disk:
        shortages.append(
            f"its download needs {_size(download)} of disk, and {_size(free_disk)} is free"
            " (HF_HOME moves the cache)"
        )
    if not shortages:
        return

    advice = []
    halved = _device_bytes(specs.values(), 2, held)
    if halved <= memory.free and download <= free_disk:
        advice.append(f'With dtype="bfloat16" it would fit, in {_size(halved)}')
    for other in sorted(known, key=lambda other: -other.size):
        size = other.size / 2 * float_bytes
        if size * _HEADROOM <= memory.free and other.size <= free_disk:
            advice.append(f"A model that would fit is {other.name} ({_size(size)})")
            break
    raise StartupError(". ".join([f"{model} does not fit: {'; '.join(shortages)}", *advice]))


def advice_on_default(model: str, known: Sequence[KnownModel]) -> str:
    """Return what to tell a user who chose no model, and cannot have the default one."""
    weights = "".join(f", with {_size(own.size)} of weights" for own in known if own.name == model)
    smallest = min(known, key=lambda other: other.size, default=None)
    example = f", such as {smallest.name}" if smallest else ""
    return f"This is the default model{weights}; choose another with --model{example}"


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
