"""Follows one constrained output, through any reasoning and then through its answer."""

from __future__ import annotations

import copy
from collections import abc
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from deepinfer_core.api import Constraint, Matcher, RequestError
from deepinfer_core.engine.request import RequestState
from deepinfer_core.text import Part, ReplyParser


@dataclass
class _Cursor:
    """How far an output has come."""

    parser: ReplyParser | None
    """Tells where the answer begins. None once it has."""
    matcher: Matcher | None
    """None while the text so far cannot be the answer's."""
    length: int = 0


class Guide:
    """The constraint governs the answer, and leaves any reasoning free.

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
