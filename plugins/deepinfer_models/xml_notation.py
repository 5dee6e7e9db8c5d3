"""Tool calls in tags, in which only a tool's schema says whether a value is a string."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from deepinfer_core.api import Call, Notation, Tool
from deepinfer_core.api.grammar import Fields, Grammar, OneOf, Repeated

MAX_SCHEMA_DEPTH = 8
# Calls are read within a step, and references can multiply a short schema's branches without end.
MAX_VISITS = 1_000

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>\s*+(.*)</function>\s*", re.DOTALL)
_KEY = re.compile(r"<parameter=([^>\n]*)>")
_NEXT = r"\s*(?=<parameter=|\Z)"
_VALUE = re.compile(rf"(.*?)\n?</parameter>{_NEXT}", re.DOTALL)
# If a value has lines of its own, a closing tag in the midst of one of them is part of it.
_LINES = re.compile(rf"\n(.*?)(?:\n</parameter>|</parameter>(?=\n|\Z)){_NEXT}", re.DOTALL)
_GLM_TAGS = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_TYPES: dict[str, type] = {
    "null": type(None),
    "boolean": bool,
    "integer": float,
    "number": float,
    "string": str,
    "array": list,
    "object": dict,
}
_ANY_TYPE = frozenset(_TYPES.values())
# Some templates show the model its earlier calls with Python's words.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Qwen3Coder(Notation):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>`."""

    call_openers = ("<tool_call>",)
    call_closer = "</tool_call>"
    markers = ("<tool_call>", "</tool_call>")

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        if not (function := _FUNCTION.fullmatch("".join(pieces[2:-2]))):
            raise ValueError("a call is one function tag")
        name, body = function.groups()
        schema = next((tool.parameters for tool in tools if tool.name == name), {})
        arguments = {key: _value(text, _types(schema, key)) for key, text in _parameters(body)}
        return [Call(name, arguments)]

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        functions = tuple(
            (
                f"{tool.name}>\n",
                Fields(tool.arguments, "<parameter=", ">\n", ">\n", "\n</parameter>\n"),
            )
            for tool in tools
        )
        call = "<tool_call>\n<function=", OneOf(functions), "</function>\n</tool_call>"
        return Repeated((call, Repeated("\n", 0, 1)), 1, None if parallel else 1)


class Glm45(Notation):
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>`."""

    call_openers = ("<tool_call>",)
    call_closer = "</tool_call>"
    markers = ("<tool_call>", "</tool_call>", *_GLM_TAGS)
    gap = "\n"
    """What follows the name, each key and each value."""

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        name, position, last = pieces[2].strip(), 3, len(pieces) - 2
        if not name or len(name.split()) > 1:
            raise ValueError("a call begins with a name")
        schema, arguments = next((tool.parameters for tool in tools if tool.name == name), {}), {}
        while position < last:
            if tuple(pieces[position : position + 5 : 2]) != _GLM_TAGS[:3]:
                raise ValueError("an argument is a key and a value")
            # Any other tag belongs to the value.
            end = next((i for i in range(position + 6, last, 2) if pieces[i] == _GLM_TAGS[3]), 0)
            if not end or pieces[position + 3].strip() or pieces[end + 1].strip():
                raise ValueError("a call holds nothing but arguments")
            key, text = pieces[position + 1], "".join(pieces[position + 5 : end])
            arguments[key], position = _value(text, _types(schema, key)), end + 2
        return [Call(name, arguments)]

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        label, end = f"</arg_key>{self.gap}<arg_value>", f"</arg_value>{self.gap}"
        named = tuple(
            (tool.name + self.gap, Fields(tool.arguments, "<arg_key>", label, label, end))
            for tool in tools
        )
        call = "<tool_call>", OneOf(named), "</tool_call>"
        return Repeated((call, Repeated("\n", 0, 1)), 1, None if parallel else 1)


class Glm47(Glm45):
    gap = ""


def _parameters(body: str) -> Iterator[tuple[str, str]]:
    position, has_lines = 0, True
    while key := _KEY.match(body, position):
        value = None
        if has_lines and body.startswith("\n", key.end()):
            # A search that fails has read to the end, so it is not repeated for each later value.
            has_lines = (value := _LINES.match(body, key.end())) is not None
        if not (value := value or _VALUE.match(body, key.end())):
            break
        yield key[1], value[1]
        position = value.end()
    if position < len(body):
        raise ValueError("a function tag holds nothing but parameters")


def _value(text: str, types: frozenset[type]) -> Any:
    if str not in types:
        return json.loads(_PYTHON_WORDS.get(text.strip(), text), strict=False)
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_constant=int)  # That refuses NaN and Infinity.
        if text == text.strip() and _type_of(value) in types - {str}:
            return value
    return text


def _types(root: Any, name: str) -> frozenset[type]:
    """Return the types that a schema allows for one of its properties."""
    visits = count()

    def visit(schema: Any, key: str | None, depth: int) -> frozenset[type]:
        """Return them for the property `key`, or else for the schema itself."""
        if not isinstance(schema, Mapping) or depth > MAX_SCHEMA_DEPTH or next(visits) > MAX_VISITS:
            return _ANY_TYPE
        types = _own_types(schema) if key is None else visit(_property(schema, key), None, depth)
        for keyword in ("anyOf", "oneOf"):
            if options := _listed(schema, keyword):
                types &= {each for one in options for each in visit(one, key, depth + 1)}
        for part in (*_listed(schema, "allOf"), _follow(schema.get("$ref"), root)):
            types &= visit(part, key, depth + 1)
        return types

    return visit(root, name, 0)


def _own_types(schema: Mapping[str, Any]) -> frozenset[type]:
    names = _listed(schema, "type") or [schema.get("type")]
    types = frozenset(each for name, each in _TYPES.items() if name in names) or _ANY_TYPE
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    return types.intersection(map(_type_of, values)) if values else types


def _property(schema: Mapping[str, Any], key: str) -> Any:
    declared = schema.get("properties")
    if isinstance(declared, Mapping) and key in declared:
        return declared[key]
    return schema.get("additionalProperties")


def _follow(reference: object, root: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, Mapping) else None
    return root


def _listed(schema: Mapping[str, Any], keyword: str) -> Sequence[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list | tuple) else ()


def _type_of(value: object) -> type:
    return float if type(value) is int else type(value)
