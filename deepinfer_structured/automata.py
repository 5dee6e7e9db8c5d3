"""From terms to deterministic automata, by Brzozowski's derivatives.

This is how a pattern meets a length, or a range a multiple: neither library can intersect.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from deepinfer_core.api import RequestError
from deepinfer_structured.language import (
    ANY_CHAR,
    EMPTY,
    NOTHING,
    Both,
    Chars,
    Either,
    Not,
    Ranges,
    Repeat,
    Sequence,
    State,
    Term,
    both,
    chars,
    complement,
    either,
    nullable,
    outside,
    repeat,
    sequence,
    substitute,
    walk,
    without_dead_ends,
)

MAX_STATES = 20_000

_Edges = dict[Term, list[tuple[int, int]]]


class TooManyStates(RequestError):
    def __init__(self) -> None:
        super().__init__(f"its automaton has more than {MAX_STATES:,} states")


def matches(term: Term, text: str) -> bool:
    for character in text:
        term = _derive(term, ord(character))
    return nullable(term)


def plain(term: Term, spell: Callable[[Chars], Term] = lambda members: members) -> Term:
    """Rewrite a term that has no rules without `Both` or `Not`, spelling its characters anew."""
    if any(isinstance(part, Both | Not | State) for part in walk(term)):
        return automaton(term, spell)
    return substitute(term, lambda leaf: spell(leaf) if isinstance(leaf, Chars) else leaf)


def automaton(
    term: Term, spell: Callable[[Chars], Term] = lambda members: members, limit: int = MAX_STATES
) -> Term:
    """Return the first state of an automaton for a term that has no rules, or `NOTHING`."""
    table: dict[Term, _Edges] = {term: {}}
    found = [term]
    for current in found:
        edges = table[current] = defaultdict(list)
        for ranges in _partition(_first(current)):
            target = _derive(current, ranges[0][0])
            if target is NOTHING:
                continue
            edges[target] += ranges
            if target not in table:
                table[target] = {}
                found.append(target)
        if len(found) > limit:
            raise TooManyStates
    start = _merge_twins(table, term)
    states = {current: State(nullable(current)) for current in table}
    for current, state in states.items():
        for target, members in table[current].items():
            label = chars(members)
            assert isinstance(label, Chars)
            state.edges.append((spell(label), states[target]))
    return without_dead_ends(states[start])


def _merge_twins(table: dict[Term, _Edges], start: Term) -> Term:
    """Merge states that have the same edges, since the libraries pay for each. Return the start."""
    merged: dict[Term, Term] = {}

    def survivor(term: Term) -> Term:
        while term in merged:
            term = merged[term]
        return term

    before = None
    while before != len(table):
        before = len(table)
        twins: dict[object, Term] = {}
        for current in reversed(list(table)):
            edges: _Edges = defaultdict(list)
            for target, ranges in table[current].items():
                edges[survivor(target)] += ranges
            table[current] = edges
            behaviour = frozenset((target, outside(ranges)) for target, ranges in edges.items())
            twin = twins.setdefault((nullable(current), behaviour), current)
            if twin is not current:
                merged[current] = twin
                del table[current]
    return survivor(start)


@cache
def _derive(term: Term, code: int) -> Term:
    """Return what may follow a first character."""
    match term:
        case Chars():
            return EMPTY if code in term else NOTHING
        case Sequence(parts):
            options = []
            for index, part in enumerate(parts):
                if (rest := _derive(part, code)) is not NOTHING:
                    options.append(sequence(rest, *parts[index + 1 :]))
                if not nullable(part):
                    break
            return either(*options)
        case Either(members):
            return either(*(_derive(part, code) for part in members))
        case Both(members):
            return both(*(_derive(part, code) for part in members))
        case Not(part):
            return complement(_derive(part, code))
        case Repeat(part, least, most):
            others = repeat(part, max(least - 1, 0), None if most is None else most - 1)
            return sequence(_derive(part, code), others)
    assert isinstance(term, State)
    return either(*(sequence(_derive(label, code), target) for label, target in term.edges))


@cache
def _first(term: Term) -> frozenset[Chars]:
    """Return the sets of characters that `_derive` would look in."""
    leading: list[Term] = []
    match term:
        case Chars():
            return frozenset([term])
        case Sequence(parts):
            for part in parts:
                leading.append(part)
                if not nullable(part):
                    break
        case Either(members) | Both(members):
            leading += members
        case Not(part) | Repeat(part):
            leading.append(part)
        case State(_, edges):
            leading += (label for label, _ in edges)
    return frozenset().union(*map(_first, leading))


@cache
def _partition(sets: frozenset[Chars]) -> list[Ranges]:
    """Split the characters into blocks that none of `sets` tells apart."""
    blocks = [ANY_CHAR.ranges]
    for members in sets:
        others = outside(members.ranges)
        halves = (
            outside(outside(block) + side) for block in blocks for side in (members.ranges, others)
        )
        blocks = [half for half in halves if half]
    return blocks
