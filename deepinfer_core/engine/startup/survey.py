"""Says what start-up would choose, for the commands that show or check it."""

from __future__ import annotations

from dataclasses import dataclass

from deepinfer_core.api import Platform, Settings, Vocabulary
from deepinfer_core.engine.startup.engine_spec import EngineSpec
from deepinfer_core.engine.startup.resolver import Resolver
from deepinfer_core.registry import Choice, PluginStatus

ORDINARY_FEATURES = frozenset({"dense_attention", "experts"})
BYTE_VOCABULARY = Vocabulary(256, lambda: [bytes([byte]) for byte in range(256)], frozenset())


@dataclass(frozen=True)
class Survey:
    plugins: list[PluginStatus]
    choices: list[Choice]
    spec: EngineSpec | None
    """None without a model."""


def survey(settings: Settings, *, with_model: bool, ranks: int = 1) -> Survey:
    """Say what `start_engine` would choose, without loading any weights."""
    resolver, spec = Resolver(settings), None
    if with_model:
        spec = EngineSpec.choose(resolver, ranks=ranks)
    else:
        resolver.constraint_engine(BYTE_VOCABULARY)
        resolver.backend_choices(resolver.target(ORDINARY_FEATURES))
        resolver.cache_store()
    return Survey(resolver.registry.plugins, resolver.choices, spec)


def identify(settings: Settings) -> tuple[Platform, list[PluginStatus]]:
    resolver = Resolver(settings)
    return resolver.platform, resolver.registry.plugins
