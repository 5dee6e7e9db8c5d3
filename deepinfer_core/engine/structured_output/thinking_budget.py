"""Ends an output's reasoning after `thinking_token_budget` tokens, by allowing only its closer."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deepinfer_core.text import Part, ReplyParser


class ThinkingBudget:
    def __init__(self, parser: ReplyParser, closer: int, tokens: int) -> None:
        self._parser, self._closer, self._left = parser, closer, tokens

    @property
    def applies(self) -> bool:
        """Whether the output reasons, or may yet begin to."""
        return self._parser.part <= Part.REASONING

    def advance(self, token_id: int) -> None:
        self._left -= self._parser.part is Part.REASONING
        self._parser.feed([token_id])

    def restrict(self, masks: NDArray[np.int32], draft: Sequence[int]) -> None:
        """The rows are for the next token, and for the one after each draft token."""
        if self._left > len(draft):
            return
        ahead = ThinkingBudget(copy.copy(self._parser), self._closer, self._left)
        for mask, token_id in zip(masks.view(np.uint32), (*draft, -1), strict=False):
            if ahead._left == 0 and ahead._parser.part is Part.REASONING:
                mask[:] = 0
                mask[self._closer // 32] = 1 << self._closer % 32
                return
            if token_id < 0 or not ahead.applies:
                return
            ahead.advance(token_id)
