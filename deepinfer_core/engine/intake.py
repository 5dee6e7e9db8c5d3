"""Turns what a user sent into a prompt, and refuses what could never run."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deepinfer_core.api import ChatFormat, Message, Output, Prompt, RequestError, SamplingParams
from deepinfer_core.engine.scheduler import Capacity
from deepinfer_core.text import Tokenizer

# Longer text cannot fit however it is tokenised, so it is refused without the work.
MAX_CHARACTERS_PER_TOKEN = 256
# Each takes about 100 bytes of the result, so more could end the whole job for want of memory.
MAX_PROMPT_LOGPROBS = 50_000_000


@dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer | None
    chat_format: ChatFormat | None
    end_tokens: frozenset[int]
    vocab_size: int
    capacity: Capacity

    def encode(self, prompt: str | Sequence[int]) -> Prompt:
        if isinstance(prompt, str):
            if len(prompt) > MAX_CHARACTERS_PER_TOKEN * self.capacity.max_model_len:
                raise RequestError(
                    f"the prompt's {len(prompt):,} characters cannot fit in max_model_len "
                    f"({self.capacity.max_model_len:,} tokens)"
                )
            return Prompt(self._require_tokenizer("a text prompt").encode(prompt))
        try:
            if not isinstance(prompt, bytes | bytearray | Mapping):
                return Prompt(array("q", prompt).tolist())
        except (TypeError, OverflowError):
            pass
        raise RequestError("a prompt must be text or a list of token ids")

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        options: Mapping[str, Any] | None,
    ) -> Prompt:
        if self.chat_format is None:
            raise RequestError("the model has no chat template; send a plain prompt instead")
        return self.chat_format.encode(messages, tools=tools, options=options)

    def check(self, prompt: Prompt, params: SamplingParams, resume: Sequence[Output]) -> None:
        length, capacity = len(prompt.token_ids), self.capacity
        if length == 0:
            raise RequestError("the prompt is empty")
        if length >= capacity.max_length:
            limit = f"max_model_len is {capacity.max_model_len:,}"
            if capacity.max_length > capacity.num_pages * capacity.page_size:
                limit = f"the cache holds {capacity.max_length - 1:,} (kv_cache_tokens)"
            raise RequestError(
                f"the prompt is too long: it has {length:,} tokens and needs room for an output, "
                f"and {limit}"
            )
        asked = params.prompt_logprobs or 0
        each = asked if 0 <= asked < self.vocab_size else self.vocab_size
        if length * each > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"prompt_logprobs asks for {each:,} values at each of {length:,} tokens, "
                f"and the limit is {MAX_PROMPT_LOGPROBS:,} in all"
            )
        self._check_ids("the prompt", prompt.token_ids)
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        if params.stop:
            self._require_tokenizer("a stop string")
        if params.constrained:
            self._require_tokenizer("structured output")
        self._check_resumed(resume, params)

    def _check_resumed(self, outputs: Sequence[Output], params: SamplingParams) -> None:
        if outputs and (params.seed is None or params.prompt_logprobs is not None):
            raise RequestError("a resumed request needs its seed, and cannot score its prompt")
        indices = {output.index for output in outputs if 0 <= output.index < params.n}
        if len(indices) < len(outputs):
            raise RequestError(f"each resumed output needs an index of its own, below {params.n}")
        for output in outputs:
            self._check_ids("a resumed output", output.token_ids)
            tops = output.token_ids if params.logprobs is None else output.top_logprobs or ()
            if not len(output.token_ids) == len(output.token_logprobs) == len(tops):
                raise RequestError("a resumed output needs the log-probabilities of each token")

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{purpose} needs a tokenizer, and the model has no tokenizer.json")
        return self.tokenizer

    def _check_ids(self, where: str, token_ids: Collection[int]) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                raise RequestError(
                    f"{where} has token id {token_id}, outside the vocabulary "
                    f"(0 to {self.vocab_size - 1})"
                )
