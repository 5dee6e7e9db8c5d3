"""Sets of strings, as terms. Every kind of constraint is read into these.

Build terms with the functions here: they simplify, and return one object for equal arguments, so
terms compare and hash by identity. The tables that this takes go with the compiling process.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

Ranges = tuple[tuple[int, int], ...]
"""Sorted, separate, inclusive ranges of code points."""

_UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # UTF-8 cannot spell a surrogate.


@dataclass(frozen=True, eq=False)
class Chars:
    """Any one of some characters."""

    ranges: Ranges

    def __contains__(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges)


@dataclass(frozen=True, eq=False)
class Sequence:
    parts: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Either:
    parts: frozenset[Term]


@dataclass(frozen=True, eq=False)
class Both:
    parts: frozenset[Term]


@dataclass(frozen=True, eq=False)
class Not:
    part: Term


@dataclass(frozen=True, eq=False)
class Repeat:
    part: Term
    least: int
    most: int | None


@dataclass(eq=False, repr=False)
class Rule:
    """A named term. Its body is filled in later, so that it may refer to itself."""

    name: str
    body: Term


@dataclass(eq=False, repr=False)
class State:
    """The strings that lead from this state of an automaton to an accepting one."""

    accepting: bool
    edges: list[tuple[Term, State]] = field(default_factory=list)


Term = Chars | Sequence | Either | Both | Not | Repeat | Rule | State

_chars, _sequence, _either = cache(Chars), cache(Sequence), cache(Either)
_both, _not, _repeat = cache(Both), cache(Not), cache(Repeat)

NOTHING: Term = _either(frozenset())
EMPTY: Term = _sequence(())
ANY_CHAR = _chars(_UNICODE)
ANYTHING: Term = _repeat(ANY_CHAR, 0, None)


def outside(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Return the characters that are in none of `ranges`, which may overlap."""
    gaps, start = [], 0
    for low, high in sorted([*ranges, (0xD800, 0xDFFF), (0x110000, 0x110000)]):
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def chars(ranges: Iterable[tuple[int, int]]) -> Term:
    merged = outside(outside(ranges))
    return _chars(merged) if merged else NOTHING


@cache
def one_of(characters: str) -> Term:
    return chars((ord(character), ord(character)) for character in characters)


def literal(text: str) -> Term:
    return sequence(*map(one_of, text))


def sequence(*terms: Term) -> Term:
    parts: list[Term] = []
    for term in terms:
        parts += term.parts if isinstance(term, Sequence) else [term]
    if NOTHING in parts:
        return NOTHING
    return parts[0] if len(parts) == 1 else _sequence(tuple(parts))


def either(*terms: Term) -> Term:
    parts: set[Term] = set()
    for term in terms:
        parts |= term.parts if isinstance(term, Either) else {term}
    if ANYTHING in parts:
        return ANYTHING
    return parts.pop() if len(parts) == 1 else _either(frozenset(parts))


def both(*terms: Term) -> Term:
    parts: set[Term] = set()
    for term in terms:
        parts |= term.parts if isinstance(term, Both) else {term}
    parts.discard(ANYTHING)
    if NOTHING in parts:
        return NOTHING
    if EMPTY in parts:
        return EMPTY if all(map(nullable, parts)) else NOTHING
    if len(parts) > 1:
        return _both(frozenset(parts))
    return parts.pop() if parts else ANYTHING


def complement(term: Term) -> Term:
    if isinstance(term, Not):
        return term.part
    return {NOTHING: ANYTHING, ANYTHING: NOTHING}.get(term) or _not(term)


def repeat(term: Term, least: int = 0, most: int | None = None) -> Term:
    if most is not None and most < least:
        return NOTHING
    if term is NOTHING:
        return NOTHING if least else EMPTY
    if term is EMPTY or most == 0:
        return EMPTY
    return term if least == most == 1 else _repeat(term, least, most)


def optional(term: Term) -> Term:
    return either(term, EMPTY)


@cache
def nullable(term: Term) -> bool:
    """Whether a term without rules holds the empty string."""
    match term:
        case Sequence(parts) | Both(parts):
            return all(map(nullable, parts))
        case Either(parts):
            return any(map(nullable, parts))
        case Not(part):
            return not nullable(part)
        case Repeat(part, least):
            return least == 0 or nullable(part)
    return isinstance(term, State) and term.accepting


@cache
def longest(term: Term) -> float:
    """Return a length that no string of a term passes, which may be infinite."""
    match term:
        case Chars():
            return 1
        case Sequence(parts):
            return sum(map(longest, parts))
        case Either(options):
            return max(map(longest, options), default=0)
        case Both(options):
            return min(map(longest, options))
        case Repeat(part, _, int(most)):
            return most * longest(part)
    return math.inf


def walk(term: Term, *, follow: bool = False) -> Iterator[Term]:
    """Yield each term within `term` once. Rules and states are entered only with `follow`."""
    found, seen = [term], {term}
    for current in found:
        yield current
        inner: Iterable[Term] = ()
        match current:
            case Sequence(parts) | Either(parts) | Both(parts):
                inner = parts
            case Not(part) | Repeat(part):
                inner = (part,)
            case Rule(_, body) if follow:
                inner = (body,)
            case State(_, edges) if follow:
                inner = [end for edge in edges for end in edge]
        for part in inner:
            if part not in seen:
                seen.add(part)
                found.append(part)


def substitute(term: Term, replace: Callable[[Chars | Rule | State], Term]) -> Term:
    """Rebuild a term that has no `Both` or `Not`, with its leaves replaced."""
    match term:
        case Sequence(parts):
            return sequence(*(substitute(part, replace) for part in parts))
        case Either(options):
            return either(*(substitute(option, replace) for option in options))
        case Repeat(part, least, most):
            return repeat(substitute(part, replace), least, most)
    assert not isinstance(term, Both | Not)
    return replace(term)


def without_dead_ends(root: Term) -> Term:
    """Cut out every rule and state that can never finish, so that any prefix can be completed."""
    nodes = [term for term in walk(root, follow=True) if isinstance(term, Rule | State)]
    dead = set(nodes)

    def alive(term: Term) -> Term:
        return substitute(term, lambda leaf: NOTHING if leaf in dead else leaf)

    def live_edges(state: State) -> list[tuple[Term, State]]:
        edges = [(alive(label), target) for label, target in state.edges if target not in dead]
        return [edge for edge in edges if edge[0] is not NOTHING]

    def finishes(node: Rule | State) -> bool:
        if isinstance(node, Rule):
            return alive(node.body) is not NOTHING
        return node.accepting or bool(live_edges(node))

    before = None
    while before != len(dead):
        before = len(dead)
        for node in reversed(nodes):
            if node in dead and finishes(node):
                dead.remove(node)
    for node in nodes:
        if isinstance(node, Rule):
            node.body = alive(node.body)
        else:
            node.edges = live_edges(node)
    return alive(root)
