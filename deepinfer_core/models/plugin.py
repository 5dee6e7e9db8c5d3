"""The built-in architectures register through the same hook as any others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, Offer, Settings, hookimpl
from deepinfer_core.models.decoder import DecoderArchitecture
from deepinfer_core.models.decoder_config import FAMILIES
from deepinfer_core.models.deepseek_v41 import DeepseekV41


@hookimpl
def deepinfer_model(settings: Settings, config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    for name, family in FAMILIES.items():
        yield Offer(name, partial(DecoderArchitecture, config, family))
    yield Offer("DeepseekV41ForCausalLM", partial(DeepseekV41, config, settings))
