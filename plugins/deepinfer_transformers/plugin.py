"""Offers whatever architecture a config.json names, below any other plugin's offer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, Offer, Options, Settings, hookimpl

FIRST, LAST = 1000, -1000


class TransformersOptions(Options):
    always: bool = False
    """Use transformers' definition even for a model that has a native family."""


@hookimpl
def deepinfer_options() -> type[Options]:
    return TransformersOptions


@hookimpl
def deepinfer_model(settings: Settings, config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        return
    always = settings.plugins.options("transformers", TransformersOptions).always
    # The second is asked for if the config names no architecture, or one without a head.
    names = [f"{model_type.replace('_', '')}ForCausalLM"]
    match config.get("architectures"):
        case [str(name), *_]:
            names.insert(0, name.removeprefix("FSDP"))
    for name in names:
        build = partial(_architecture, name, config, settings)
        yield Offer(name, build, priority=FIRST if always else LAST)


def _architecture(name: str, config: Mapping[str, Any], settings: Settings) -> Architecture:
    from deepinfer_transformers.architecture import TransformersArchitecture

    return TransformersArchitecture(name, config, settings)
