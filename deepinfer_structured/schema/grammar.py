"""From cases of facts to the JSON texts that meet them."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from deepinfer_core.api import RequestError
from deepinfer_structured.automata import MAX_STATES, TooManyStates, automaton, matches, plain
from deepinfer_structured.language import (
    ANY_CHAR,
    ANYTHING,
    EMPTY,
    NOTHING,
    Rule,
    State,
    Term,
    both,
    complement,
    either,
    literal,
    longest,
    one_of,
    repeat,
    sequence,
)
from deepinfer_structured.schema import numbers
from deepinfer_structured.schema.document import ROOT, Demand, Document
from deepinfer_structured.schema.facts import (
    KINDS,
    Among,
    Case,
    Items,
    Key,
    Names,
    Properties,
    Property,
    Tally,
    Text,
    Unenforceable,
    every,
    size_of,
)
from deepinfer_structured.schema.logic import Logic
from deepinfer_structured.schema.strings import quoted

_Goal = tuple[Demand, ...]
"""All that one value has to meet."""

_Member = Callable[[str | Term, _Goal], Term]
"""Writes a property, given its name or the names that it may have, and its value's goal."""

_Place = TypeVar("_Place", bound=Hashable)

_FREE_DEPTH = 2
_MAX_UNROLLED_ITEMS = 64
_WORDS = {"null": literal("null"), "boolean": either(literal("true"), literal("false"))}
_LOOKS_LIKE = _WORDS | {
    "number": sequence(one_of("-0123456789"), repeat(one_of("+-.0123456789Ee"))),
    "array": sequence(literal("["), ANYTHING),
    "object": sequence(literal("{"), ANYTHING),
}


def read_schema(text: str, *, max_whitespace: int, recursive: bool) -> Term:
    """Return JSON texts that the schema accepts.

    Unless `recursive`, the result has to fit one finite automaton. Then whitespace is at most a
    space, and a value that the schema leaves free is a scalar or a flat array or object.
    """
    return _Translator(Document(text), max_whitespace, recursive).translate()


class Tags(NamedTuple):
    """How an object's properties are written where they are not JSON: see `api.grammar.Fields`."""

    start: Term
    string_label: Term
    json_label: Term
    end: Term
    name: Callable[[Term], Term]
    """From names that the schema leaves open to those that can be written."""
    string: Callable[[Term], Term]
    """Likewise for a string's values, with `end` after them."""


def read_object(text: str, tags: Tags | None, *, max_whitespace: int, recursive: bool) -> Term:
    """Return the objects that the schema accepts: in JSON, or else with these tags."""
    return _Translator(Document(text), max_whitespace, recursive).translate_object(tags)


class _UncountableKeys(Exception):
    """An object needs several keys that the schema does not name, and they might repeat."""


