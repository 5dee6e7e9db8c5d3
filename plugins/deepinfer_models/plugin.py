"""Offers each family."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, Offer, Settings, hookimpl
from deepinfer_models.families import MODEL_TYPES, architecture


@hookimpl
def deepinfer_model(settings: Settings, config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    for name in MODEL_TYPES:
        yield Offer(name, partial(architecture, name, config, settings))
