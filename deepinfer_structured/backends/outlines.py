"""Masks from outlines-core, which is given every constraint as one regular expression."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray
from outlines_core import Guide, Index, Vocabulary

from deepinfer_core.api import RequestError
from deepinfer_structured.backends import Cursor
from deepinfer_structured.language import (
    EMPTY,
    NOTHING,
    Chars,
    Either,
    Repeat,
    Rule,
    Sequence,
    State,
    Term,
    either,
    repeat,
    sequence,
)

_MAX_PATTERN_LENGTH = 1 << 20
_MAX_ROLLBACK = 1_024
# The library also builds an automaton that finds the pattern anywhere, which can be exponentially
# larger, and it cannot take \A. So each pattern opens with a noncharacter, and holds no other.
_OPENING = "\U0010ffff"


class Library:
    recursive = False

    def __init__(self, spellings: list[bytes]) -> None:
        self._spellings = spellings

    def compile(self, term: Term) -> bytes:
        # Without \z, "a|ab" would never get past its first match.
        pattern = rf"{_OPENING}{_Writer().pattern(term)}\z"
        # Two ids past the real ones are the end token that it wants, and the opening.
        end = len(self._spellings)
        ids = defaultdict(list, {_OPENING.encode(): [end + 1]})
        for token_id, spelling in enumerate(self._spellings):
            if spelling:
                ids[spelling].append(token_id)
        try:
            index = Index(pattern, Vocabulary(end, dict(ids)))
        except ValueError as error:
            raise RequestError(f"outlines cannot compile it: {str(error)[:200]}") from None
        _, (encoded,) = index.__reduce__()  # The library's own binary format, not a pickle.
        return bytes(encoded)

    def load(self, compiled: bytes) -> Callable[[], Cursor]:
        return partial(_Cursor, Index.from_binary(compiled), {}, len(self._spellings))


class _Cursor:
    def __init__(self, index: Index, masks: dict[int, NDArray[np.int32]], end: int) -> None:
        self._guide = Guide(index, _MAX_ROLLBACK)
        self._guide.advance(end + 1, return_tokens=False)
        self._masks = masks
        self._end = end

    def complete(self) -> bool:
        return self._allows(self._end)

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        mask[:] = self._mask()[: len(mask)]
        if spare := self._end % 32:
            mask[-1] &= (1 << spare) - 1

    def advance(self, token_id: int) -> bool:
        if allowed := self._allows(token_id):
            self._guide.advance(token_id, return_tokens=False)
        return allowed

    def rollback(self) -> None:
        self._guide.rollback_state(1)

    def _allows(self, token_id: int) -> bool:
        return bool(self._mask()[token_id // 32] >> token_id % 32 & 1)

    def _mask(self) -> NDArray[np.int32]:
        state = self._guide.get_state()
        if state not in self._masks:
            mask = self._masks[state] = np.zeros(self._end // 32 + 2, dtype=np.int32)
            self._guide.write_mask_into(mask.ctypes.data, mask.size, mask.itemsize)
        return self._masks[state]


class _Writer:
    def __init__(self) -> None:
        self._written: dict[Term, str] = {}
        self._open: list[Term] = []

    def pattern(self, term: Term) -> str:
        if term not in self._written:
            self._written[term] = self._write(term)
            if len(self._written[term]) > _MAX_PATTERN_LENGTH:
                raise RequestError("it is too large for outlines; use the engine xgrammar")
        return self._written[term]

    def _write(self, term: Term) -> str:
        match term:
            case Chars(ranges):
                members = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
                return f"[{members}--{_OPENING}]" if ord(_OPENING) in term else f"[{members}]"
            case Sequence(parts):
                return "".join(map(self.pattern, parts))
            case Either(options):
                return f"(?:{'|'.join(map(self.pattern, options))})"
            case Repeat(part, least, most):
                return f"(?:{self.pattern(part)}){{{least},{most or ''}}}"
            case State():
                return self.pattern(_eliminate_states(term))
        assert isinstance(term, Rule)
        if term in self._open:
            raise RequestError(
                f"{term.name} is recursive, which outlines cannot enforce; use the engine xgrammar"
            )
        self._open.append(term)
        written = self.pattern(term.body)
        self._open.pop()
        return written


def _eliminate_states(start: State) -> Term:
    """Turn an automaton back into an expression, by bypassing its states one at a time."""
    source, sink = State(False), State(True)
    out: dict[State, dict[State, Term]] = defaultdict(dict)
    into: dict[State, dict[State, None]] = defaultdict(dict)

    def connect(origin: State, label: Term, target: State) -> None:
        out[origin][target] = either(out[origin].get(target, NOTHING), label)
        into[target][origin] = None

    connect(source, EMPTY, start)
    states = [start]
    for state in states:
        for label, target in state.edges:
            if not into[target]:
                states.append(target)
            connect(state, label, target)
        if state.accepting:
            connect(state, EMPTY, sink)
    while states:
        state = min(reversed(states), key=lambda one: len(into[one]) * len(out[one]))
        states.remove(state)
        loop = repeat(out[state].pop(state, NOTHING))
        into[state].pop(state, None)
        for origin in into[state]:
            before = out[origin].pop(state)
            for target, after in out[state].items():
                connect(origin, sequence(before, loop, after), target)
        for target in out[state]:
            del into[target][state]
    return out[source][sink]
