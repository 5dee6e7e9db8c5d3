"""Masks from xgrammar, which is given every constraint as a grammar."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import numpy as np
import xgrammar
from numpy.typing import NDArray

from deepinfer_core.api import RequestError
from deepinfer_structured.automata import TooManyStates, automaton
from deepinfer_structured.backends import Cursor
from deepinfer_structured.language import (
    ANYTHING,
    Chars,
    Either,
    Ranges,
    Repeat,
    Rule,
    Sequence,
    State,
    Term,
    either,
    outside,
    sequence,
    walk,
)
from deepinfer_structured.schema.strings import quoted

_MAX_UNROLLED_STATES = 2_048
_MAX_JOINED_STRINGS = 32  # Each takes a pass over the vocabulary to compile.
_MIN_COUNTED = 32
_MAX_COUNT = 10**9
_MAX_SERIALISED = 8 << 20
_FREE_STRING = quoted(ANYTHING)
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
        text = _Writer().grammar(term)
        grammar = self._compile(text)
        # Its serialised form repeats the whole grammar for each rule. For a large one it is quicker
        # to compile again, now that this is known to end.
        large = text.count("\n") * len(text) > _MAX_SERIALISED
        return (text if large else grammar.serialize_json()).encode()

    def load(self, compiled: bytes) -> Callable[[], Cursor]:
        if compiled.startswith(b"{"):
            grammar = xgrammar.CompiledGrammar.deserialize_json(compiled.decode(), self._tokens)
        else:
            grammar = self._compile(compiled.decode())
        return partial(_Cursor, grammar, self._leads, self._follows)

    def _compile(self, text: str) -> xgrammar.CompiledGrammar:
        threads = min(os.cpu_count() or 1, 8)
        return xgrammar.GrammarCompiler(self._tokens, max_threads=threads).compile_grammar(text)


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
    So whatever is regular becomes an automaton, with a rule for each state, and each rule has a
    lookahead: all that follows it anywhere. That rules out most such tokens ahead of time.
    """

    def __init__(self) -> None:
        self._names: dict[Term, str] = {}
        self._pending: list[Term] = []
        self._lookahead: dict[Term, str] = {}
        self._followers: dict[str, set[str]] = defaultdict(set)
        self._joined: dict[Term, Term] = {}

    def grammar(self, root: Term) -> str:
        # An empty lookahead would rule out nothing, so a noncharacter stands for the end.
        end = _quoted(0x10FFFF)
        lines = [f"root ::= {self._name(root, f'{end} inexact')}"]
        for term in self._pending:
            after = self._lookahead[term]
            lines.append(f"{self._names[term]} ::= {self._body(term, after)} (={after})")
        lines += (f"{name} ::= {' | '.join(texts)}" for name, texts in self._followers.items())
        # The library takes the lookahead of a rule that is used once as exact, and then allows a
        # token that fits only another place. It never does so for a rule that ends another.
        lines.append(f"inexact ::= {' | '.join(f'{end} {name}' for name in self._names.values())}")
        return "\n".join(lines)

    def _name(self, term: Term, after: str) -> str:
        """Refer to a term as a rule. Here and below, `after` is what follows at this place."""
        if term not in self._names:
            name = self._names[term] = f"r{len(self._names)}"
            self._pending.append(term)
            shared = isinstance(term, State) and after in self._followers
            self._lookahead[term] = after if shared else f"after_{name}"
        if after != self._lookahead[term]:
            self._followers[self._lookahead[term]].add(after)
        return self._names[term]

    def _body(self, term: Term, after: str) -> str:
        if isinstance(term, Rule):
            term = term.body
        if counted := self._counted(term, after):
            return counted
        if _is_regular_loop(term):
            with suppress(TooManyStates):
                return self._name(automaton(term, limit=_MAX_UNROLLED_STATES), after)
        match term:
            case State(accepting, edges):
                options = [
                    self._expression(
                        self._join(sequence(option, target) if target.edges else option), after
                    )
                    for label, target in edges
                    for option in (label.parts if isinstance(label, Either) else [label])
                ]
                return " | ".join(['""'] * accepting + options)
            case Repeat(part, least, most):
                again = "" if isinstance(part, Chars) else f"{self._name(part, after)}* "
                once = self._name(part, again + after) if again else self._expression(part, after)
                return once + _count(least, most)
        return self._expression(term, after)

    def _join(self, term: Term) -> Term:
        """Give a free string its own automaton, which runs on into what follows it here.

        Most of a document's tokens are in such strings, and none is then left to parse at run time.
        """
        parts = term.parts if isinstance(term, Sequence) else ()
        for index, part in enumerate(parts[:-1]):
            options = _options(part)
            if _FREE_STRING in options and len(self._joined) < _MAX_JOINED_STRINGS:
                rest = _shared(sequence(*parts[index + 1 :]))
                if rest not in self._joined:
                    self._joined[rest] = _string_before(rest)
                joined = self._joined[rest]
                if others := options - {_FREE_STRING}:
                    joined = either(joined, sequence(_shared(either(*others)), rest))
                return sequence(*parts[:index], joined)
        return term

    def _counted(self, term: Term, after: str) -> str | None:
        """Write `[^ASCII]{m,n}` before a character outside it, for which there is a fast path."""
        parts = term.parts if isinstance(term, Sequence) else ()
        for index in range(len(parts) - 1):
            match parts[index : index + 2]:
                case (Repeat(Chars(ranges) as members, least, most), Chars(((low, high),))) if (
                    (most or least) > _MIN_COUNTED
                    and low == high
                    and low not in members
                    and all(last < 0x80 for _, last in outside(ranges))
                ):
                    if len(parts) == 2:
                        count = _count(least, most)
                        return f"[^{_members(outside(ranges))}]{count} {_quoted(low)}"
                    run = Rule("a counted run", sequence(*parts[index : index + 2]))
                    split = sequence(*parts[:index], run, *parts[index + 2 :])
                    return self._expression(split, after)
        return None

    def _expression(self, term: Term, after: str) -> str:
        match term:
            case Chars(((low, high),)) if low == high:
                return _quoted(low)
            case Chars(ranges):
                return f"[{_members(ranges)}]"
            case Sequence(parts):
                text = ""
                for part in reversed(parts):
                    first = self._inner(part, f"{text} {after}".lstrip())
                    joins = first.endswith('"') and text.startswith('"')
                    text = first[:-1] + text[1:] if joins else f"{first} {text}".rstrip()
                return text or '""'
            case Either(options):
                return f"({' | '.join(self._inner(option, after) for option in options)})"
        return self._name(term, after)

    def _inner(self, term: Term, after: str) -> str:
        return (self._name if _is_regular_loop(term) else self._expression)(term, after)


