"""Offers each family, and the notations of their chats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import Architecture, Notation, Offer, Settings, hookimpl
from deepinfer_models.families import MODEL_TYPES, architecture
from deepinfer_models.notations import notations, reasoning_tags


@hookimpl
def deepinfer_model(settings: Settings, config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    for name in MODEL_TYPES:
        yield Offer(name, partial(architecture, name, config, settings))


@hookimpl
def deepinfer_chat_notation(template: str) -> Iterator[Offer[Notation]]:
    for name, (notation, used) in notations(template).items():
        yield Offer(
            name,
            partial(notation, reasoning_tags(template)),
            priority=1 if notation.call_openers else 0,
            unsupported=None if used else "the chat template does not have it",
        )
