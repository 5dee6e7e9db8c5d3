"""Holds constrained requests until their constraint is compiled, and then builds their masks."""

from __future__ import annotations

import copy
from collections import abc
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from deepinfer_core.api import Constraint, ConstraintEngine, Matcher, RequestError
from deepinfer_core.engine.compile_queue import CompileQueue
from deepinfer_core.engine.request import RequestState
from deepinfer_core.engine.sequence import Sequence
from deepinfer_core.engine.thinking_budget import ThinkingBudget
from deepinfer_core.text import Part, ReplyParser

T = TypeVar("T")


@dataclass
class _Cursor:
    """How far an output has come."""

    parser: ReplyParser | None
    """Tells where the answer begins. None once it has."""
    matcher: Matcher | None
    """None while the text so far cannot be the answer's."""
    length: int = 0


class _Guide:
    """Follows one output. The constraint governs the answer, and leaves any reasoning free.

    Until it is clear whether a reply opens with reasoning, both readings are followed.
    """

    def __init__(self, constraint: Constraint, request: RequestState) -> None:
        self._constraint = constraint
        self._request = request
        self._advanced: list[Matcher] | None = None
        """While a draft is followed: the matcher of each advance, to take it back."""
        self.error: str | None = None

    @cached_property
    def _cursor(self) -> _Cursor:
        parser = self._request.parser()
        if parser is None or parser.part >= Part.ANSWER:
            return _Cursor(None, self._new_matcher())
        return _Cursor(parser, self._new_matcher() if parser.part is Part.OPENING else None)

    def fill_masks(self, masks: NDArray[np.int32], draft: abc.Sequence[int]) -> None:
        """Fill a row for the next token and for the one after each draft token, and stay put.

        No row is needed past a token that is not allowed, since the model cannot draw that.
        """
        cursor = self._cursor
        if draft:
            self._cursor, self._advanced = replace(cursor, parser=copy.copy(cursor.parser)), []
        try:
            self._fill_mask(masks[0])
            for index, token_id in enumerate(draft, 1):
                if not self.advance(token_id):
                    break
                self._fill_mask(masks[index])
        except RequestError as error:
            self.error = str(error)
        finally:
            for matcher in self._advanced or ():
                matcher.rollback(1)
            self._cursor, self._advanced = cursor, None

    def advance(self, token_id: int) -> bool:
        if self.error is not None:
            return False
        cursor = self._cursor
        try:
            allowed = self._match(token_id) if cursor.parser is None else self._lead_in(token_id)
        except RequestError as error:
            self.error = str(error)
            return False
        cursor.length += allowed
        return allowed

    def _lead_in(self, token_id: int) -> bool:
        """Follow a token that may come before the answer."""
        cursor, ends = self._cursor, token_id in self._request.end_tokens
        parser = cursor.parser
        assert parser is not None
        before = parser.part
        if before is Part.REASONING:
            if ends or token_id < 0:
                return False
            parser.feed([token_id])
            cursor.matcher = None if parser.part is Part.REASONING else self._new_matcher()
            return True
        is_markup = not ends and token_id in parser.markup_tokens()
        in_gap = is_markup and before is Part.GAP
        if not in_gap and not self._match(token_id):
            if not is_markup:
                return False
            cursor.matcher = None
        parser.feed([token_id])
        if ends or parser.part >= Part.ANSWER:
            cursor.parser = None
        elif parser.part is Part.REASONING:
            cursor.matcher = None
        return True

    def _match(self, token_id: int) -> bool:
        matcher = self._cursor.matcher
        if matcher is None or not matcher.advance(token_id):
            return False
        if self._advanced is not None:
            self._advanced.append(matcher)
        return True

    def _new_matcher(self) -> Matcher:
        return self._constraint.matcher(self._request.end_tokens)

    def _fill_mask(self, mask: NDArray[np.int32]) -> None:
        cursor, ends, params = self._cursor, self._request.end_tokens, self._request.params
        if cursor.parser and cursor.parser.part is Part.REASONING:
            _forbid(mask, ends)  # To end while reasoning would leave the text empty.
            return
        if cursor.matcher:
            cursor.matcher.fill_mask(mask)
        else:
            mask[:] = 0
        if cursor.parser:
            _allow(mask, set(cursor.parser.markup_tokens()) - ends)
        early = cursor.length < params.min_tokens
        if early or params.ignore_eos:
            # These put off the end only for as long as the constraint allows anything else.
            longer = mask.copy()
            _forbid(longer, ends if early else ends.difference(params.stop_token_ids))
            if longer.any():
                mask[:] = longer


