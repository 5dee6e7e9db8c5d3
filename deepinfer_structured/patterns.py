"""Regular expressions, parsed by Python's own parser so that they mean what `re` says.

Dialects differ on `\\d`, `\\w`, `\\s` and case folding beyond ASCII, and on `$` before a last
newline. So a pattern has two readings: the strings that surely match, and those that may.
"""

from __future__ import annotations

import re
import sys
import unicodedata
import warnings
from collections import defaultdict
from functools import cache
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from deepinfer_core.api import RequestError
from deepinfer_structured.language import (
    ANY_CHAR,
    ANYTHING,
    EMPTY,
    NOTHING,
    Ranges,
    Term,
    both,
    chars,
    complement,
    either,
    one_of,
    optional,
    outside,
    repeat,
    sequence,
)

_Item = tuple[Any, Any]
"""An operation of the parser, and its argument."""

_UNSUPPORTED = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
    "ASSERT": "a lookbehind",
    "ASSERT_NOT": "a lookbehind",
    "AT": "a word boundary, or an anchor under the multiline flag,",
}
_CATEGORY_NAMES = {
    "Letter": "L",
    "Mark": "M",
    "Number": "N",
    "Punctuation": "P",
    "Symbol": "S",
    "Separator": "Z",
}
_FOREIGN = re.compile(
    r"""(?P<category>\\[pP](?:\{\w+\}|[A-Z]))
      | \\u\{(?P<code>[0-9a-fA-F]{1,6})\}
      | (?P<group>\(\?<[A-Za-z_]\w*>)
      | (?P<dash>\\[dswDSW]-)  # As in [\w-.], where it makes no range.
      | (?P<open>\[\^?\]?)  # A bracket that comes first in a class is a member.
      | (?P<close>\])
      | \\.""",
    re.VERBOSE,
)


def full_match(pattern: str) -> Term:
    """Return the strings that surely match `pattern` from end to end."""
    parsed = _parse(pattern)
    return _read(list(parsed), EMPTY, parsed.state.flags, sure=True, at_start=True)


def search(pattern: str, *, sure: bool) -> Term:
    """Return the strings that surely hold a match of `pattern`, or else those that may."""
    parsed = _parse(pattern)
    first, later = (
        _read(list(parsed), ANYTHING, parsed.state.flags, sure, at_start)
        for at_start in (True, False)
    )
    if first is later:
        return sequence(ANYTHING, later)
    return either(first, sequence(ANY_CHAR, ANYTHING, later))


def _parse(pattern: str) -> Any:
    try:
        with warnings.catch_warnings():
            # Such as "[[:alpha:]]", which Python would quietly read as something else.
            warnings.simplefilter("error", FutureWarning)
            return _parser.parse(_in_pythons_syntax(pattern))
    except (re.error, ValueError, OverflowError, FutureWarning) as error:
        raise RequestError(f"not a valid regular expression: {error}") from None


def _in_pythons_syntax(pattern: str) -> str:
    """Write out what JSON Schema's dialect has and Python would refuse."""
    in_class = False

    def rewrite(token: re.Match[str]) -> str:
        nonlocal in_class
        match token.lastgroup:
            case "category":
                members = _category_members(token[0])
                return members if in_class else f"[{members}]"
            case "code":
                return f"\\U{int(token['code'], 16):08x}"
            case "group" if not in_class:
                return "(?:"
            case "dash" if in_class:
                return token[0][:2] + r"\-"
            case "open":
                in_class = not in_class or not token[0].endswith("]")
            case "close":
                in_class = False
        return token[0]

    return _FOREIGN.sub(rewrite, pattern)


def _category_members(escape: str) -> str:
    name = escape[2:].strip("{}")
    if not (ranges := _category(_CATEGORY_NAMES.get(name, name))):
        raise re.error(f"{escape} is not a Unicode general category")
    if escape[1] == "P":
        ranges = outside(ranges)
    return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)


@cache
def _category(name: str) -> Ranges:
    members = (ord(c) for c in _all_characters() if unicodedata.category(c).startswith(name))
    return outside(outside((code, code) for code in members))


