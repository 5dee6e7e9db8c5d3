"""What the server's processes know of the model, without having it."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from deepinfer_core.api import PromptCodec, RequestError
from deepinfer_core.api.openai import Responder
from deepinfer_serve.errors import Refusal


@dataclass(frozen=True)
class ServedModel:
    name: str
    max_model_len: int
    vocabulary: list[bytes]
    pickled_encoder: bytes | None = None
    """From this server's own engine. A router has none."""

    @cached_property
    def responder(self) -> Responder:
        return Responder(self.name, self.vocabulary.__getitem__)

    @cached_property
    def encoder(self) -> PromptCodec:
        """Only a helper process loads it."""
        assert self.pickled_encoder
        return cast(PromptCodec, pickle.loads(self.pickled_encoder))

    def check_name(self, name: object) -> None:
        if name not in (None, self.name):
            raise Refusal(404, f"this server has only the model {self.name!r}")

    def check_length(self, prompt_tokens: int) -> None:
        """The engine checks this too, but even to pass it such a prompt would hold up others."""
        if prompt_tokens > self.max_model_len:
            raise RequestError(
                f"the prompt is too long: it has {prompt_tokens:,} tokens, "
                f"and max_model_len is {self.max_model_len:,}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return ServedModel, (self.name, self.max_model_len, self.vocabulary, self.pickled_encoder)
