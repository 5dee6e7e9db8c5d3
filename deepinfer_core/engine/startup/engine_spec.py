"""All that is decided about an engine before any weights are read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from deepinfer_core.api import Architecture, ChatFormat, Target, Vocabulary
from deepinfer_core.engine.startup.resolver import Resolver, build_if_offered
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.registry import Choice
from deepinfer_core.text import Tokenizer, load_chat_format


@dataclass(frozen=True)
class EngineSpec:
    """Start-up builds it and `deepinfer plugins` shows it, so the two cannot disagree."""

    resolver: Resolver
    checkpoint: Checkpoint
    architecture: Architecture
    target: Target
    tokenizer: Tokenizer | None
    chat_format: ChatFormat | None
    end_tokens: frozenset[int]
    drafter: Choice
    constraint_engine: Choice | None
    """None if there is no tokenizer to spell the vocabulary."""
    backends: list[Choice]
    cache_store: Choice

    @classmethod
    def choose(cls, resolver: Resolver) -> EngineSpec:
        checkpoint = Checkpoint.of(resolver.settings, resolver.registry.known_models())
        architecture = resolver.architecture(checkpoint.config)
        if not architecture.batch_invariant:
            resolver.rule_out_invariance()
        target = resolver.target(architecture.features, architecture.native_dtype)
        tokenizer, size = Tokenizer.load(checkpoint.tokenizer_folder.path), architecture.vocab_size
        named = checkpoint.end_token_ids | {tokenizer.end_token_id if tokenizer else None}
        end_tokens = frozenset(token for token in named if token is not None and 0 <= token < size)
        vocabulary = tokenizer and Vocabulary(size, partial(tokenizer.spellings, size), end_tokens)
        folder = checkpoint.tokenizer_folder.path
        own_format = None if checkpoint.chat_template else architecture.chat_format(folder)
        chat_format = own_format or load_chat_format(
            folder,
            tokenizer,
            lambda source: build_if_offered(resolver.choose("chat_notation", template=source)),
            template=checkpoint.chat_template,
        )
        return cls(
            resolver,
            checkpoint,
            architecture,
            target,
            tokenizer,
            chat_format,
            end_tokens,
            drafter=resolver.drafter(architecture, checkpoint.config),
            constraint_engine=resolver.constraint_engine(vocabulary) if vocabulary else None,
            backends=resolver.backend_choices(target),
            cache_store=resolver.cache_store(),
        )

    @property
    def on_device(self) -> list[Choice]:
        """The choices whose code runs in a step."""
        return [choice for choice in (*self.backends, self.drafter) if choice.offer]

    @property
    def allows_graphs(self) -> bool:
        capturable = all(choice.offer and choice.offer.capturable for choice in self.on_device)
        settings, platform = self.target.settings, self.target.platform
        return capturable and platform.supports_graphs and not settings.enforce_eager
