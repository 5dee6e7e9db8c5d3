"""Masks from xgrammar, which is given every constraint as a grammar."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import xgrammar
from numpy.typing import NDArray

from deepinfer_structured.automata import TooManyStates, automaton
from deepinfer_structured.backends import Cursor
from deepinfer_structured.language import (
    Chars,
    Either,
    Ranges,
    Repeat,
    Rule,
    Sequence,
    State,
    Term,
    outside,
    sequence,
    walk,
)

_MAX_UNROLLED_STATES = 2_048
_MIN_COUNTED = 32
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf]")


class Library:
    recursive = True

    def __init__(self, spellings: list[bytes]) -> None:
        # A negated class lets through the bytes of a surrogate, which are not UTF-8. So no token
        # may hold their first two, and `_Cursor` keeps a pair of tokens from doing so.
        usable = [b"" if _SURROGATE.search(spelling) else spelling for spelling in spellings]
        self._leads = frozenset(i for i, text in enumerate(usable) if text.endswith(b"\xed"))
        follows = np.ones(-(-len(usable) // 32) * 32, dtype=bool)
        follows[: len(usable)] = [not b"\xa0" <= text < b"\xc0" for text in usable]
        self._follows = np.packbits(follows, bitorder="little").view(np.int32)
        self._tokens = xgrammar.TokenizerInfo(usable, stop_token_ids=[])

    def compile(self, term: Term) -> bytes:
        threads = min(os.cpu_count() or 1, 8)
        compiler = xgrammar.GrammarCompiler(self._tokens, max_threads=threads)
        return compiler.compile_grammar(_Writer().grammar(term)).serialize_json().encode()

    def load(self, compiled: bytes) -> Callable[[], Cursor]:
        grammar = xgrammar.CompiledGrammar.deserialize_json(compiled.decode(), self._tokens)
        return partial(_Cursor, grammar, self._leads, self._follows)


class _Cursor:
    def __init__(
        self, grammar: xgrammar.CompiledGrammar, leads: frozenset[int], follows: NDArray[np.int32]
    ) -> None:
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._leads, self._follows = leads, follows
        self._after_lead = [False]

    def complete(self) -> bool:
        return self._matcher.is_completed()

    def fill_mask(self, mask: NDArray[np.int32]) -> None:
        self._matcher.fill_next_token_bitmask(mask)
        if self._after_lead[-1]:
            mask &= self._follows

    def advance(self, token_id: int) -> bool:
        if self._after_lead[-1] and not self._follows[token_id // 32] >> token_id % 32 & 1:
            return False
        if not self._matcher.accept_token(token_id):
            return False
        self._after_lead.append(token_id in self._leads)
        return True

    def rollback(self) -> None:
        self._matcher.rollback(1)
        self._after_lead.pop()


class _Writer:
    """Writes a term in the forms for which xgrammar's masks are quick.

    It prepares a mask for each place in a rule, and parses at run time the tokens that run past the
    rule's end. Under a repeat that can be most of the vocabulary, and take a second for one mask.
    So whatever is regular becomes an automaton, with a rule for each state.
    """

    def __init__(self) -> None:
        self._names: dict[Term, str] = {}
        self._pending: list[Term] = []

    def grammar(self, root: Term) -> str:
        lines = [f"root ::= {self._name(root)}"]
        lines += (f"{self._names[term]} ::= {self._body(term)}" for term in self._pending)
        return "\n".join(lines)

    def _name(self, term: Term) -> str:
        if term not in self._names:
            self._names[term] = f"r{len(self._names)}"
            self._pending.append(term)
        return self._names[term]

    def _body(self, term: Term) -> str:
        if isinstance(term, Rule):
            term = term.body
        if counted := self._counted(term):
            return counted
        if _is_regular_loop(term):
            try:
                term = automaton(term, limit=_MAX_UNROLLED_STATES)
            except TooManyStates:
                return self._expression(term)
            return self._name(term)
        if isinstance(term, State):
            options = [
                self._expression(sequence(option, target) if target.edges else option)
                for label, target in term.edges
                for option in (label.parts if isinstance(label, Either) else [label])
            ]
            return " | ".join(['""'] * term.accepting + options)
        return self._expression(term)

    def _counted(self, term: Term) -> str | None:
        """Write `[^ASCII]{m,n}` before a character outside it, for which there is a fast path."""
        parts = term.parts if isinstance(term, Sequence) else ()
        for index in range(len(parts) - 1):
            match parts[index : index + 2]:
                case (Repeat(Chars(ranges) as members, least, most), Chars(((low, high),))) if (
                    (most or least) > _MIN_COUNTED
                    and low == high
                    and low not in members
                    and outside(ranges)[-1][1] < 0x80
                ):
                    before, after = sequence(*parts[:index]), sequence(*parts[index + 2 :])
                    run = f"[^{_members(outside(ranges))}]{{{least},{most or ''}}}"
                    end = self._expression(parts[index + 1])
                    return f"{self._inner(before)} {run} {end} {self._inner(after)}"
        return None

    def _inner(self, term: Term) -> str:
        return self._name(term) if _is_regular_loop(term) else self._expression(term)

    def _expression(self, term: Term) -> str:
        match term:
            case Chars(((low, high),)) if low == high:
                return f'"\\U{low:08x}"'
            case Chars(ranges):
                return f"[{_members(ranges)}]"
            case Sequence(parts):
                written = " ".join(map(self._inner, parts))
                return written.replace('" "\\', "\\") or '""'  # Joins neighbouring characters.
            case Either(options):
                return f"({' | '.join(map(self._inner, options))})"
            case Repeat(part, least, most):
                count = "*" if (least, most) == (0, None) else f"{{{least},{most or ''}}}"
                return f"({self._inner(part)}){count}"
        return self._name(term)


def _is_regular_loop(term: Term) -> bool:
    kinds = set(map(type, walk(term)))
    return Repeat in kinds and not kinds & {Rule, State}


def _members(ranges: Ranges) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
