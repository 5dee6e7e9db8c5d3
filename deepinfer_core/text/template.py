"""The chat format that a checkpoint's Jinja template defines."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jinja2

from deepinfer_core.api import (
    ChatFormat,
    Message,
    Notation,
    Prompt,
    ReplyFormat,
    RequestError,
    StartupError,
)
from deepinfer_core.loader.files import read_json, read_text
from deepinfer_core.loader.folder import CHAT_TEMPLATES, TOKENIZER_CONFIG
from deepinfer_core.text.jinja import Template
from deepinfer_core.text.literal import LiteralText
from deepinfer_core.text.messages import template_variables
from deepinfer_core.text.renderer import Renderer
from deepinfer_core.text.tokenizer import Tokenizer

# One string of more characters is measured by itself, before any other work is spent on it.
LONG_TEXT = 1 << 20


def load_chat_format(
    folder: Path,
    tokenizer: Tokenizer | None,
    find_notation: Callable[[str], Notation | None] = lambda source: None,
    *,
    template: str | None = None,
) -> ChatFormat | None:
    """Return None if the checkpoint has no template, or no tokenizer.

    `template` is the source of one that replaces all the checkpoint's.
    """
    if tokenizer is None:
        return None
    if not (sources := {"default": template} if template else _read_sources(folder, tokenizer)):
        return None
    notation = find_notation("\n".join(sources.values())) or Notation()
    try:
        return _TemplateFormat(sources, tokenizer, notation)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        raise StartupError(f"the chat template in {folder} is not valid: {error}") from None


def _read_sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the templates named default and tool_use, as far as there are such."""
    default, as_json, tool_use = (folder / file for file in CHAT_TEMPLATES)
    files = {"default": default, "tool_use": tool_use}
    if sources := {name: read_text(path) for name, path in files.items() if path.exists()}:
        return sources
    path, source = folder / TOKENIZER_CONFIG, tokenizer.config.get("chat_template")
    if not source:
        path, source = as_json, read_json(as_json).get("chat_template")
    if isinstance(source, dict):
        source = [{"name": name, "template": template} for name, template in source.items()]
    for entry in source if isinstance(source, list) else [source] if source else []:
        match entry:
            case str():
                sources["default"] = entry
            case {"name": str(name), "template": str(template)}:
                sources[name] = template
            case _:
                raise StartupError(f"{path}: chat_template must be a string or named templates")
    return {name: sources[name] for name in files if name in sources}


class _TemplateFormat(ChatFormat):
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, notation: Notation) -> None:
        self._sources, self._tokenizer, self.notation = sources, tokenizer, notation
        self._literal = LiteralText(tokenizer)
        defaults = {**tokenizer.named_tokens, "add_generation_prompt": True, "documents": None}
        self._renderers = {
            name: Renderer(Template(source, defaults), notation) for name, source in sources.items()
        }

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self._sources, self._tokenizer, self.notation)

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        check_length: Callable[[str], None] = lambda text: None,
    ) -> Prompt:
        def hide(text: str) -> str:
            if len(text) > LONG_TEXT:
                check_length(text)
            return self._literal.hide(text)

        variables = template_variables(messages, tools, options, hide)
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError("this model's only chat template is for requests with tools")
        rendered = self._renderers[name].render(variables)
        check_length(self._literal.revealed(rendered))
        return Prompt(self._literal.encode(rendered), reply=self._reply(rendered, variables))

    def _reply(self, rendered: str, variables: Mapping[str, Any]) -> ReplyFormat:
        continues = bool(variables.get("continue_final_message"))
        begun = self._literal.revealed(variables["messages"][-1]["content"]) if continues else ""
        if self.notation.reasoning_tags is None:
            return ReplyFormat(continues=bool(begun))
        opener, closer = self.notation.reasoning_tags
        ending = rendered.rstrip()
        if continues and self.notation.channels:  # The prompt has the message's header.
            return ReplyFormat(continues=True)
        if ending.endswith(opener):
            return ReplyFormat("reasoning")
        if not begun:
            return ReplyFormat("answer" if ending.endswith(closer) else "either")
        reasons = begun.lstrip().startswith(opener) and closer not in begun
        return ReplyFormat("reasoning" if reasons else "answer", continues=True)
