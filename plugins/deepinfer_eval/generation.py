"""From a task's `generation_kwargs` to sampling parameters, and from an output to its answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from pydantic import ValidationError

from deepinfer_core.api import RequestError, SamplingParams
from deepinfer_core.api.record import explain

DEFAULT_MAX_TOKENS = 256  # As in lm-eval's own backends.
RENAMED = {"max_gen_toks": "max_tokens", "min_new_tokens": "min_tokens"}
# Tasks spell out these defaults of other backends. Any other value is refused as an unknown key.
AS_ALWAYS = {"num_beams": 1, "num_return_sequences": 1, "skip_special_tokens": True}


@dataclass(frozen=True)
class Generation:
    params: SamplingParams
    until: list[str]
    think_end_token: str | None

    @classmethod
    def of(cls, asked: Mapping[str, Any], seed: int, think_end_token: str | None) -> Generation:
        given = normalize_gen_kwargs(dict(asked), DEFAULT_MAX_TOKENS)
        until = [text for text in given.pop("until") if text]
        samples = given.pop("do_sample")
        values = {
            RENAMED.get(key, key): value
            for key, value in given.items()
            if (key, value) not in AS_ALWAYS.items()
        }
        # Reasoning may hold a stop string, which is then looked for only in the answer.
        defaults = {"temperature": float(samples), "stop": () if think_end_token else until}
        try:
            params = SamplingParams(**{"seed": seed, **defaults, **values})
        except ValidationError as error:
            raise RequestError(explain(error, under="generation_kwargs")) from None
        return cls(params, until, think_end_token)

    def room_for_prompt(self, max_length: int) -> int:
        assert self.params.max_tokens
        if self.params.max_tokens >= max_length:
            raise RequestError(
                f"max_gen_toks is {self.params.max_tokens:,}, "
                f"which leaves no room for a prompt in {max_length:,} tokens"
            )
        return max_length - self.params.max_tokens

    def answer(self, text: str) -> str:
        return str(postprocess_generated_text(text, self.until, self.think_end_token))
