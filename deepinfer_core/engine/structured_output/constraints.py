"""Holds constrained requests until their constraint is compiled, and then builds their masks."""

from __future__ import annotations

from collections import abc
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from deepinfer_core.api import ConstraintEngine, RequestError
from deepinfer_core.engine.request import RequestState
from deepinfer_core.engine.sequence import Sequence
from deepinfer_core.engine.structured_output.compile_queue import CompileQueue
from deepinfer_core.engine.structured_output.guide import Guide
from deepinfer_core.engine.structured_output.thinking_budget import ThinkingBudget

T = TypeVar("T")


class Constraints:
    def __init__(self, engine: ConstraintEngine | None, vocab_size: int) -> None:
        self._engine = engine
        self._mask_words = -(-vocab_size // 32)
        self._compiling = CompileQueue()
        self._guides: dict[Sequence, Guide] = {}
        self._budgets: dict[Sequence, ThinkingBudget] = {}

    @property
    def active(self) -> bool:
        return bool(self._guides or self._budgets)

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
                    self._guides[generation.sequence] = Guide(constraint, request)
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
        if self._guides.keys().isdisjoint(drawing) and self._budgets.keys().isdisjoint(drawing):
            return None
        drafts = drafts or [()] * len(drawing)
        masks = np.full((len(drawing) + sum(map(len, drafts)), self._mask_words), -1, np.int32)
        row = 0
        for sequence, draft in zip(drawing, drafts, strict=True):
            if guide := self._guides.get(sequence):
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
        guide = self._guides.get(sequence)
        return guide is None or guide.advance(token_id)

    def failure(self, sequence: Sequence) -> str:
        return self._guides[sequence].error or (
            "the constraint allows no further token: the vocabulary cannot spell what must come "
            "next, or only with one of the stop_token_ids"
        )

    def forget(self, request: RequestState, sequence: Sequence) -> None:
        self._compiling.discard(request)
        self._guides.pop(sequence, None)
        self._budgets.pop(sequence, None)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