class _Translator:
    def __init__(self, document: Document, max_whitespace: int, recursive: bool) -> None:
        self._document = document
        self._logic = Logic(document)
        if recursive:
            self._space = Rule("whitespace", repeat(one_of(" \t\n"), 0, max_whitespace))
        else:
            self._space = Rule("whitespace", repeat(one_of(" "), 0, min(max_whitespace, 1)))
        self._comma = sequence(literal(","), self._space)
        self._colon = sequence(literal(":"), self._space)
        self._scalars: dict[tuple[Term, bool], Term] = {}
        self._rules: dict[_Goal, Rule] = {}
        self._pending: list[_Goal] = []
        if not recursive:
            self._rules[()] = Rule("a free value", NOTHING)
            for _ in range(_FREE_DEPTH):
                self._rules[()] = Rule("a free value", self._body(()))

    def translate(self) -> Term:
        root = self._value((ROOT,))
        self._fill_rules()
        return root

    def translate_object(self, tags: Tags | None) -> Term:
        options = []
        with self._blaming((ROOT,)):
            for case in self._logic.cases((ROOT,), "object"):
                if tags is None:
                    options.append(self._case((ROOT,), "object", case))
                    continue
                if every(Among, case):
                    raise RequestError("this model's calls cannot be held to a list of objects")
                _refuse_unenforceable(case)
                options.append(
                    self._members(case, partial(self._tagged, tags), EMPTY, EMPTY, EMPTY)
                )
        self._fill_rules()
        return Rule("an object", either(*options))

    def _fill_rules(self) -> None:
        for goal in self._pending:
            with self._blaming(goal):
                self._rules[goal].body = self._body(goal)

    @contextmanager
    def _blaming(self, goal: _Goal) -> Iterator[None]:
        try:
            yield
        except _UncountableKeys:
            raise goal[0].refusal("minProperties", "a grammar cannot compare keys") from None
        except TooManyStates as error:
            schema = self._document[goal[0]]
            keywords = ", ".join(schema) if isinstance(schema, dict) else "the schema"
            place = goal[0].path
            raise RequestError(f"{keywords} at {place} cannot be enforced: {error}") from None

    def _value(self, goal: _Goal) -> Term:
        goal = tuple(dict.fromkeys(goal))
        if goal not in self._rules:
            name = f"the $ref to the schema of {goal[0].path}" if goal else "a free value"
            self._rules[goal] = Rule(name, NOTHING)
            self._pending.append(goal)
        return self._rules[goal]

    def _body(self, goal: _Goal, kinds: Iterable[str] = KINDS) -> Term:
        cases = ((kind, case) for kind in kinds for case in self._logic.cases(goal, kind))
        return either(*(self._case(goal, kind, case) for kind, case in cases))

    def _case(self, goal: _Goal, kind: str, case: Case) -> Term:
        if every(Among, case):
            return either(*map(self._constant, self._listed(goal, case)))
        _refuse_unenforceable(case)
        if kind == "array":
            return self._array(case)
        if kind == "object":
            return self._object(case)
        if kind == "string":
            return self._scalar(_strings(case), string=True)
        conditions = [fact.term for fact in every(Text, case)]
        if kind != "number":
            return self._scalar(both(_WORDS[kind], *conditions))
        if numbers.INTEGER not in conditions:
            conditions.append(numbers.COMPARABLE if conditions else numbers.ANY_NUMBER)
        return self._scalar(both(*conditions))

    def _listed(self, goal: _Goal, case: Case) -> list[Any]:
        values = min(every(Among, case), key=lambda fact: len(fact.texts)).values
        return [one for one in values if all(self._document.meets(one, d) for d in goal)]

    def _scalar(self, term: Term, *, string: bool = False) -> Term:
        if (term, string) not in self._scalars:
            self._scalars[term, string] = Rule("a scalar", quoted(term) if string else plain(term))
        return self._scalars[term, string]

    def _constant(self, value: Any) -> Term:
        if isinstance(value, str):
            return quoted(literal(value))
        if isinstance(value, list):
            brackets, members = "[]", [self._constant(item) for item in value]
        elif isinstance(value, dict):
            brackets = "{}"
            members = [
                sequence(self._constant(name), self._colon, self._constant(inner))
                for name, inner in value.items()
            ]
        else:
            return literal(json.dumps(value))
        parts = (sequence(self._lead(index), member) for index, member in enumerate(members))
        return sequence(literal(brackets[0]), *parts, self._space, literal(brackets[1]))

    def _lead(self, count: int) -> Term:
        """Return what stands before a member that has `count` others before it."""
        return self._comma if count else self._space

    def _array(self, case: Case) -> Term:
        size, ranges, tallies = size_of(case), every(Items, case), every(Tally, case)
        # From this index on, all items are alike.
        alike = max([1, *(r.stop or r.start for r in ranges), *(tally.start for tally in tallies)])
        last = max(alike, size.least, size.most or 0)
        close = sequence(self._space, literal("]"))

        def moves(place: tuple[int, tuple[int, ...]]) -> Iterator[tuple[Term, Any]]:
            index, counts = place
            goal = tuple(r.demand for r in ranges if r.start <= index < (r.stop or index + 1))
            if index == alike and last > _MAX_UNROLLED_ITEMS and not tallies:
                most = None if size.most is None else size.most - index
                item = sequence(self._comma, self._value(goal))
                yield sequence(repeat(item, max(size.least - index, 0), most), close), None
                return
            enough = (n >= tally.size.least for n, tally in zip(counts, tallies, strict=True))
            if index >= size.least and all(enough):
                yield close, None
            if size.most is None or index < size.most:
                choices = (_count(*pair, index) for pair in zip(tallies, counts, strict=True))
                for outcome in itertools.product(*choices):
                    demands = tuple(demand for asked, _ in outcome for demand in asked)
                    after = min(index + 1, last), tuple(count for _, count in outcome)
                    yield sequence(self._lead(index), self._value(goal + demands)), after

        return sequence(literal("["), _explore((0, (0,) * len(tallies)), moves))

    def _object(self, case: Case) -> Term:
        close = sequence(self._space, literal("}"))
        members = self._members(case, self._property, self._space, self._comma, close)
        return sequence(literal("{"), members)

    def _property(self, name: str | Term, goal: _Goal) -> Term:
        key = self._constant(name) if isinstance(name, str) else self._scalar(name, string=True)
        return sequence(key, self._colon, self._value(goal))

    def _tagged(self, tags: Tags, name: str | Term, goal: _Goal) -> Term:
        kinds = [kind for kind in KINDS if kind != "string" and self._logic.cases(goal, kind)]
        values = self._string_values(goal)
        if tags.string_label is tags.json_label:
            values = both(values, complement(either(*(_LOOKS_LIKE[kind] for kind in kinds))))
        strings = tags.string(values)
        others = Rule("a value", self._body(goal, kinds))
        value = either(
            sequence(tags.string_label, strings), sequence(tags.json_label, others, tags.end)
        )
        key = literal(name) if isinstance(name, str) else tags.name(name)
        return sequence(tags.start, key, value)

    def _members(self, case: Case, write: _Member, first: Term, comma: Term, close: Term) -> Term:
        """Named properties come in the schema's order, and any others after them."""
        size, declared, groups = size_of(case), every(Property, case), every(Properties, case)
        required = {key.name: key.present for key in every(Key, case)}
        names = list(dict.fromkeys([*(fact.name for fact in declared), *required]))
        allowed = both(*(self._string_values((fact.demand,)) for fact in every(Names, case)))
        # A schema that describes some properties and is silent on the rest gets only those.
        described = groups or any(fact.demand.holds for fact in declared)
        if described and size.least <= len(names):
            unnamed = both(allowed, either(*(group.names for group in groups)))
        else:
            unnamed = allowed
        unnamed = both(unnamed, complement(either(*map(literal, names))))
        other = self._others(write, unnamed, groups, ())
        if size.least > len(names) + 1 and other is not NOTHING:
            raise _UncountableKeys
        last = max(1, size.least, size.most or 0)

        def named(name: str) -> Term:
            if required.get(name) is False or not matches(allowed, name):
                return NOTHING
            goal = [fact.demand for fact in declared if fact.name == name]
            goal += [group.demand for group in groups if matches(group.names, name)]
            return write(name, tuple(goal))

        members = [named(name) for name in names]

        def moves(place: tuple[int, int]) -> Iterator[tuple[Term, Any]]:
            index, count = place
            room, lead = size.most is None or count < size.most, comma if count else first
            if index < len(names):
                if not required.get(names[index]):
                    yield EMPTY, (index + 1, count)
                if room:
                    after = index + 1, min(count + 1, last)
                    yield sequence(lead, members[index]), after
                return
            if count >= size.least:
                yield close, None
            # Other keys may repeat, so together they count as one towards the minimum.
            if room and count + 1 >= size.least:
                most = None if size.most is None else size.most - count - 1
                more = repeat(sequence(comma, other), 0, most)
                yield sequence(lead, other, more, close), None

        return _explore((0, 0), moves)

    def _others(self, write: _Member, names: Term, groups: list[Properties], goal: _Goal) -> Term:
        """Return a property with one of `names`, split by which of `groups` take it in."""
        if automaton(names) is NOTHING or not any(self._logic.cases(goal, k) for k in KINDS):
            return NOTHING
        if not groups:
            return write(names, goal)
        group, *rest = groups
        return either(
            self._others(write, both(names, group.names), rest, (*goal, group.demand)),
            self._others(write, both(names, complement(group.names)), rest, goal),
        )

    def _string_values(self, goal: _Goal) -> Term:
        options: list[Term] = []
        for case in self._logic.cases(goal, "string"):
            if every(Among, case):
                options += map(literal, self._listed(goal, case))
            else:
                _refuse_unenforceable(case)
                options.append(_strings(case))
        return either(*options)


