"""Grammars of tool calls, from the JSON that the engine sends to terms."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from deepinfer_core.api import RequestError
from deepinfer_structured.automata import plain
from deepinfer_structured.language import (
    ANY_CHAR,
    ANYTHING,
    NOTHING,
    Chars,
    Repeat,
    Rule,
    State,
    Term,
    both,
    chars,
    complement,
    either,
    literal,
    one_of,
    outside,
    repeat,
    sequence,
    substitute,
    walk,
    without_dead_ends,
)
from deepinfer_structured.schema.grammar import Tags, read_object
from deepinfer_structured.schema.strings import MAX_LENGTH_WITH_ESCAPES


class CallReader:
    """`stand_ins` has the character that each marker token spells here: see `StandIns`."""

    def __init__(
        self, stand_ins: Mapping[str, str], answer: Term, *, max_whitespace: int, recursive: bool
    ) -> None:
        self._stand_ins, self._answer = stand_ins, answer
        self._max_whitespace, self._recursive = max_whitespace, recursive
        self._reserved = tuple((ord(each), ord(each)) for each in stand_ins.values())
        self._any_text = repeat(chars(outside(self._reserved)))
        # Each state of a bare string takes a pass over the vocabulary, so the tools share them.
        self._shared_tags = cache(self._tags)

    def read(self, data: Any) -> Term:
        match data:
            case str():
                return literal(self._marked(data))
            case ["series", *parts]:
                return sequence(*map(self.read, parts))
            case ["one of", *options]:
                return either(*map(self.read, options))
            case ["repeated", part, least, most]:
                inner = self.read(part)
                shared = inner if isinstance(part, str) else Rule("a repeated part", inner)
                return repeat(shared, least, most)
            case ["object", schema, strict, label, tags]:
                return self._object(schema, strict, label, tags and self._shared_tags(*tags))
            case ["prose", without, at_start]:
                return Rule("text", plain(self._prose(without, at_start)))
        return self._without_markers(self._answer)

    def _marked(self, text: str) -> str:
        for spelling, stand_in in self._stand_ins.items():
            text = text.replace(spelling, stand_in)
        return text

    def _prose(self, without: list[str], at_start: bool = False) -> Term:
        # No text holds a marker token, so only the tags that have none need ruling out.
        spelled = either(*(literal(tag) for tag in without if self._marked(tag) == tag))
        before = repeat(one_of(" \n")) if at_start else ANYTHING
        return both(self._any_text, complement(sequence(before, spelled, ANYTHING)))

    def _object(self, schema: str, strict: bool, label: str, tags: Tags | None) -> Term:
        def read(text: str) -> Term:
            term = read_object(
                text, tags, max_whitespace=self._max_whitespace, recursive=self._recursive
            )
            if (term := without_dead_ends(term)) is NOTHING:
                raise RequestError("no object can satisfy it")
            return term

        if not strict:
            with suppress(RequestError):
                return read(schema)
            return read("{}")
        try:
            return read(schema)
        except RequestError as error:
            raise RequestError(f"{label}: {error}") from None

    def _tags(self, start: str, string_label: str, json_label: str, end: str) -> Tags:
        prose = self._prose([end.strip()])

        def bare(values: Term) -> Term:
            if (
                isinstance(values, Repeat)
                and values.part is ANY_CHAR
                and (values.most or values.least) > MAX_LENGTH_WITH_ESCAPES
            ):
                # xgrammar can count characters only up to one that is not among them.
                ends = [(ord(first), ord(first)) for first in (end[0], end.strip()[0])]
                return repeat(chars(outside([*self._reserved, *ends])), values.least, values.most)
            return plain(both(values, prose))

        @cache
        def string(values: Term) -> Term:
            return Rule("a string", sequence(bare(values), self.read(end)))

        @cache
        def name(names: Term) -> Term:
            label = sequence(ANYTHING, one_of(string_label[0] + json_label[0] + "\n"), ANYTHING)
            return Rule("a name", plain(both(names, self._any_text, complement(label))))

        read = self.read
        return Tags(read(start), read(string_label), read(json_label), read(end), name, string)

    def _without_markers(self, root: Term) -> Term:
        """A pattern's `.` would otherwise let a marker token through, as one character."""

        def narrow(leaf: Chars | Rule | State) -> Term:
            if not isinstance(leaf, Chars):
                return leaf
            return chars(outside(outside(leaf.ranges) + self._reserved))

        for term in list(walk(root, follow=True)):
            if isinstance(term, Rule):
                term.body = substitute(term.body, narrow)
            elif isinstance(term, State):
                term.edges = [(substitute(label, narrow), target) for label, target in term.edges]
        return substitute(root, narrow)
