"""A request on the host: its sequences, when they end, and the text that they make."""

from __future__ import annotations

import copy
import hashlib
import secrets
from array import array
from collections import abc
from dataclasses import replace

from deepinfer_core.api import Entries, Output, Prompt, Result, SamplingNeeds, SamplingParams
from deepinfer_core.engine.input_processor import InputProcessor
from deepinfer_core.engine.routed_experts import RouteLog
from deepinfer_core.engine.sequence import Sampling, Sequence, token_array
from deepinfer_core.text import ChannelParser, Part, Reply, ReplyParser, StopStrings

# Any JSON reader can hold a drawn seed exactly.
SEED_BITS = 53
# Up to so many outputs of a request without an owner start together, like a rollout's. Making
# them stand aside for the next request would fill the cache with prompts instead of siblings.
FEW_OUTPUTS = 64


class RequestState:
    def __init__(
        self,
        request_id: int,
        prompt: Prompt,
        params: SamplingParams,
        inputs: InputProcessor,
        *,
        stream: bool,
        resume: abc.Sequence[Output] = (),
        entries: Entries | None = None,
        owner: str | None = None,
    ) -> None:
        self.id, self.owner = request_id, owner
        self.resume, self.entries = resume, entries
        self.prompt = prompt = _as_constrained(prompt, params, inputs)
        self.params = params
        self.stream = stream
        self.seed = secrets.randbits(SEED_BITS) if params.seed is None else params.seed
        self.markup = inputs.no_markup if prompt.reply is None else inputs.markup
        self.verbatim = params.constrained
        self.constrained = self.verbatim or (prompt.reply is not None and prompt.reply.enforced)
        """A grammar governs the answer: the request's own, or that of its tool calls."""
        self.end_tokens = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos and not self.constrained else inputs.end_tokens
        )
        self.stops: StopStrings | None = None
        self.stop_tags: dict[str, str] = {}
        if self.markup and params.stop:
            self.stops = StopStrings(params.stop, self.markup.special_tokens_in(params.stop))
            if prompt.reply:
                self.stop_tags = self.markup.stop_tags(params.stop, prompt.reply)
        self.max_length = inputs.max_length(prompt, params)
        self.prompt_logprobs: list[dict[int, float] | None] | None = (
            None if params.prompt_logprobs is None else [None] * len(prompt.token_ids)
        )
        self.routes = RouteLog(len(prompt.token_ids)) if params.return_routed_experts else None
        tokens, needs = token_array(prompt.token_ids), _needs(params)
        self.generations = [Generation(self, index, tokens[:], needs) for index in range(params.n)]
        self.unfinished = params.n

    @property
    def needs_scoring(self) -> bool:
        """Whether log-probabilities or routed experts of the prompt are still to come."""
        lacks_routes = self.routes is not None and not self.routes.has_prompt
        return lacks_routes or None in (self.prompt_logprobs or ())[self.params.first_scored :]

    def parser(self, *, streams: bool = False) -> ReplyParser | None:
        """Return a parser at the start of an output, unless the model has no tokenizer."""
        if self.markup is None:
            return None
        return (ChannelParser if self.markup.notation.channels else ReplyParser)(
            self.markup,
            self.prompt,
            constrained=self.constrained,
            verbatim=self.verbatim,
            streams=streams,
        )

    def result(self) -> Result:
        if self.routes:
            for generation in self.generations:  # One may have ended before the prompt was scored.
                self.routes.join(generation.output)
        # The hit of a resumed request may reach into its output.
        cached = min(self.generations[0].sequence.cached_tokens or 0, len(self.prompt.token_ids))
        return Result(
            prompt_token_ids=list(self.prompt.token_ids),
            outputs=[generation.output for generation in self.generations],
            prompt_logprobs=self.prompt_logprobs,
            num_cached_tokens=cached,
            seed=self.seed,
            prompt_offsets=None if self.prompt.offsets is None else list(self.prompt.offsets),
        )

    def refusal(self, error: str) -> Result:
        return Result(list(self.prompt.token_ids), seed=self.seed, error=error)


