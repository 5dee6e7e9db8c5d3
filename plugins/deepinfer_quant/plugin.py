"""Offers the methods of quantisation, under the names that their makers write in config.json."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from deepinfer_core.api import Offer, Quantization, hookimpl

METHODS = {
    "awq": "awq:Awq",
    "compressed-tensors": "compressed_tensors:CompressedTensors",
    "fp8": "fp8:Fp8Method",
    "gptq": "gptq:Gptq",
    "modelopt": "modelopt:ModelOpt",
    "mxfp4": "mxfp4:Mxfp4Method",
}


@hookimpl
def deepinfer_weight_format(config: Mapping[str, Any]) -> Iterator[Offer[Quantization]]:
    if described := config.get("quantization_config"):
        for name in METHODS:
            yield Offer(name, partial(_read, name, described))
    else:
        yield Offer("fp8", lambda: resolve_name("deepinfer_quant.methods.fp8:quantize_on_load"))


def _read(method: str, described: Mapping[str, Any]) -> Quantization:
    quantization: Quantization = resolve_name(f"deepinfer_quant.methods.{METHODS[method]}").read(
        method, described
    )
    return quantization
