"""Refusing a model that is too large, before it is downloaded."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cache

from deepinfer_core.api import Footprint, KnownModel, Platform, StartupError, TensorSpec
from deepinfer_core.loader.shards import ITEM_BYTES

_LAYER = re.compile(r".*?\.\d+\.")  # A name, up to its first number.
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


def footprint_of(
    specs: Mapping[str, TensorSpec], float_bytes: int, held: Callable[[int], Sized]
) -> Footprint:
    layers: dict[str, list[TensorSpec]] = defaultdict(list)
    for name, spec in specs.items():
        if spec.of_experts:
            layer = _LAYER.match(name)
            layers[layer[0] if layer else ""].append(spec)
    experts = [_device_bytes(layer, float_bytes, held) for layer in layers.values()]
    others = [spec for spec in specs.values() if not spec.of_experts]
    tables = (replace(spec, on_host=False) for spec in others if spec.on_host)
    return Footprint(
        dense=_device_bytes(others, float_bytes, held),
        experts=sum(experts),
        layer=max(experts, default=0),
        tables=_device_bytes(tables, 2, held),
        skipped=_device_bytes((s for s in specs.values() if s.skipped), float_bytes, held),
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
            f"its weights need {size_text(needed)} of memory, and {platform.description} has"
            f" {size_text(memory.free)} free of {size_text(memory.total)}"
        )
    if download > free_disk:
        shortages.append(
            f"its download needs {size_text(download)} of disk, and {size_text(free_disk)} is free"
            " (HF_HOME moves the cache)"
        )
    if not shortages:
        return

    advice = []
    dense = footprint_of(specs, float_bytes, held).dense
    if memory.free < dense < needed:
        advice.append(
            f"Without its routed experts, which can be streamed, it needs {size_text(dense)}"
        )
    halved = _device_bytes(specs.values(), 2, held)
    if halved <= memory.free and download <= free_disk:
        advice.append(f'With dtype="bfloat16" it would fit, in {size_text(halved)}')
    for other in sorted(known, key=lambda other: -other.size):
        size = other.size / 2 * float_bytes
        if size * _HEADROOM <= memory.free and other.size <= free_disk:
            advice.append(f"A model that would fit is {other.name} ({size_text(size)})")
            break
    raise StartupError(". ".join([f"{model} does not fit: {'; '.join(shortages)}", *advice]))


def advice_on_default(model: str, known: Sequence[KnownModel]) -> str:
    """Return what to tell a user who chose no model, and cannot have the default one."""
    weights = "".join(
        f", with {size_text(own.size)} of weights" for own in known if own.name == model
    )
    smallest = min(known, key=lambda other: other.size, default=None)
    example = f", such as {smallest.name}" if smallest else ""
    return f"This is the default model{weights}; choose another with --model{example}"


def size_text(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
