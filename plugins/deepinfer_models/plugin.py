"""Offers each family."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, Offer, hookimpl


@hookimpl
def deepinfer_model(config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    from deepinfer_models.decoder import DecoderArchitecture
    from deepinfer_models.decoder_config import FAMILIES

    for name, family in FAMILIES.items():
        yield Offer(name, partial(DecoderArchitecture, config, family))
