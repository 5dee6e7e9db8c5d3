"""Refuses, before it is queued, a request that could never run or whose result is too large."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deepinfer_core.api import Notation, Output, Prompt, RequestError, SamplingParams
from deepinfer_core.api.params import MAX_LOGPROBS
from deepinfer_core.engine.capacity import Capacity
from deepinfer_core.engine.sequence import token_array
from deepinfer_core.text import Encoder, Markup

# Each of a request's sequences holds a copy of the prompt's ids.
MAX_COPIED_TOKENS = 100_000_000
# Without `max_tokens`, an output may end at the limit on log-probabilities, but not this early.
MIN_SCORED_TOKENS = 4_096


@dataclass(frozen=True)
class InputProcessor:
    encoder: Encoder
    end_tokens: frozenset[int]
    vocab_size: int
    capacity: Capacity
    reports_routing: bool = False

    @cached_property
    def markup(self) -> Markup | None:
        """How a chat's reply is read."""
        chat_format = self.encoder.chat_format
        return self._markup(chat_format.notation if chat_format else Notation())

    @cached_property
    def no_markup(self) -> Markup | None:
        """How a raw prompt's continuation is read."""
        return self._markup(Notation())

    def check(self, prompt: Prompt, params: SamplingParams, resume: Sequence[Output]) -> None:
        length, capacity = len(prompt.token_ids), self.capacity
        if length == 0:
            raise RequestError("the prompt is empty")
        if length >= self._longest(params):
            limit = f"max_model_len is {capacity.max_model_len:,}"
            if capacity.max_length > capacity.max_cached_tokens:
                limit = f"the cache holds {capacity.max_length - 1:,} (kv_cache_tokens)"
            raise RequestError(
                f"the prompt is too long: it has {length:,} tokens and needs room for an output, "
                f"and {limit}"
            )
        if length * params.n > MAX_COPIED_TOKENS:
            raise RequestError(
                f"n ({params.n:,}) times the prompt's {length:,} tokens is more than "
                f"{MAX_COPIED_TOKENS:,}; divide the outputs among several requests"
            )
        self.max_length(prompt, params)
        self._check_ids("the prompt", prompt.token_ids)
        self._check_ids("logit_bias", params.logit_bias)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        if params.stop:
            self.encoder.require_tokenizer("a stop string")
        if params.constrained:
            self.encoder.require_tokenizer("structured output")
        if params.return_routed_experts and not self.reports_routing:
            raise RequestError("return_routed_experts needs a model with routed experts")
        if params.return_routed_experts and resume:
            raise RequestError("a resumed request cannot return its routed experts")
        if params.thinking_token_budget is not None:
            self._check_thinking_budget(prompt)
        self._check_resumed(resume, params)

    def max_length(self, prompt: Prompt, params: SamplingParams) -> int:
        """Return the most tokens that the prompt and one output may have together."""
        length = len(prompt.token_ids)
        longest = self._longest(params)
        tokens = min(params.max_tokens or longest, longest - length)
        each = self._listed(params.prompt_logprobs)
        scored = max(0, length - params.prompt_logprobs_from)
        spare = MAX_LOGPROBS - scored * each
        if spare < 0:
            raise RequestError(
                f"prompt_logprobs asks for {each:,} values at each of {scored:,} tokens, "
                f"and the limit is {MAX_LOGPROBS:,} in all"
            )
        each = self._listed(params.logprobs) * params.n
        if each * tokens <= spare:
            return length + tokens
        if params.max_tokens is None and spare // each >= max(MIN_SCORED_TOKENS, params.min_tokens):
            return length + spare // each
        raise RequestError(
            f"logprobs and n ask for {each:,} values at each of up to {tokens:,} tokens, and the "
            f"limit is {MAX_LOGPROBS:,} in all; lower one of them, or max_tokens"
        )

    def _markup(self, notation: Notation) -> Markup | None:
        return Markup(self.encoder.tokenizer, notation) if self.encoder.tokenizer else None

    def _longest(self, params: SamplingParams) -> int:
        """A request that only scores may fill the context, since its one output is never run."""
        capacity = self.capacity
        only_scores = params.prompt_logprobs is not None and params.max_tokens == 1
        return min(capacity.max_model_len + only_scores, capacity.max_cached_tokens + 1)

    def _listed(self, count: int | None) -> int:
        return self.vocab_size if count == -1 else min(count or 0, self.vocab_size)

    def _check_thinking_budget(self, prompt: Prompt) -> None:
        if prompt.reply is None:
            raise RequestError("thinking_token_budget needs a chat: a raw prompt has no reasoning")
        markup = self.markup
        if markup and markup.reasoning_closer and markup.reasoning_end is None:
            raise RequestError(
                "thinking_token_budget cannot be enforced: the tokenizer has no token for "
                f"{markup.reasoning_closer!r}"
            )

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

    def _check_ids(self, where: str, token_ids: Collection[int]) -> None:
        with suppress(OverflowError):
            if len(token_ids) == 0 or np.asarray(token_array(token_ids)).max() < self.vocab_size:
                return
        stray = min(token_ids) if min(token_ids) < 0 else max(token_ids)
        raise RequestError(
            f"{where} has token id {stray}, outside the vocabulary (0 to {self.vocab_size - 1})"
        )
