"""Offers DeepSeek-V4.1."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, KnownModel, Offer, Settings, hookimpl
from deepinfer_v41.settings import DEFAULT_MODEL, V41Settings


@hookimpl
def deepinfer_settings() -> type[Settings]:
    return V41Settings


@hookimpl
def deepinfer_known_models() -> Iterator[KnownModel]:
    yield KnownModel(DEFAULT_MODEL, 510.3e9)


@hookimpl
def deepinfer_model(settings: Settings, config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    from deepinfer_v41.architecture import DeepseekV41

    yield Offer("DeepseekV41ForCausalLM", partial(DeepseekV41, config, settings))
