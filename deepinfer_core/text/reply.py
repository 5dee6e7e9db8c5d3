"""The one parser that turns an output's token ids into text, reasoning and tool calls."""

from __future__ import annotations

import copy
import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from deepinfer_core.api import Prompt, ReplyFormat
from deepinfer_core.api.prompt import ToolCall
from deepinfer_core.text.markup import GAP, Markup
from deepinfer_core.text.stops import start_of_unfinished

_ESCAPE = re.compile(r"\\.", re.DOTALL)
# An unfinished block is read again when it has grown so much, which keeps the work linear.
PEEK_GROWTH = 1.02


@dataclass(slots=True)
class Reply:
    """The parts of an output, or what some tokens add to them."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0
    tool_call_deltas: tuple[ToolCall, ...] = ()

    def extend(self, more: Reply) -> None:
        self.text += more.text
        self.reasoning += more.reasoning
        self.tool_calls += more.tool_calls
        self.reasoning_tokens += more.reasoning_tokens
        self.tool_call_deltas += more.tool_call_deltas


class Part(IntEnum):
    OPENING = 0
    """Only white space so far, and perhaps a beginning of the tag that opens the reasoning."""
    REASONING = 1
    GAP = 2
    """Between the reasoning and a constrained answer."""
    ANSWER = 3
    CALLS = 4


# Looking up an enum's member would be a good share of a token's cost.
OPENING, REASONING, IN_GAP, ANSWER, CALLS = Part


class ReplyParser:
    """Reasoning may open a reply, and calls may follow its text. Line breaks beside a tag belong
    to it. The parts do not depend on how the tokens are divided among calls of `feed`.

    Until the answer begins its state is immutable values, so `copy.copy` takes a snapshot.
    """

    def __init__(
        self,
        markup: Markup,
        prompt: Prompt,
        *,
        constrained: bool = False,
        verbatim: bool = False,
        streams: bool = False,
    ) -> None:
        """`constrained`: a grammar governs the answer, which thus begins at a token's start.
        `verbatim`: it is the request's own, so the answer's text is left as it was drawn.
        `streams`: a reply also has the calls in pieces.
        """
        self._markup, self._prompt = markup, prompt
        self._constrained, self._verbatim = constrained, verbatim
        reply, tokenizer = prompt.reply, markup.tokenizer
        if reply is None:
            continues = any(map(tokenizer.token_bytes, prompt.token_ids))
            reply = ReplyFormat(continues=continues)
        self._tools = reply.tools
        self._openers = markup.call_openers if reply.tools else ()
        self._calls_come_first = verbatim or markup.notation.calls_come_first

        self.part = _first_part(reply, markup)
        self.stop_tags: Collection[str] = ()
        """The marked tags at which the reply ends. What follows one in its token is dropped."""
        self.stopped_at: str | None = None
        self._bytes = b""
        self._unread = self._openers[0] if self.part is CALLS else ""
        self._prompt_wrote = len(self._unread)
        self._strips_space = tokenizer.strips_first_space and not reply.continues
        self._strips_breaks = self.part is REASONING and not reply.continues
        self._gap = GAP
        self._opening_tokens = 0
        self._searched = 0
        self._in_string = False
        self._num_calls = self._peeked = 0
        self._streamed: dict[int, int] | None = {} if streams else None
        """By call, how many characters of its arguments have been given out."""

    def feed(self, token_ids: Sequence[int], finish_reason: str | None = None) -> Reply:
        """Return what some tokens add. With a finish reason, nothing more is held back."""
        if len(token_ids) == 1 and not finish_reason and (word := self._plain(token_ids[0])):
            return Reply(word) if self.part is ANSWER else Reply("", word, [], 1)
        reply, start = Reply(), 0
        while self.part < ANSWER and start < len(token_ids):
            before, end = self.part, self._end_of_run(token_ids, start)
            self._read(token_ids[start:end], reply, None)
            if before is OPENING:
                self._opening_tokens += 1
                reply.reasoning_tokens += self._opening_tokens if self.part is REASONING else 0
            elif before is REASONING:
                reply.reasoning_tokens += end - start
            start = end
        if start < len(token_ids) or finish_reason:
            self._read(token_ids[start:], reply, finish_reason)
        return reply

    def feed_to_end_token(self, token_ids: Sequence[int], finish_reason: str | None) -> Reply:
        """The last token adds no text, but it may be the tag that closes reasoning or a call."""
        closed_part = {self._markup.reasoning_end: REASONING, self._markup.call_end: CALLS}
        if (part := closed_part.get(token_ids[-1])) is None:
            return self.feed(token_ids[:-1], finish_reason)
        reply = self.feed(token_ids[:-1])
        reply.extend(self.feed(token_ids[-1:] if self.part is part else (), finish_reason))
        return reply

    def markup_tokens(self) -> list[int]:
        """Return the tokens that would go on with the reasoning's opener, or with the gap."""
        if self.part is IN_GAP:
            return self._markup.tokens_beginning(self._gap)
        rest = self._markup.reasoning_opener.removeprefix(self._unread.lstrip(" \n"))
        return [] if self._bytes else self._markup.tokens_beginning(rest + "\n")

    def _plain(self, token_id: int) -> str | None:
        """Return a token's text if it only lengthens the prose, as most of a stream's do."""
        if self._unread or self._bytes or self._strips_space or self._strips_breaks:
            return None
        if self.part is REASONING or (self.part is ANSWER and not self._awaits_calls):
            return self._markup.plain_text(token_id)
        return None

    @property
    def _awaits_calls(self) -> bool:
        return self._calls_come_first and bool(self._openers)

    def _end_of_run(self, token_ids: Sequence[int], start: int) -> int:
        """Return how far to read at once, without passing the token at which the part changes."""
        if self.part is not REASONING or (end := self._markup.reasoning_end) is None:
            return start + 1
        return token_ids.index(end, start) + 1 if end in token_ids[start:] else len(token_ids)

    def _read(self, token_ids: Sequence[int], reply: Reply, finish_reason: str | None) -> None:
        last = finish_reason is not None
        text, self._bytes = self._markup.decode(self._bytes, token_ids, last)
        self._unread += text
        # Each step reads what it can, and hands over by changing the part.
        if self.part is IN_GAP:
            self._read_gap()
        if self.part is OPENING:
            self._read_opening(last)
        if self.part is REASONING:
            self._read_reasoning(reply, finish_reason)
        while self.part >= ANSWER:
            if self.part is ANSWER:
                self._read_answer(reply, last)
            if self.part is ANSWER or not self._read_calls(reply, last):
                break

    def _read_opening(self, last: bool) -> None:
        text, opener = self._unread.lstrip(" \n"), self._markup.reasoning_opener
        if text.startswith(opener):
            self._unread = text.removeprefix(opener)
            self._begin(REASONING)
            self._stop_at(opener)
        elif last or not opener.startswith(text):
            self.part = ANSWER

    def _read_reasoning(self, reply: Reply, finish_reason: str | None) -> None:
        closer = self._markup.reasoning_closer
        # Calls may be thought aloud. They are real only if the model then ends, still reasoning.
        may_call = not (self._constrained or self._calls_come_first or closer in self._unread)
        tags = (closer, *self._openers) if may_call else (closer,)
        prose, tag = self._read_prose(tags, finish_reason is not None)
        reply.reasoning += prose
        if tag == closer:
            self._unread = self._unread.partition(closer)[2]
            self._begin(IN_GAP if self._constrained else ANSWER)
            self._stop_at(closer)
            if self._constrained:  # A token that runs past the tag was drawn with no mask.
                overrun, self._unread, self._bytes = self._unread, "", b""
                reply.reasoning += overrun.strip()
                self._gap = GAP.removeprefix(overrun)
        elif tag and finish_reason:
            trial = copy.copy(self)
            trial.part, trial.stop_tags = ANSWER, ()
            rest = trial.feed((), finish_reason)
            if finish_reason == "stop" and rest.tool_calls and not rest.text:
                reply.extend(rest)
            else:
                reply.reasoning += self._markup.spelled(self._unread)

    def _read_gap(self) -> None:
        if self._unread and not self._bytes and self._gap.startswith(self._unread):
            self._gap, self._unread = self._gap.removeprefix(self._unread), ""
        else:
            self.part = ANSWER

    def _read_answer(self, reply: Reply, last: bool) -> None:
        if self._awaits_calls:
            text = self._unread.lstrip(" \n")
            if tag := next(filter(text.startswith, self._openers), None):
                self.part = ANSWER if self._stop_at(tag) else CALLS
                return
            if not last and any(opener.startswith(text) for opener in self._openers):
                return
            self._openers = ()
        prose, tag = self._read_prose(self._openers, last)
        reply.text += prose
        if tag and not self._stop_at(tag):
            self.part = CALLS

    def _read_calls(self, reply: Reply, last: bool) -> bool:
        """Return whether the block has ended."""
        end = self._end_of_block()
        if end is None and not last:
            if len(self._unread) >= self._peeked * PEEK_GROWTH:
                self._peeked = len(self._unread)
                self._stream_calls(reply, self._peek(self._unread))
            return False
        closed = end is not None or self._markup.call_closer is None
        block = self._unread[:end]
        calls = self._parse(block.lstrip(" \n")) if closed else []
        if calls:
            reply.tool_calls += calls
            whole = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            self._stream_calls(reply, self._peek(block) or whole)
            self._num_calls += len(calls)
            self._unread, self._calls_come_first = self._unread[len(block) :], False
            self._strips_breaks, self._strips_space, self._verbatim = True, False, False
        else:
            self._stream_calls(reply, self._peek(block))
            self._unread, rest = block[self._prompt_wrote :], self._unread[len(block) :]
            reply.text += self._read_prose((), last=True)[0]
            self._unread = rest
        self.part, self._prompt_wrote, self._searched, self._in_string = ANSWER, 0, 0, False
        self._peeked = 0
        if end is not None:
            self._stop_at(self._markup.call_closer)
        return True

    def _stop_at(self, tag: str | None) -> bool:
        if tag in self.stop_tags:
            self.stopped_at, self._unread, self._bytes = tag, "", b""
        return self.stopped_at is not None

    def _peek(self, block: str) -> list[tuple[str, str]]:
        """Only the calls' own grammar makes it certain that a block which has begun is a call."""
        if self._streamed is None or not self._constrained or self._verbatim:
            return []
        return self._markup.notation.read_unfinished(self._markup.pieces(block.lstrip(" \n")))

    def _stream_calls(self, reply: Reply, calls: list[tuple[str, str]]) -> None:
        if self._streamed is None:
            return
        for index, (name, arguments) in enumerate(calls, self._num_calls):
            if (given := self._streamed.get(index)) is None:
                reply.tool_call_deltas += ({"index": index, **self._call(index, name, arguments)},)
            elif more := arguments[given:]:
                reply.tool_call_deltas += ({"index": index, "function": {"arguments": more}},)
            self._streamed[index] = len(arguments)

    def _end_of_block(self) -> int | None:
        closer, text = self._markup.call_closer, self._unread
        while closer and (start := text.find(closer, self._searched)) >= 0:
            if self._markup.notation.calls_are_json:
                quotes = _ESCAPE.sub("", text[self._searched : start]).count('"')
                self._in_string ^= quotes % 2 == 1
            self._searched = start + len(closer)
            if not self._in_string:
                return self._searched
        return None

    def _read_prose(self, tags: tuple[str, ...], last: bool) -> tuple[str, str | None]:
        """Take the text that no tag can claim. Return it, and the tag that follows it, if any."""
        text = self._unread
        if (self._strips_space or self._strips_breaks) and text:
            text = self._strip(text)
        found, cut = None, len(text)
        for tag in tags:
            if 0 <= (start := text.find(tag)) < cut:
                found, cut = tag, start
        if tags and (found or not last):
            cut = cut if found else start_of_unfinished(text, tags)
            cut = len(text[:cut].rstrip("\n"))
        prose, self._unread = text[:cut], text[cut:]
        return self._markup.spelled(prose), found

    def _strip(self, text: str) -> str:
        """Drop what stands between a part's start and its text."""
        if not (self._verbatim and self.part >= ANSWER):
            text = text.removeprefix(" ") if self._strips_space else text
            text = text.lstrip("\n") if self._strips_breaks else text
        self._strips_space, self._strips_breaks = False, self._strips_breaks and not text
        return text

    def _begin(self, part: Part) -> None:
        self.part, self._strips_breaks = part, True
        self._strips_space = self._markup.tokenizer.strips_first_space

    def _parse(self, block: str) -> list[ToolCall]:
        try:
            calls = self._markup.notation.read_calls(self._markup.pieces(block), self._tools)
            functions = [
                (name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
                for name, arguments in calls
            ]
            "".join(name + arguments for name, arguments in functions).encode()  # No surrogates.
        except (ValueError, RecursionError):
            return []
        return [self._call(index, *each) for index, each in enumerate(functions, self._num_calls)]

    def _call(self, index: int, name: str, arguments: str) -> ToolCall:
        """Its id repeats with its request, and differs from those of the other turns."""
        digest = hashlib.sha256(self._prompt_digest + ascii((index, name)).encode()).hexdigest()
        function = {"name": name, "arguments": arguments}
        return {"id": f"call_{digest[:24]}", "type": "function", "function": function}

    @cached_property
    def _prompt_digest(self) -> bytes:
        return hashlib.sha256(str(list(self._prompt.token_ids)).encode()).digest()


def _first_part(reply: ReplyFormat, markup: Markup) -> Part:
    if reply.start == "calls" and reply.tools:
        return CALLS
    if reply.start in ("either", "reasoning") and markup.reasoning_closer:
        return OPENING if reply.start == "either" else REASONING
    return ANSWER
