"""References, combinations and negation, multiplied out into cases of simple facts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from deepinfer_core.api import RequestError
from deepinfer_structured.language import ANYTHING, NOTHING, complement, either
from deepinfer_structured.schema.document import Demand, Document
from deepinfer_structured.schema.facts import (
    ALWAYS,
    NEVER,
    Case,
    Cases,
    Evaluated,
    Items,
    Key,
    Properties,
    Property,
    Unenforceable,
    every,
)
from deepinfer_structured.schema.keywords import clauses, unenforceable

MAX_CASES = 1_024

_UNEVALUATED = {"array": "unevaluatedItems", "object": "unevaluatedProperties"}


class _TooManyCases(RequestError):
    def __init__(self) -> None:
        super().__init__(f"it combines into more than {MAX_CASES:,} cases")


class Logic:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[tuple[Demand, str], Cases] = {}
        self._open: set[tuple[Demand, str]] = set()

    def cases(self, demands: Iterable[Demand], kind: str) -> Cases:
        """Return the ways in which a value of one kind can meet all of `demands`."""
        return self._all(self._cases(demand, kind) for demand in demands)

    def _cases(self, demand: Demand, kind: str) -> Cases:
        schema = self._document[demand]
        if isinstance(schema, bool):
            return ALWAYS if schema == demand.holds else NEVER
        if (key := (demand, kind)) not in self._known:
            if key in self._open:
                raise RequestError(f"a $ref leads from {demand.path} straight back to it")
            self._open.add(key)
            expand = self._met if demand.holds else self._broken
            self._known[key] = expand(demand, schema, kind)
            self._open.remove(key)
        return self._known[key]

    def _met(self, place: Demand, schema: dict[str, Any], kind: str) -> Cases:
        cases = self._all(held for held, _ in clauses(place, schema, kind))
        for keyword in schema:
            try:
                cases = self._all([cases, *self._applied(place, keyword, kind)]) if cases else NEVER
            except _TooManyCases as error:
                raise place.refusal(keyword, error) from None
        if (keyword := _UNEVALUATED.get(kind, "")) and keyword in schema:
            return [_with_unevaluated(case, place.at(keyword), kind) for case in cases]
        return cases

    def _broken(self, place: Demand, schema: dict[str, Any], kind: str) -> Cases:
        ways = [case for _, broken in clauses(place, schema, kind) for case in broken]
        if () in ways:
            return ALWAYS
        for keyword in schema:
            ways += self._applied_and_broken(place, keyword, kind)
        if (keyword := _UNEVALUATED.get(kind, "")) and keyword in schema:
            ways += unenforceable(place, keyword)
        # One broken keyword is enough, so those that we cannot break matter only if they are all.
        ways = [way for way in ways if not every(Unenforceable, way)] or ways
        return _any([tuple(f for f in way if not isinstance(f, Evaluated)) for way in ways])

    def _applied(self, place: Demand, keyword: str, kind: str) -> Iterator[Cases]:
        """Yield what a keyword asks for by applying other schemas to the same value."""
        schema, inner = self._document[place], place.at(keyword)
        match keyword:
            case "$ref" | "$dynamicRef":
                yield self._referred(place, keyword, kind)
            case "allOf":
                yield self.cases(self._branches(inner), kind)
            case "anyOf":
                yield _any(*(self._cases(branch, kind) for branch in self._branches(inner)))
            case "oneOf":
                branches = self._branches(inner)
                alone = ([one, *(~b for b in branches if b != one)] for one in branches)
                yield _any(*(self.cases(demands, kind) for demands in alone))
            case "not":
                yield self._cases(~inner, kind)
            case "if" if "then" in schema or "else" in schema:
                arms = ((inner, "then"), (~inner, "else"))
                taken = ([test, place.at(arm)] if arm in schema else [test] for test, arm in arms)
                yield _any(*(self.cases(demands, kind) for demands in taken))
            case "dependentSchemas" if kind == "object":
                for name in schema[keyword]:
                    present = self._all([[(Key(name, True),)], self._cases(inner.at(name), kind)])
                    yield [(Key(name, False),), *present]

    def _applied_and_broken(self, place: Demand, keyword: str, kind: str) -> Iterator[Case]:
        schema, inner = self._document[place], place.at(keyword)
        ways: list[list[Demand]] = []
        match keyword:
            case "$ref" | "$dynamicRef":
                yield from self._referred(place, keyword, kind)
            case "allOf":
                ways = [[~branch] for branch in self._branches(inner)]
            case "anyOf" | "oneOf":
                branches = self._branches(inner)
                ways = [[~branch for branch in branches]]
                if keyword == "oneOf":
                    ways += [[a, b] for a in branches for b in branches if a < b]
            case "not":
                ways = [[inner]]
            case "if":
                arms = ((inner, "then"), (~inner, "else"))
                ways = [[test, ~place.at(arm)] for test, arm in arms if arm in schema]
            case "dependentSchemas" if kind == "object":
                for name in schema[keyword]:
                    yield from self._all([[(Key(name, True),)], self._cases(~inner.at(name), kind)])
        for demands in ways:
            yield from self.cases(demands, kind)

    def _referred(self, place: Demand, keyword: str, kind: str) -> Cases:
        target = self._document.follow(place, keyword)
        if isinstance(target, bool):
            return ALWAYS if target == place.holds else NEVER
        return self._cases(Demand(target.path, place.holds), kind)

    def _branches(self, place: Demand) -> list[Demand]:
        return [place.at(index) for index in range(len(self._document[place]))]

    def _all(self, conditions: Iterable[Cases]) -> Cases:
        cases = ALWAYS
        for options in conditions:
            joined = (
                tuple(dict.fromkeys(case + option))
                for case in cases
                for option in self._told_apart(case, options) or options
            )
            cases = [case for case in dict.fromkeys(joined) if _consistent(case)]
            if len(cases) > MAX_CASES:
                raise _TooManyCases
            if not cases:
                break
        return cases

    def _told_apart(self, case: Case, options: Cases) -> Cases:
        """Find an option that asks only for a property whose constant value `case` already fixes.

        That is the tag of a tagged union. Following every other way in which one member could
        differ from the rest would take a number of cases that is exponential in the members.
        """
        for option in options:
            match option:
                case (Key(name, True), Property(other, demand)) if other == name:
                    for fact in every(Property, case):
                        tags = self._constants(fact.demand) if fact.name == name else []
                        if tags and all(self._document.meets(tag, demand) for tag in tags):
                            return [(Key(name, True),)]
        return NEVER

    def _constants(self, demand: Demand) -> list[Any]:
        """Return values among which are all that `demand` allows, if it lists them."""
        schema = self._document[demand]
        if not demand.holds or isinstance(schema, bool):
            return []
        if "$ref" in schema and not isinstance(to := self._document.follow(demand, "$ref"), bool):
            schema = self._document[to]
        return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _any(*options: Cases) -> Cases:
    cases = list(dict.fromkeys(case for option in options for case in option))
    return ALWAYS if () in cases else cases


def _consistent(case: Case) -> bool:
    keys = every(Key, case)
    return len({key.name for key in keys}) == len(keys)


def _with_unevaluated(case: Case, demand: Demand, kind: str) -> Case:
    evaluated = every(Evaluated, case)
    if kind == "object":
        others = complement(either(*(fact.names for fact in evaluated)))
        return (*case, Properties(others, demand), Evaluated(ANYTHING))
    if any(fact.items is None for fact in evaluated):
        return case
    start = max((fact.items or 0 for fact in evaluated), default=0)
    return (*case, Items(demand, start), Evaluated(NOTHING, None))
