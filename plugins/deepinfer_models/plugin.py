"""Offers each family, and the notations of their chats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from deepinfer_core.api import (
    Architecture,
    KnownModel,
    Notation,
    Offer,
    Settings,
    TiktokenRules,
    hookimpl,
)
from deepinfer_models import kimi_tokenizer as kimi
from deepinfer_models.families import MODEL_TYPES, MULTIMODAL, architecture
from deepinfer_models.notations import notations, reasoning_tags


@hookimpl
def deepinfer_model(settings: Settings, config: Mapping[str, Any]) -> Iterator[Offer[Architecture]]:
    for name in (*MODEL_TYPES, *MULTIMODAL):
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


@hookimpl
def deepinfer_tiktoken_rules(config: Mapping[str, Any]) -> Iterator[Offer[TiktokenRules]]:
    if kimi.TOKENIZER_CLASS in str(config.get("auto_map")):
        yield Offer("kimi", partial(TiktokenRules, kimi.WORDS, kimi.RESERVED_IDS))


@hookimpl
def deepinfer_known_models() -> Iterator[KnownModel]:
    yield KnownModel("Qwen/Qwen3-30B-A3B", 61e9)
    yield KnownModel("Qwen/Qwen3-8B", 16.4e9)
    yield KnownModel("ibm-granite/granite-3.1-1b-a400m-instruct", 2.66e9)
    yield KnownModel("HuggingFaceTB/SmolLM2-360M-Instruct", 724e6)
    yield KnownModel("HuggingFaceTB/SmolLM2-135M-Instruct", 270e6)
