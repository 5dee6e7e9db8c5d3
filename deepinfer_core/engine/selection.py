"""Chooses the platform, the architecture and the backends that some settings call for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch

from deepinfer_core.api import (
    Architecture,
    Backends,
    Platform,
    Ranks,
    Settings,
    SettingsError,
    StartupError,
    Target,
)
from deepinfer_core.models.checkpoint import Checkpoint
from deepinfer_core.registry import Choice, Registry


class Selection:
    """Takes the choices in the order in which each depends on the last, and keeps the reasons."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.registry = Registry(settings.plugins)
        self.choices: list[Choice] = []
        self.ranks: Ranks | None = None
        self.draft_checkpoints: list[Checkpoint] = []
        named = None if settings.accelerator == "auto" else settings.accelerator
        self.platform: Platform = build(self.choose("platform", name=named, settings=settings))

    def choose(self, kind: str, **arguments: Any) -> Choice:
        self.choices.append(self.registry.choose(kind, **arguments))
        return self.choices[-1]

    def architecture(self, config: Mapping[str, Any]) -> Architecture:
        choice = self._choose_model(self.settings, config)
        self.choices.append(replace(choice, passed_over={}))
        architecture: Architecture = build(choice)
        return architecture

    def _choose_model(self, settings: Settings, config: Mapping[str, Any]) -> Choice:
        names = config.get("architectures")
        if not (isinstance(names, list) and names and isinstance(names[0], str)):
            raise StartupError('config.json names no architecture under "architectures"')
        return self.registry.choose(
            "model",
            name=names[0],
            settings=settings,
            config=config,
            find_model=lambda *other: build(self._choose_model(*other)),
        )

    def drafter(self, architecture: Architecture, config: Mapping[str, Any]) -> Choice:
        def read_config(name: str) -> Mapping[str, Any]:
            self.draft_checkpoints.append(Checkpoint.open(name))
            return self.draft_checkpoints[-1].config

        return self.choose(
            "drafter",
            settings=self.settings,
            architecture=architecture,
            config=config,
            read_config=read_config,
        )

    def cache_store(self) -> Choice:
        choice = self.choose("cache_store", settings=self.settings)
        if choice.offer and not self.settings.enable_prefix_caching:
            raise SettingsError("a cache store needs enable_prefix_caching")
        return choice

    def target(self, features: frozenset[str], native_dtype: str | None = None) -> Target:
        dtype: str = self.settings.dtype
        if dtype == "auto":
            dtype = native_dtype or self.platform.default_dtype
        return Target(self.settings, self.platform, getattr(torch, dtype), features, self.ranks)

    def backend_choices(self, target: Target) -> list[Choice]:
        return [
            self.choose(
                kind.name,
                name=getattr(self.settings.backends, kind.name),
                invariant=self.settings.batch_invariant,
                target=target,
            )
            for kind in fields(Backends)
        ]


def build(choice: Choice) -> Any:
    if choice.offer is None:
        raise StartupError(f"no {choice.kind} can be used here ({choice.reasons})")
    try:
        return choice.offer.build()
    except StartupError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise StartupError(f"{choice.kind} {choice.chosen!r} failed to start: {cause}") from error


def build_backends(choices: list[Choice]) -> Backends:
    return Backends(**{choice.kind: build(choice) for choice in choices})
