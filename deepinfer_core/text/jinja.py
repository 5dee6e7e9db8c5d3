"""One Jinja chat template: compiled in a sandbox, with the names that it mentions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from deepinfer_core.api import RequestError

_NOT_INPUTS = ("messages", "tools", "loop", "namespace", "range", "raise_exception", "strftime_now")


class Template:
    """It has the settings and helpers that Hugging Face's templates are written for."""

    def __init__(self, source: str, defaults: Mapping[str, Any]) -> None:
        environment = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        tree = environment.parse(source)
        self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        assigned = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
        self.inputs = self.variables - assigned - {*defaults, *_NOT_INPUTS}
        """The variables that are surely a user's to set."""
        self.words = {node.attr for node in tree.find_all(nodes.Getattr)} | {
            node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)
        }
        """Its attributes and strings: any key or role that it looks for is among them."""
        self._template = environment.from_string(source)
        # One flat dict is quicker to copy for each conversation than a chain of globals.
        self._defaults = {
            **environment.globals,
            **defaults,
            "raise_exception": _refuse,
            "strftime_now": _now,
        }
        self._template.globals = {}

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._defaults, **variables})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(f"the chat template refused the conversation: {error}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules. Asking them anew for each attribute would take half of a rendering."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
