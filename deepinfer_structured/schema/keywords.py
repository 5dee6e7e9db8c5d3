"""What each keyword that looks at the value itself says, and what it takes to break it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from deepinfer_core.api import RequestError
from deepinfer_structured.language import (
    ANYTHING,
    NOTHING,
    Term,
    both,
    complement,
    either,
    literal,
    sequence,
)
from deepinfer_structured.patterns import full_match, search
from deepinfer_structured.schema import numbers
from deepinfer_structured.schema.document import Demand
from deepinfer_structured.schema.facts import (
    ALWAYS,
    NEVER,
    Among,
    Cases,
    Evaluated,
    Items,
    Key,
    Names,
    Properties,
    Property,
    Size,
    Tally,
    Text,
    Unenforceable,
    kind_of,
)
from deepinfer_structured.schema.formats import FORMATS, SHORT_FORMAT_LENGTH, SHORT_FORMATS

Clause = tuple[Cases, Cases]
"""The cases in which a condition holds, and those in which it does not."""

_OLDER_KEYWORDS = ("dependencies", "$recursiveRef", "divisibleBy", "extends", "disallow")


def clauses(place: Demand, schema: dict[str, Any], kind: str) -> Iterator[Clause]:
    """Yield the conditions that `schema` itself puts on a value of one kind."""
    for keyword, value in schema.items():
        try:
            yield from _clauses(place, schema, kind, keyword, value)
        except RequestError as error:
            refused = unenforceable(place, keyword, str(error))
            yield refused, refused


def unenforceable(place: Demand, keyword: str, reason: str = "it cannot be negated") -> Cases:
    return [(Unenforceable(place.refusal(keyword, reason)),)]


def _clauses(
    place: Demand, schema: dict[str, Any], kind: str, keyword: str, value: Any
) -> Iterator[Clause]:
    inner = place.at(keyword)
    not_negated = unenforceable(place, keyword)
    match kind, keyword:
        case _, "type":
            names = [value] if isinstance(value, str) else value
            if kind == "number" and "integer" in names and "number" not in names:
                yield [(Text(numbers.INTEGER),)], [(Text(numbers.NOT_INTEGER),)]
            else:
                yield (ALWAYS, NEVER) if kind in names else (NEVER, ALWAYS)
        case _, "const" | "enum":
            listed = [value] if keyword == "const" else value
            values = [one for one in listed if kind_of(one) == kind]
            if not values:
                yield NEVER, ALWAYS
            elif kind in ("array", "object"):
                yield [(Among.of(values),)], not_negated
            else:
                others = complement(either(*map(_spellings, values)))
                yield [(Among.of(values),)], [(Text(others),)]
        case _, _ if keyword in _OLDER_KEYWORDS:
            raise RequestError("it belongs to a draft before 2020-12")

        case "number", "minimum":
            yield _text(numbers.at_least(value))
        case "number", "exclusiveMinimum":
            yield _text(numbers.greater_than(value))
        case "number", "maximum":
            yield _text(complement(numbers.greater_than(value)))
        case "number", "exclusiveMaximum":
            yield _text(complement(numbers.at_least(value)))
        case "number", "multipleOf":
            yield _multiple_of(value, not_negated)

        case ("string", "minLength") | ("array", "minItems") | ("object", "minProperties"):
            yield [(Size(int(value)),)], [(Size(0, int(value) - 1),)] if value else NEVER
        case ("string", "maxLength") | ("array", "maxItems") | ("object", "maxProperties"):
            yield [(Size(0, int(value)),)], [(Size(int(value) + 1),)]
        case "string", "pattern":
            sure, possible = search(value, sure=True), search(value, sure=False)
            yield [(Text(sure),)], [(Text(complement(possible)),)]
        case "string", "format" if value in FORMATS:
            short = value in SHORT_FORMATS and schema.get("maxLength", 0) >= SHORT_FORMAT_LENGTH
            parts = SHORT_FORMATS[value] if short else [FORMATS[value]]
            # A validator may take it as a mere annotation, so breaking it proves nothing.
            yield [(Text(sequence(*map(full_match, parts))),)], NEVER

        case "array", "prefixItems":
            for index in range(len(value)):
                item = inner.at(index)
                held = Items(item, index, index + 1), Evaluated(NOTHING, index + 1)
                yield [held], [(Size(index + 1), Items(~item, index, index + 1))]
        case "array", "items":
            start = len(schema.get("prefixItems", ()))
            held = Items(inner, start), Evaluated(NOTHING, None)
            yield [held], [(Tally(~inner, Size(1), start),)]
        case "array", "contains":
            if least := int(schema.get("minContains", 1)):
                yield [(Tally(inner, Size(least)),)], [(Tally(inner, Size(0, least - 1)),)]
            if "maxContains" in schema:
                most = int(schema["maxContains"])
                yield [(Tally(inner, Size(0, most)),)], [(Tally(inner, Size(most + 1)),)]
        case "array", "uniqueItems" if value:
            if schema.get("maxItems", 2) > 1:
                raise RequestError("a grammar cannot compare items")

        case "object", "required":
            for name in value:
                yield [(Key(name, True),)], [(Key(name, False),)]
        case "object", "dependentRequired":
            for name, needs in value.items():
                with_all = tuple(Key(key, True) for key in (name, *needs))
                lacking = [(Key(name, True), Key(need, False)) for need in needs]
                yield [(Key(name, False),), with_all], lacking
        case "object", "properties":
            for name in value:
                wrong = Key(name, True), Property(name, ~inner.at(name))
                yield [(Property(name, inner.at(name)), Evaluated(literal(name)))], [wrong]
        case "object", "patternProperties":
            for pattern in value:
                matching = Properties(search(pattern, sure=False), inner.at(pattern))
                yield [(matching, Evaluated(search(pattern, sure=True)))], not_negated
        case "object", "additionalProperties":
            declared = either(
                *map(literal, schema.get("properties", ())),
                *(search(pattern, sure=True) for pattern in schema.get("patternProperties", ())),
            )
            yield [(Properties(complement(declared), inner), Evaluated(ANYTHING))], not_negated
        case "object", "propertyNames":
            yield [(Names(inner),)], not_negated


def _text(term: Term) -> Clause:
    return [(Text(term),)], [(Text(complement(term)),)]


def _spellings(value: str | float | None) -> Term:
    if isinstance(value, str):
        return literal(value)
    if value is None or isinstance(value, bool):
        return literal(Among.of([value]).texts[0])
    return numbers.equal_to(value)


def _multiple_of(step: float, not_negated: Cases) -> Clause:
    multiples = numbers.multiple_of(step)
    if multiples is None:
        reach = numbers.MAX_MODULUS
        nearest = (count * numbers.exact(step) for count in range(-reach, reach + 1))
        return [(Among.of(int(x) if x == int(x) else float(x) for x in nearest),)], not_negated
    held = both(multiples, numbers.INTEGER) if step == int(step) else multiples
    return [(Text(held),)], [(Text(complement(multiples)),)]