def _allow(mask: NDArray[np.int32], token_ids: abc.Iterable[int]) -> None:
    words = mask.view(np.uint32)
    for token_id in token_ids:
        if token_id // 32 < len(words):  # A tokenizer may have ids that the model lacks.
            words[token_id // 32] |= 1 << token_id % 32


def _forbid(mask: NDArray[np.int32], token_ids: abc.Iterable[int]) -> None:
    words = mask.view(np.uint32)
    for token_id in token_ids:
        words[token_id // 32] &= 0xFFFFFFFF ^ (1 << token_id % 32)


class Constraints:
    def __init__(self, engine: ConstraintEngine | None, vocab_size: int) -> None:
        self._engine = engine
        self._mask_words = -(-vocab_size // 32)
        self._compiling = CompileQueue()
        self.guides: dict[Sequence, _Guide] = {}
        self._budgets: dict[Sequence, ThinkingBudget] = {}

    @property
    def active(self) -> bool:
        return bool(self.guides or self._budgets)

    def limit_thinking(self, request: RequestState) -> None:
        tokens = request.params.thinking_token_budget
        closer = request.markup.reasoning_end if request.markup else None
        if tokens is None or closer is None:
            return
        for generation in request.generations:
            if parser := request.parser():
                self._budgets[generation.sequence] = ThinkingBudget(parser, closer, tokens)

    def compile(self, request: RequestState) -> None:
        params, reply, markup = request.params, request.prompt.reply, request.markup
        what = "structured output" if params.constrained else "a strict, forced or single tool call"
        if self._engine is None:
            raise RequestError(
                f"{what} needs the `structured` plugin: in a clone of deepinfer, "
                'run pip install ".[structured]"'
            )
        if params.stop and params.constrained:
            raise RequestError("a stop string would cut structured output short; leave out `stop`")
        if not request.end_tokens:
            raise RequestError(
                f"{what} needs an end token, and the model has none; give stop_token_ids"
            )
        if markup and reply:
            for tag in markup.tags(reply):
                if markup.tokenizer.token_id(tag) in params.stop_token_ids:
                    raise RequestError(f"{what} must pass {tag}; leave it out of stop_token_ids")
        if not (reply and markup and markup.needs_grammar(reply)):
            self._compiling.add(request, partial(self._engine.compile, params))
        elif reply.start == "calls":
            raise RequestError(f"{what} cannot follow a prompt that opens a tool call")
        else:
            grammar = markup.grammar(reply, constrained=params.constrained)
            start = partial(self._engine.compile_calls, grammar, markup.call_markers, params)
            self._compiling.add(request, start)

    def compiled(self, *, idle: bool) -> abc.Iterator[tuple[RequestState, str | None]]:
        """Yield each request whose compilation has ended, with the error if it failed."""
        for request, future in self._compiling.ended(idle=idle):
            if (error := future.exception()) is None:
                constraint = future.result().for_request()
                for generation in request.generations:
                    self.guides[generation.sequence] = _Guide(constraint, request)
                yield request, None
            elif isinstance(error, RequestError):
                yield request, str(error)
            else:
                yield request, f"the constraint could not be compiled: {error!r}"

    def masks(
        self, drawing: list[Sequence], drafts: abc.Sequence[abc.Sequence[int]] | None = None
    ) -> NDArray[np.int32] | None:
        """Return what each sequence may draw next, or None if all may draw anything.

        Given a draft for each sequence, a sequence's row is followed by one for each draft token.
        """
        if self.guides.keys().isdisjoint(drawing) and self._budgets.keys().isdisjoint(drawing):
            return None
        drafts = drafts or [()] * len(drawing)
        masks = np.full((len(drawing) + sum(map(len, drafts)), self._mask_words), -1, np.int32)
        row = 0
        for sequence, draft in zip(drawing, drafts, strict=True):
            if guide := self.guides.get(sequence):
                guide.fill_masks(masks[row:], draft)
            if budget := self._budgets.get(sequence):
                budget.restrict(masks[row:], draft)
            row += 1 + len(draft)
        return masks

    def following(self, tokens: abc.Iterable[T]) -> abc.Iterable[T]:
        """Return a step's tokens, for each of which `advance` may be called as it comes."""
        return tokens

    def advance(self, sequence: Sequence, token_id: int) -> bool:
        """Follow a drawn token. If this returns False, the request fails with `failure`."""
        if budget := self._budgets.get(sequence):
            budget.advance(token_id)
            if not budget.applies:
                del self._budgets[sequence]
        guide = self.guides.get(sequence)
        return guide is None or guide.advance(token_id)

    def failure(self, sequence: Sequence) -> str:
        return self.guides[sequence].error or (
            "the constraint allows no further token: the vocabulary cannot spell what must come "
            "next, or only with one of the stop_token_ids"
        )

    def forget(self, request: RequestState, sequence: Sequence) -> None:
        self._compiling.discard(request)
        self.guides.pop(sequence, None)
        self._budgets.pop(sequence, None)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
