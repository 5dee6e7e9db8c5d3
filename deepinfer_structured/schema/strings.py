"""From the values of strings to their spellings in JSON."""

from __future__ import annotations

import json
from functools import cache

from deepinfer_structured.automata import plain
from deepinfer_structured.language import (
    ANY_CHAR,
    ANYTHING,
    NOTHING,
    Chars,
    Repeat,
    Term,
    chars,
    either,
    literal,
    one_of,
    outside,
    repeat,
    sequence,
)
from deepinfer_structured.patterns import full_match

MAX_LENGTH_WITH_ESCAPES = 32

_QUOTE = one_of('"')
_MUST_ESCAPE = ((0, 0x1F), (ord('"'), ord('"')), (ord("\\"), ord("\\")))
_UNESCAPED = chars(outside(_MUST_ESCAPE))
_ESCAPE = (
    r'\\(?:["\\/bfnrt]|u(?:[0-9a-cA-CeEfF]H{3}|[dD][0-7]H{2}|[dD][89abAB]H{2}\\u[dD][c-fC-F]H{2}))'
).replace("H", "[0-9a-fA-F]")


def quoted(values: Term) -> Term:
    """Return the JSON strings that have these values."""
    if values is ANYTHING:
        inner = repeat(either(_UNESCAPED, full_match(_ESCAPE)))
    elif (
        isinstance(values, Repeat)
        and values.part is ANY_CHAR
        and (values.most or values.least) > MAX_LENGTH_WITH_ESCAPES
    ):
        # xgrammar can count plain characters. With escapes it needs a mask for each position.
        inner = repeat(_UNESCAPED, values.least, values.most)
    else:
        inner = plain(values, _spell)
    return sequence(_QUOTE, inner, _QUOTE)


@cache
def _spell(members: Chars) -> Term:
    """Give each character one spelling, so that two keys are equal only if their texts are."""
    unescaped = chars(outside(outside(members.ranges) + _MUST_ESCAPE))
    codes = [code for low, high in _MUST_ESCAPE for code in range(low, high + 1) if code in members]
    escapes = [json.dumps(chr(code))[2:-1] for code in codes]
    if unescaped is not NOTHING:  # A \u00XX would add five states to every position.
        escapes = [escape for escape in escapes if len(escape) == 1]
    return either(unescaped, sequence(one_of("\\"), either(*map(literal, escapes))))
