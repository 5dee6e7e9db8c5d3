"""The built-in architectures register through the same hook as any others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, Offer, hookimpl
from deepinfer_core.models.decoder import DecoderArchitecture
from deepinfer_core.models.decoder_config import FAMILIES


@hookimpl
def deepinfer_model(config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    for name, family in FAMILIES.items():
        yield Offer(name, partial(DecoderArchitecture, config, family))
