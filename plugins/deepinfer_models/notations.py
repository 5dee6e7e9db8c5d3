"""How the families write their tool calls. A chat template shows which notation a model has."""

from __future__ import annotations

import json
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any

from deepinfer_core.api import Call, Notation, Tool
from deepinfer_core.api.grammar import Grammar, OneOf, Repeated
from deepinfer_models.gemma_notation import Gemma4
from deepinfer_models.harmony import Harmony
from deepinfer_models.section_notation import DeepSeekV3, DeepSeekV31, Kimi
from deepinfer_models.xml_notation import Glm45, Glm47, Qwen3Coder

THINK_TAGS = "<think>", "</think>"
_ARGUMENT_KEYS = ("arguments", "parameters")
_SPACE = Repeated(" ", 0, 1)
_JSON_HEAD = re.compile(r'\{"name": ?("(?:[^"\\]|\\.)*"), ?"(?:arguments|parameters)": ?')
_MISTRAL_HEAD = re.compile(r"\s*\[TOOL_CALLS\]([^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


class _JsonCalls(Notation):
    """Each call is a JSON object with a name and then the arguments."""

    def read_unfinished(self, pieces: Sequence[str]) -> list[tuple[str, str]]:
        return [(_load(name), text) for name, text in _after_heads(_JSON_HEAD, "".join(pieces))]


class Hermes(_JsonCalls):
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as in Qwen and Granite 4."""

    call_openers = ("<tool_call>",)
    call_closer = "</tool_call>"
    markers = ("<tool_call>", "</tool_call>")
    calls_are_json = True

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        return [_call(_load("".join(pieces[2:-2])))]

    def write_calls(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"<tool_call>\n{_dump(_object(call))}\n</tool_call>" for call in calls)

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        line_break = Repeated("\n", 0, 1)
        call = "<tool_call>", line_break, _any_call(tools, "arguments"), line_break, "</tool_call>"
        return Repeated((call, line_break), 1, None if parallel else 1)


class Llama3(_JsonCalls):
    """The whole answer is `{"name": ..., "parameters": {...}}`, with no tag around it."""

    call_openers = ("<|python_tag|>", "{")
    markers = ("<|python_tag|>",)
    calls_come_first = True

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        written = _load("".join(pieces).removeprefix("<|python_tag|>"))
        call = _call(written)
        # Only this tells a call from an answer that happens to be JSON.
        named = any(tool.name == call.name for tool in tools)
        if not named or written.keys().isdisjoint(_ARGUMENT_KEYS):
            raise ValueError("it calls none of the tools")
        return [call]

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        """The template takes back only one call for each turn, so only one is made."""
        return Repeated("<|python_tag|>", 0, 1), _any_call(tools, "parameters")


class _Listed(_JsonCalls):
    """A tag, and then `[{"name": ..., "arguments": {...}}, ...]`, which ends the reply."""

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        written = _load("".join(pieces[2:]))
        return [_call(each) for each in (written if isinstance(written, list) else [written])]

    def write_calls(self, calls: Sequence[Call]) -> str:
        return self.call_openers[0] + _dump([_object(call) for call in calls])

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        call = _any_call(tools, "arguments")
        more = Repeated((",", _SPACE, call), 0, None if parallel else 0)
        return OneOf(self.call_openers), _SPACE, "[", call, more, "]"


class Granite3(_Listed):
    # Its models also write the tag without the bars.
    call_openers = markers = ("<|tool_call|>", "<tool_call>")


class Mistral(_Listed):
    call_openers = markers = ("[TOOL_CALLS]",)


class MistralArgs(Notation):
    """`[TOOL_CALLS]name[ARGS]{...}`, once for each call. Some models put an id after the name."""

    call_openers = ("[TOOL_CALLS]",)
    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    def read_calls(self, pieces: Sequence[str], tools: Sequence[Tool]) -> list[Call]:
        block, calls, position = "".join(pieces).rstrip(), [], 0
        while position < len(block):
            if not (head := _MISTRAL_HEAD.match(block, position)):
                raise ValueError("a call is a name and its arguments")
            arguments, position = json.JSONDecoder(strict=False).raw_decode(block, head.end())
            calls.append(_call({"name": head[1], "arguments": arguments}))
        return calls

    def read_unfinished(self, pieces: Sequence[str]) -> list[tuple[str, str]]:
        return list(_after_heads(_MISTRAL_HEAD, "".join(pieces)))

    def grammar(self, tools: Sequence[Tool], *, parallel: bool) -> Grammar:
        call_id = "[CALL_ID]", Repeated(OneOf(tuple(string.ascii_letters + string.digits)), 9, 9)
        named = ((tool.name, Repeated(call_id, 0, 1), "[ARGS]", tool.arguments) for tool in tools)
        return Repeated(("[TOOL_CALLS]", OneOf(tuple(named))), 1, None if parallel else 1)


def notations(template: str) -> dict[str, tuple[type[Notation], bool]]:
    """Return each notation by name, and whether a template has it."""
    tagged = "<tool_call>" in template and "</tool_call>" in template
    has_json = "<function=" not in template and "<arg_key>" not in template
    glm, compact = tagged and "<arg_key>" in template, "</arg_key><arg_value>" in template
    deepseek, fenced = DeepSeekV3.call_openers[0] in template, "```json" in template
    return {
        "hermes": (Hermes, tagged and has_json),
        "qwen3_coder": (Qwen3Coder, tagged and "<parameter=" in template),
        "granite3": (Granite3, "<|tool_call|>" in template),
        "llama3": (Llama3, '"parameters": ' in template and "ipython" in template),
        "mistral": (Mistral, "[TOOL_CALLS]" in template and "[ARGS]" not in template),
        "mistral_args": (MistralArgs, "[TOOL_CALLS]" in template and "[ARGS]" in template),
        "glm45": (Glm45, glm and not compact),
        "glm47": (Glm47, glm and compact),
        "deepseek_v3": (DeepSeekV3, deepseek and fenced),
        "deepseek_v31": (DeepSeekV31, deepseek and not fenced),
        "kimi_k2": (Kimi, Kimi.call_openers[0] in template),
        "harmony": (Harmony, "<|channel|>" in template and "<|message|>" in template),
        "gemma4": (Gemma4, "<|tool_call>" in template and "<tool_call|>" in template),
        "think": (Notation, reasoning_tags(template) is not None),
    }


def reasoning_tags(template: str) -> tuple[str, str] | None:
    known = THINK_TAGS, ("[THINK]", "[/THINK]")
    return next((tags for tags in known if any(tag in template for tag in tags)), None)


def _any_call(tools: Sequence[Tool], key: str) -> Grammar:
    named = tuple(
        (_dump(tool.name), ",", _SPACE, f'"{key}":', _SPACE, tool.arguments) for tool in tools
    )
    return '{"name":', _SPACE, OneOf(named), "}"


def _after_heads(head: re.Pattern[str], block: str) -> Iterator[tuple[str, str]]:
    """Yield each head's name with the JSON value after it, which in the last may be unfinished."""
    end = 0
    while found := head.search(block, end):
        try:
            _, end = json.JSONDecoder(strict=False).raw_decode(block, found.end())
        except (ValueError, RecursionError):
            end = len(block)
        yield found[1], block[found.end() : end].lstrip()


def _call(written: Any) -> Call:
    if not isinstance(written, dict) or not isinstance(written.get("name"), str):
        raise ValueError("a call is an object with a name")
    keys = written.keys() - {"name", "type", "id"}
    if len(keys) > 1 or not keys.issubset(_ARGUMENT_KEYS):
        raise ValueError("the call has fields that would be lost")
    arguments = written[keys.pop()] if keys else {}
    if isinstance(arguments, str):  # As OpenAI's API has them.
        arguments = _load(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    return Call(written["name"], arguments)


def _object(call: Call) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def _load(text: str) -> Any:
    return json.loads(text, strict=False)  # Models often leave a string's line breaks unescaped.


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
