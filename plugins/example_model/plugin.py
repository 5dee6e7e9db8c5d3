"""The entry point. Every `deepinfer` command imports it, so it leaves the layers for later."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, Offer, Settings, hookimpl


@hookimpl
def deepinfer_model(settings: Settings, config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    def build() -> Architecture:
        from deepinfer_core.layers import LayeredArchitecture

        from .model import Olmo2, Olmo2Config

        return LayeredArchitecture(partial(Olmo2, Olmo2Config.read(config, settings)))

    yield Offer("Olmo2ForCausalLM", build)
