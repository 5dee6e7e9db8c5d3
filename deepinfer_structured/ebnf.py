"""Grammars in the notation of llama.cpp and xgrammar (GBNF), which start at the rule `root`.

We read them ourselves to remove dead ends, and because xgrammar's reader lets characters beyond
ASCII through a negated class and treats a lookahead as a hint.
"""

from __future__ import annotations

import re

from deepinfer_core.api import RequestError
from deepinfer_structured.language import (
    ANY_CHAR,
    NOTHING,
    Repeat,
    Rule,
    Term,
    chars,
    either,
    literal,
    outside,
    repeat,
    sequence,
    substitute,
    walk,
)

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
      | (?P<head>[A-Za-z_][\w.-]*)\s*::=
      | (?P<name>[A-Za-z_][\w.-]*)
      | "(?P<string>(?:[^"\\\n]|\\.)*)"
      | \[(?P<class>(?:[^\]\\\n]|\\.)*)\]
      | (?P<count>[*+?]|\{\s*\d{1,9}\s*(?:,\s*(?:\d{1,9}\s*)?)?\})
      | (?P<mark>.)""",
    re.VERBOSE,
)
_CHARACTER = r"(?:\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.)"
_ESCAPES = dict(zip("0abefnrtv", "\0\a\b\x1b\f\n\r\t\v", strict=True))
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def read_grammar(source: str) -> Term:
    return _Reader(source).grammar()


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self._tokens = [token for token in _TOKEN.finditer(source) if token.lastgroup != "space"]
        self._tokens.reverse()
        self._position = 0
        self._rules: dict[str, Rule] = {}

    def grammar(self) -> Term:
        root = self._rule("root")
        defined: set[str] = set()
        while self._tokens:
            if (name := self._take("head")) is None:
                raise self._unexpected()
            if name in defined:
                raise self._error(f"the rule {name} is defined twice")
            defined.add(name)
            self._rule(name).body = self._choice()
        if missing := [name for name in self._rules if name not in defined]:
            raise RequestError(f"the rule {missing[0]} is not defined")

        # A repeat of plain characters gets far quicker masks than a repeat of a rule.
        simple: dict[Term, Term] = {
            rule: rule.body
            for rule in self._rules.values()
            if len(parts := list(walk(rule.body))) < 32
            and not any(isinstance(part, Rule | Repeat) for part in parts)
        }
        for rule in self._rules.values():
            rule.body = substitute(rule.body, lambda leaf: simple.get(leaf, leaf))
        return root

    def _rule(self, name: str) -> Rule:
        return self._rules.setdefault(name, Rule(f"the rule {name}", NOTHING))

    def _choice(self) -> Term:
        options = [self._sequence()]
        while self._take("mark", "|"):
            options.append(self._sequence())
        return either(*options)

    def _sequence(self) -> Term:
        parts = []
        while (part := self._atom()) is not None:
            while count := self._take("count"):
                part = repeat(part, *self._bounds(count))
            parts.append(part)
        return sequence(*parts)

    def _atom(self) -> Term | None:
        if name := self._take("name"):
            return self._rule(name)
        if (text := self._take("string")) is not None:
            return literal("".join(chr(self._code(c)) for c in re.findall(_CHARACTER, text)))
        if (members := self._take("class")) is not None:
            pairs = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members.removeprefix("^"))
            ranges = [(self._code(low), self._code(high or low)) for low, high in pairs]
            if any(low > high for low, high in ranges):
                raise self._error(f"a range in [{members}] runs backwards")
            return chars(outside(ranges) if members.startswith("^") else ranges)
        if self._take("mark", "."):
            return ANY_CHAR
        if self._take("mark", "("):
            inner = self._choice()
            if not self._take("mark", ")"):
                raise self._unexpected()
            return inner
        return None

    def _bounds(self, count: str) -> tuple[int, int | None]:
        if count in _COUNTS:
            return _COUNTS[count]
        limits = [limit.strip() for limit in count[1:-1].split(",")]
        least, most = int(limits[0]), int(limits[-1]) if limits[-1] else None
        if most is not None and most < least:
            raise self._error(f"{count} runs backwards")
        return least, most

    def _code(self, character: str) -> int:
        last = character[-1]
        if len(character) == 1 or (len(character) == 2 and not last.isalnum()):
            return ord(last)
        if len(character) == 2 and last in _ESCAPES:
            return ord(_ESCAPES[last])
        if len(character) > 2 and (code := int(character[2:], 16)) <= 0x10FFFF:
            return code
        raise self._error(f"{character} is not a known escape")

    def _take(self, kind: str, text: str | None = None) -> str | None:
        if not self._tokens or (found := self._tokens[-1][kind]) is None:
            return None
        if text is not None and found != text:
            return None
        self._position = self._tokens.pop().start()
        return found

    def _unexpected(self) -> RequestError:
        if not self._tokens:
            return self._error("a parenthesis is not closed")
        self._position = self._tokens[-1].start()
        return self._error(f"unexpected {self._tokens[-1][0][:40]!r}")

    def _error(self, problem: str) -> RequestError:
        line = self._source.count("\n", 0, self._position) + 1
        return RequestError(f"line {line}: {problem}")
