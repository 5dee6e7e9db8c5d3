"""The chat format that a checkpoint's Jinja template defines."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from deepinfer_core.api import ChatFormat, Message, Prompt, RequestError, StartupError
from deepinfer_core.loader.files import read_json, read_text
from deepinfer_core.text.literal import LiteralText
from deepinfer_core.text.messages import template_variables
from deepinfer_core.text.reply import CALL, END_CALL, END_THINK, THINK, TaggedReplyParser
from deepinfer_core.text.tokenizer import Tokenizer


def load_chat_format(folder: Path, tokenizer: Tokenizer | None) -> ChatFormat | None:
    """Return None if the checkpoint has no template, or no tokenizer."""
    if tokenizer is None:
        return None
    sources = _read_sources(folder, tokenizer)
    return _TemplateFormat(sources, tokenizer, folder) if sources else None


def _read_sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    """Return the templates named default and tool_use, as far as there are such."""
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if sources := {name: read_text(path) for name, path in files.items() if path.exists()}:
        return sources
    path, source = folder / "tokenizer_config.json", tokenizer.config.get("chat_template")
    if not source:
        path = folder / "chat_template.json"
        source = read_json(path).get("chat_template")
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
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, folder: Path) -> None:
        self._sources = sources
        self._tokenizer = tokenizer
        self._literal = LiteralText(tokenizer)
        try:
            self._templates = {name: _compile(source) for name, source in sources.items()}
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise StartupError(f"the chat template in {folder} is not valid: {error}") from None

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        variables = template_variables(messages, tools, options, self._literal.hide)
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RequestError("this model's only chat template is for requests with tools")
        if tools and "tools" not in self._sources[name]:
            raise RequestError("this model's chat template has no place for tools")
        defaults = {
            **self._tokenizer.named_tokens,
            "add_generation_prompt": True,
            "documents": None,
        }
        try:
            rendered = self._templates[name].render(defaults | variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"the chat template refused the conversation: {error}") from None
        token_ids = self._literal.encode(rendered)

        source = self._sources[name]
        may_think = THINK in source or END_THINK in source
        may_call = bool(tools) and CALL in source and END_CALL in source
        if not may_think and not may_call:
            return Prompt(token_ids)
        thinking = may_think and rendered.rstrip().endswith(THINK)
        return Prompt(
            token_ids,
            reasoning_end=self._tokenizer.token_id(END_THINK) if thinking else None,
            reply_parser=partial(
                TaggedReplyParser,
                may_think=may_think,
                thinking=thinking,
                may_call=may_call,
                salt=str(token_ids).encode() if may_call else b"",
            ),
        )


def _compile(source: str) -> jinja2.Template:
    """Compile a template with the settings and helpers that Hugging Face's are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(source, {"raise_exception": _refuse, "strftime_now": _now})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
