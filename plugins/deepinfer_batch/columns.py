"""Makes a request of a table's row: through `--template`, or from the columns named like fields."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

from deepinfer_core.api import SamplingParams, SettingsError, StartupError

PROMPTS = ("prompt", "messages")
FIELDS = (
    *PROMPTS,
    "tools",
    "chat_template_kwargs",
    "response_format",
    *SamplingParams.model_fields,
)
# A cell of text holds these as JSON.
_NESTED = {*FIELDS[1:5], "stop", "stop_token_ids", "logit_bias", "choice"}
# Not `str.format`, which would follow `{text.__class__}` and could not name a column `a.b`.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")

log = logging.getLogger("deepinfer")


class Columns:
    """Those that a job needs. A name matches in any letter case, unless that is ambiguous."""

    def __init__(self, template: str | None) -> None:
        self.template = template
        matches = _PLACEHOLDER.finditer(template or "")
        self._named = list(dict.fromkeys(match[1] for match in matches if match[1] is not None))
        if template is not None and not self._named:
            raise SettingsError("--template names no column; write one in single braces: {text}")

    def fit(self, header: Sequence[str]) -> bool:
        present = set(map(fold, header))
        if self.template:
            return present.issuperset(map(fold, self._named))
        return not present.isdisjoint(PROMPTS)

    def bind(self, table: str, header: Sequence[str]) -> RequestMaker:
        names = ["custom_id", *(self._named or FIELDS)]
        found = {
            name: column for name in names if (column := _find(name, table, header)) is not None
        }
        listed = f"its columns are {', '.join(map(repr, header))}"
        if unknown := [name for name in self._named if name not in found]:
            raise StartupError(
                f"--template names {unknown[0]!r}, which {table} lacks; {listed} "
                "(a brace that is only text is written twice)"
            )
        if not self.fit(header):
            raise StartupError(
                f"{table} has no column prompt or messages, so give a --template such as "
                f"'Translate: {{text}}'; {listed}"
            )
        if not self.template and (fields := found.keys() - {"custom_id", *PROMPTS}):
            log.info("%s sets %s for each row", table, ", ".join(sorted(fields)))
        return RequestMaker(self.template, self._named, found)


@dataclass(frozen=True)
class RequestMaker:
    template: str | None
    named: list[str]
    column_of: Mapping[str, str]

    @property
    def needed(self) -> list[str]:
        return list(dict.fromkeys(self.column_of.values()))

    def request(self, cells: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
        """Return a short row, and what is wrong with it."""
        values = {name: cells.get(column) for name, column in self.column_of.items()}
        filled = {name: value for name, value in values.items() if not is_blank(value)}
        row = {"custom_id": _as_json(filled["custom_id"])} if "custom_id" in filled else {}
        if binary := [name for name, value in filled.items() if isinstance(value, bytes)]:
            return row, f"the column {binary[0]!r} holds bytes, not text"
        if filled.keys().isdisjoint(wanted := self.named or PROMPTS):
            empty = ", ".join(repr(self.column_of[name]) for name in wanted if name in values)
            return row, f"there is no prompt: the row has nothing in {empty}"
        if self.template is None:
            return {name: _field(name, value) for name, value in filled.items()}, None

        def substitute(match: re.Match[str]) -> str:
            return match[0][0] if match[1] is None else cell_text(values[match[1]])

        return row | {"prompt": _PLACEHOLDER.sub(substitute, self.template)}, None


def is_blank(value: Any) -> bool:
    """pandas fills a gap with NaN, which alone differs from itself."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, datetime) and value.timetz() == time():  # Excel has no other kind of date.
        return str(value.date())
    return str(value)


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def _find(name: str, table: str, header: Sequence[str]) -> str | None:
    exact = [column for column in header if column == name]
    matches = exact or [column for column in header if fold(column) == fold(name)]
    if len(matches) > 1:
        raise StartupError(f"{table}: {name!r} could mean any of the columns {matches}")
    return matches[0] if matches else None


def _field(name: str, value: Any) -> Any:
    if name == "prompt" and not isinstance(value, list):
        return cell_text(value)
    if name in _NESTED and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return _as_json(value)


def _as_json(value: Any) -> Any:
    """Arrow fills in with None the keys that only other rows have."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [*map(_as_json, value)]
    return value if value is None or isinstance(value, str | int | float) else cell_text(value)