def _strings(case: Case) -> Term:
    size, texts = size_of(case), both(*(fact.term for fact in every(Text, case)))
    # To count characters multiplies the states, so a limit that cannot be passed is left out.
    most = size.most if size.most is not None and size.most < longest(texts) else None
    return both(repeat(ANY_CHAR, size.least, most), texts)


def _refuse_unenforceable(case: Case) -> None:
    if refused := every(Unenforceable, case):
        raise refused[0].error


def _count(tally: Tally, count: int, index: int) -> list[tuple[_Goal, int]]:
    """Return what the item at `index` could be asked to meet, each with the tally after it."""
    least, most = tally.size.least, tally.size.most
    if index < tally.start or (most is None and count >= least):
        return [((), count)]
    miss = () if most is None else (~tally.demand,)
    return [(miss, count), *([] if count == most else [((tally.demand,), count + 1)])]


def _explore(start: _Place, moves: Callable[[_Place], Iterator[tuple[Term, Any]]]) -> State:
    """Build an automaton from the moves out of each place. A move to None finishes."""
    states: dict[Any, State] = {None: State(True), start: State(False)}
    found = [start]
    for place in found:
        for label, target in moves(place):
            if target not in states:
                states[target] = State(False)
                found.append(target)
            states[place].edges.append((label, states[target]))
        if len(found) > MAX_STATES:
            raise TooManyStates
    return states[start]