class Generation:
    """Turns one sequence's tokens into an output.

    Tokens are read only when their text is needed: one by one for a stream or for stop strings,
    and otherwise all at once, at the end.
    """

    def __init__(
        self, request: RequestState, index: int, tokens: array[int], needs: SamplingNeeds
    ) -> None:
        prompt, params = request.prompt, request.params
        stream = _noise_stream(request.seed, index)
        # A constraint's masks hold back the end themselves: they know when nothing else is left.
        banned = frozenset() if request.constrained else request.end_tokens
        self.request = request
        self.sequence = Sequence(
            tokens=tokens,
            prompt_length=len(tokens),
            max_length=request.max_length,
            sampling=Sampling(params, stream, banned, needs),
            media=prompt.media,
            owner=request.owner or (request.id if params.n > FEW_OUTPUTS else object()),
            cache_salt=prompt.cache_salt,
            streams=request.stream,
            scores_prompt=index == 0 and request.needs_scoring,
        )
        self.output = Output(index, top_logprobs=None if params.logprobs is None else [])
        """Its text and reasoning are filled in when it ends."""
        # `Output` has a `__getattr__`, which makes each of its fields slow to reach.
        self._token_ids, self._logprobs = self.output.token_ids, self.output.token_logprobs
        self._tops = self.output.top_logprobs
        self._end_tokens = request.end_tokens
        self._parser = request.parser(streams=request.stream)
        self._stops = request.stops and copy.copy(request.stops)
        self._unreported = Reply()
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._parsed = self._reported = 0

    def add(self, token_id: int, logprob: float, top: dict[int, float] | None) -> str | None:
        """Append a token, and return the finish reason if it is the last."""
        tokens = self.sequence.tokens
        tokens.append(token_id)
        self._token_ids.append(token_id)
        self._logprobs.append(logprob)
        if top is not None and self._tops is not None:
            self._tops.append(top)
        if token_id in self._end_tokens:
            return "stop"
        if self._stops is not None:
            self._unreported.extend(self._parse(None))
            if self._stops.found is not None:
                return "stop"
        return "length" if len(tokens) >= self.sequence.max_length else None

    def flush(self, finish_reason: str | None) -> Output:
        """Return what is new in the output. A finish reason completes it."""
        output = self.output
        if self._stops is None:
            reply = self._parse(finish_reason)
        else:
            reply, self._unreported = self._unreported, Reply()
            if finish_reason and self._stops.found is None:
                reply.extend(self._parse(finish_reason))
        self._texts.append(reply.text)
        if reply.reasoning:
            self._thoughts.append(reply.reasoning)
        output.tool_calls += reply.tool_calls
        output.num_reasoning_tokens += reply.reasoning_tokens
        if finish_reason:
            self._finish(finish_reason)

        start, self._reported = self._reported, len(output.token_ids)
        return Output(
            output.index,
            reply.text,
            reply.reasoning or None,
            reply.tool_calls,
            output.token_ids[start:],
            output.token_logprobs[start:],
            None if output.top_logprobs is None else output.top_logprobs[start:],
            output.finish_reason,
            output.stop_reason,
            reply.reasoning_tokens,
            output.routed_experts,
            reply.tool_call_deltas,
        )

    def _parse(self, finish_reason: str | None) -> Reply:
        """Return what the tokens that are still unread add, up to any stop string in the answer."""
        parser, stops, drawn = self._parser, self._stops, self.output.token_ids
        if parser is None:
            return Reply()
        token_ids, self._parsed = drawn[self._parsed :], len(drawn)
        ended = token_ids and token_ids[-1] in self._end_tokens
        feed = parser.feed_to_end_token if ended else parser.feed
        if stops is None:
            return feed(token_ids, finish_reason)

        may_stop = len(drawn) >= self.request.params.min_tokens
        parser.stop_tags = self.request.stop_tags if may_stop else ()
        ghost = stops.ghosts.get(token_ids[-1], "") if token_ids else ""
        if may_stop and ghost in stops:  # Such a token ends a turn, in whichever part.
            finish_reason = "stop"
        reply = feed(token_ids, finish_reason)
        if ghost and (finish_reason or parser.part in (Part.OPENING, Part.ANSWER)):
            reply.text += ghost
        last = bool(finish_reason or parser.stopped_at)
        if reply.text or last:
            reply.text = stops.feed(reply.text, may_stop=may_stop, last=last)
        if parser.stopped_at and stops.found is None:
            stops.found = self.request.stop_tags[parser.stopped_at]
        return reply

    def _finish(self, finish_reason: str) -> None:
        output = self.output
        output.text, output.reasoning = "".join(self._texts), "".join(self._thoughts) or None
        output.stop_reason = self._stops.found if self._stops else None
        if output.stop_reason is not None and finish_reason == "length":
            finish_reason = "stop"  # It lay in text that the parser had held back.
        calls = finish_reason == "stop" and output.tool_calls
        output.finish_reason = "tool_calls" if calls else finish_reason
        if routes := self.request.routes:
            routes.join(output)


def _as_constrained(prompt: Prompt, params: SamplingParams, inputs: InputProcessor) -> Prompt:
    """A constraint that spells out the reasoning's tag describes the whole reply, as text."""
    reply = prompt.reply
    if reply is None or reply.start != "either" or inputs.markup is None:
        return prompt
    tags = inputs.markup.notation.reasoning_tags
    sources = params.regex or "", params.ebnf or "", *(params.choice or ())
    if tags and any(tags[0] in source for source in sources):
        return replace(prompt, reply=replace(reply, start="answer"))
    return prompt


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