def _read(items: list[_Item], rest: Term, flags: int, sure: bool, at_start: bool | None) -> Term:
    """Return `items` followed by `rest`, which assertions look into.

    `at_start` says whether nothing has been matched yet, and is None if that depends.
    """
    starts = []
    for item in items:
        starts.append(at_start)
        least, most = _subpattern(item, flags).getwidth()
        if most and at_start is not False:
            at_start = False if least else None
    for item, start in zip(reversed(items), reversed(starts), strict=True):
        rest = _read_one(item, rest, flags, sure, start)
    return rest


def _read_one(item: _Item, rest: Term, flags: int, sure: bool, at_start: bool | None) -> Term:
    operation, argument = item
    match str(operation), argument:
        case ("LITERAL" | "NOT_LITERAL" | "IN" | "ANY", _):
            return sequence(_characters(item, flags, sure), rest)
        case ("SUBPATTERN", (_, added, removed, inner)):
            return _read(list(inner), rest, (flags | added) & ~removed, sure, at_start)
        case ("BRANCH", (_, options)) if any(map(_asserts, options)):
            return either(*(_read(list(one), rest, flags, sure, at_start) for one in options))
        case ("BRANCH", (_, options)):
            read = (_read(list(one), EMPTY, flags, sure, None) for one in options)
            return sequence(either(*read), rest)
        case ("MAX_REPEAT" | "MIN_REPEAT", (least, most, inner)) if not _asserts(inner):
            once = _read(list(inner), EMPTY, flags, sure, None)
            return sequence(repeat(once, least, None if most == _parser.MAXREPEAT else most), rest)
        case ("MAX_REPEAT" | "MIN_REPEAT", (0, 1, inner)):
            return either(_read(list(inner), rest, flags, sure, at_start), rest)
        case ("MAX_REPEAT" | "MIN_REPEAT", _):
            raise RequestError("an anchor or a lookahead inside a repeat cannot be enforced")
        case ("ASSERT", (1, inner)):
            return both(_read(list(inner), ANYTHING, flags, sure, at_start), rest)
        case ("ASSERT_NOT", (1, inner)):
            return both(complement(_read(list(inner), ANYTHING, flags, not sure, at_start)), rest)
        case ("FAILURE", _):
            return NOTHING
        case ("AT", _parser.AT_BEGINNING | _parser.AT_BEGINNING_STRING) if not flags & re.M:
            if at_start is None:
                raise RequestError("^ after something optional cannot be enforced")
            return rest if at_start else NOTHING
        case ("AT", _parser.AT_END | _parser.AT_END_STRING) if not flags & re.M:
            return both(EMPTY if sure else optional(one_of("\n")), rest)
    raise RequestError(f"{_UNSUPPORTED.get(str(operation), operation)} cannot be enforced")


def _asserts(parsed: Any) -> bool:
    """Whether there is an anchor or a lookaround anywhere in a part of a parsed pattern."""
    if isinstance(parsed, _parser.SubPattern | list | tuple):
        return any(map(_asserts, parsed))
    return any(parsed is kind for kind in (_parser.AT, _parser.ASSERT, _parser.ASSERT_NOT))


def _characters(item: _Item, flags: int, sure: bool) -> Term:
    if item[0] is _parser.LITERAL and not flags & re.I:
        return one_of(chr(item[1]))
    hashable = (item[0], tuple(item[1])) if item[0] is _parser.IN else item
    flags &= re.I | re.S
    narrow, wide = _scan(hashable, flags | re.ASCII), _scan(hashable, flags | re.UNICODE)
    return chars(outside(outside(narrow) + outside(wide)) if sure else narrow + wide)


@cache
def _scan(item: _Item, flags: int) -> Ranges:
    """Ask `re` itself which characters a class holds."""
    run = (_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, _subpattern(item, flags)))
    found = _compiler.compile(_subpattern(run, flags)).finditer(_all_characters())
    return tuple((match.start(), match.end() - 1) for match in found)


def _subpattern(item: _Item, flags: int) -> Any:
    state = _parser.State()
    state.flags = flags
    state.groupwidths = defaultdict(lambda: (0, 1), {0: None})  # For backreferences to look up.
    return _parser.SubPattern(state, [item])


@cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