def _string_before(rest: Term) -> Term:
    start = automaton(_FREE_STRING)
    for state in [term for term in walk(start, follow=True) if isinstance(term, State)]:
        state.edges = [
            (sequence(label, rest) if target.accepting else label, target)
            for label, target in state.edges
        ]
    return start


@cache
def _shared(term: Term) -> Term:
    return term if isinstance(term, Rule | State) else Rule("a shared part", term)


def _options(term: Term) -> set[Term]:
    """Return the alternatives of a term, looking through rules."""
    options, seen, pending = set[Term](), set(), [term]
    while pending:
        if (current := pending.pop()) not in seen:
            seen.add(current)
            match current:
                case Rule(_, body):
                    pending.append(body)
                case Either(parts):
                    pending += parts
                case _:
                    options.add(current)
    return options


def _is_regular_loop(term: Term) -> bool:
    kinds = set(map(type, walk(term)))
    return Repeat in kinds and not kinds & {Rule, State}


def _count(least: int, most: int | None) -> str:
    """The library's counts wrap around at 32 bits. No output is long enough to meet the limit."""
    if least > _MAX_COUNT:
        raise RequestError(f"it needs more than {_MAX_COUNT:,} characters or items")
    if most is None:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{min(most, _MAX_COUNT)}}}"


def _members(ranges: Ranges) -> str:
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


def _quoted(code: int) -> str:
    return f'"\\U{code:08x}"'
