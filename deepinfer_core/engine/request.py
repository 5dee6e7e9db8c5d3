"""A request on the host: its sequences, when they end, and the text that they make."""

from __future__ import annotations

import hashlib
import secrets
from collections import abc

from deepinfer_core.api import Entries, Output, Prompt, Reply, Result, SamplingNeeds, SamplingParams
from deepinfer_core.engine.sequence import Sampling, Sequence
from deepinfer_core.text import TextStream, Tokenizer

# Any JSON reader can hold a drawn seed exactly.
SEED_BITS = 53


class Request:
    def __init__(
        self,
        request_id: int,
        prompt: Prompt,
        params: SamplingParams,
        *,
        stream: bool,
        max_length: int,
        end_tokens: frozenset[int],
        tokenizer: Tokenizer | None,
        resume: abc.Sequence[Output] = (),
        entries: Entries | None = None,
    ) -> None:
        self.id = request_id
        self.resume, self.entries = resume, entries
        self.prompt = prompt
        self.params = params
        self.stream = stream
        self.seed = secrets.randbits(SEED_BITS) if params.seed is None else params.seed
        self.end_tokens = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos and not params.constrained else end_tokens
        )
        length = len(prompt.token_ids)
        self.max_length = min(length + (params.max_tokens or max_length), max_length)
        self.prompt_logprobs: list[dict[int, float] | None] | None = (
            None if params.prompt_logprobs is None else [None] * length
        )
        self.generations = [Generation(self, index, tokenizer) for index in range(params.n)]
        self.unfinished = params.n

    def result(self) -> Result:
        # The hit of a resumed request may reach into its output.
        cached = min(self.generations[0].sequence.cached_tokens or 0, len(self.prompt.token_ids))
        return Result(
            prompt_token_ids=list(self.prompt.token_ids),
            outputs=[generation.output for generation in self.generations],
            prompt_logprobs=self.prompt_logprobs,
            num_cached_tokens=cached,
            seed=self.seed,
        )

    def refusal(self, error: str) -> Result:
        return Result(list(self.prompt.token_ids), seed=self.seed, error=error)


class Generation:
    """Turns one sequence's tokens into an output."""

    def __init__(self, request: Request, index: int, tokenizer: Tokenizer | None) -> None:
        prompt, params = request.prompt, request.params
        stream = _noise_stream(request.seed, index)
        # A constraint's masks hold back the end themselves: they know when nothing else is left.
        banned = frozenset() if params.constrained else request.end_tokens
        self.request = request
        self.sequence = Sequence(
            tokens=list(prompt.token_ids),
            prompt_length=len(prompt.token_ids),
            max_length=request.max_length,
            sampling=Sampling(params, stream, banned, _needs(params)),
            media=prompt.media,
            cache_salt=prompt.cache_salt,
            scores_prompt=index == 0 and params.prompt_logprobs is not None,
        )
        self.output = Output(index, top_logprobs=None if params.logprobs is None else [])
        # Constrained text is left as it was drawn: no space is stripped, and no tag is read.
        context = None if params.constrained else prompt.token_ids
        self._text = TextStream(tokenizer, params.stop, context) if tokenizer else None
        self._parser = (
            prompt.reply_parser() if prompt.reply_parser and not params.constrained else None
        )
        self._reasoning_end = prompt.reasoning_end if params.constrained else None
        self._reasoning = ""
        self._flushed = 0

    def add(self, token_id: int, logprob: float, top: dict[int, float] | None) -> str | None:
        """Append a token, and return the finish reason if it is the last."""
        output, sequence = self.output, self.sequence
        sequence.tokens.append(token_id)
        output.token_ids.append(token_id)
        output.token_logprobs.append(logprob)
        if top is not None and output.top_logprobs is not None:
            output.top_logprobs.append(top)
        if token_id in self.request.end_tokens:
            return "stop"
        may_stop = len(output.token_ids) >= self.request.params.min_tokens
        if self._text is not None and token_id == self._reasoning_end:
            self._reasoning, self._reasoning_end = self._text.take(last=True), None
        elif self._text is not None and self._text.push(token_id, may_stop=may_stop):
            return "stop"
        return "length" if len(sequence.tokens) >= sequence.max_length else None

    def flush(self, finish_reason: str | None) -> Output:
        """Bring the output's text up to date, and return what is new in it."""
        output, last = self.output, finish_reason is not None
        text = "" if self._text is None else self._text.take(last=last)
        if self._parser:
            reply = self._parser.feed(text, last=last)
        elif self._reasoning_end is not None:
            reply = Reply(reasoning=text)
        else:
            reply, self._reasoning = Reply(text, self._reasoning), ""
        output.text += reply.text
        output.tool_calls += reply.tool_calls
        if reply.reasoning:
            output.reasoning = (output.reasoning or "") + reply.reasoning
        calls = finish_reason == "stop" and output.tool_calls
        output.finish_reason = "tool_calls" if calls else finish_reason

        new, self._flushed = slice(self._flushed, None), len(output.token_ids)
        return Output(
            index=output.index,
            text=reply.text,
            reasoning=reply.reasoning or None,
            tool_calls=reply.tool_calls,
            token_ids=output.token_ids[new],
            token_logprobs=output.token_logprobs[new],
            top_logprobs=None if output.top_logprobs is None else output.top_logprobs[new],
            finish_reason=output.finish_reason,
        )


def _noise_stream(seed: int, index: int) -> int:
    digest = hashlib.sha256(f"{seed}/{index}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _needs(params: SamplingParams) -> SamplingNeeds:
    noise = params.temperature > 0
    return SamplingNeeds(
        penalties=bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        ),
        bias=bool(params.logit_bias or params.min_tokens),
        truncation=noise and (params.top_k > 0 or params.top_p < 1 or params.min_p > 0),
        noise=noise,
    )
