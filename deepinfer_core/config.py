"""Gathers the settings: arguments first, then DEEPINFER_* variables, then the file."""

from __future__ import annotations

import difflib
import json
import logging
import os
import tomllib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from deepinfer_core.api import Settings, SettingsError
from deepinfer_core.api.record import explain
from deepinfer_core.api.settings import PluginSettings
from deepinfer_core.registry import refuse_unknown, settings_schema

DEFAULT_FILE = Path("deepinfer.toml")
MAX_FILE_BYTES = 1 << 20
MAX_KEY_DEPTH = 32
PREFIX = "DEEPINFER_"
MODEL_DIR = "DEEPINFER_HF_MODEL_DIR"

log = logging.getLogger("deepinfer")


class _Source(NamedTuple):
    name: str
    values: Mapping[str, Any]


def load_settings(config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Settings:
    """Return the settings, or raise `SettingsError` with the source and the key at fault.

    `config` defaults to ./deepinfer.toml, if there is one. An override of None is not given.
    """
    file, arguments = list(_from_file(config)), _Source("arguments", overrides)
    schema = _schema(file, arguments)
    sources = [*file, *_from_environment(schema.model_fields), arguments]
    for name in _variables():
        _check_variable(name, schema)
    for source in sources:
        refuse_unknown(merge([source.values]), schema, source=source.name)
    settings = _validate(schema, sources)
    # Otherwise a mistyped folder would be looked for on the Hub.
    if settings.model == os.environ.get(MODEL_DIR) and not expand_home(settings.model).is_dir():
        raise SettingsError(f"{MODEL_DIR}: {settings.model!r} is not a folder")
    return settings


def schema_before_flags() -> type[Settings]:
    """Return the settings that have flags. Only the file and the variables choose the plugins."""
    try:
        return _schema(list(_from_file(None)), _Source("arguments", {}))
    except SettingsError:  # The flags may yet mend that, and otherwise it is reported with them.
        with suppress(SettingsError):
            return settings_schema(PluginSettings())
        return Settings


def merge(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge tables at every depth. Later values win, and None leaves a key as it was."""
    merged: dict[str, Any] = {}
    for table in tables:
        for key, value in table.items():
            if isinstance(value, BaseModel):
                value = value.model_dump(exclude_unset=True)
            if key == "hf_overrides" and value is not None:
                merged[key] = _join_overrides(merged.get(key), value)
            elif isinstance(value, Mapping):
                earlier = merged.get(key)
                merged[key] = merge([earlier, value] if isinstance(earlier, dict) else [value])
            elif value is not None:
                merged[key] = value
    return merged


def _join_overrides(earlier: object, later: object) -> object:
    """Their keys are config.json's, where null is a value and a table is replaced whole."""
    with suppress(ValueError, RecursionError):  # The schema reports it.
        later = json.loads(later) if isinstance(later, str) else later
    if isinstance(earlier, Mapping) and isinstance(later, Mapping):
        return {**earlier, **later}
    return later


def assignment(source: str, path: list[str], text: str) -> dict[str, Any]:
    """Return the table that sets one nested key to a value typed in a shell.

    Lists and tables are TOML. Anything else stays text, for the key's schema to convert.
    """
    if not all(path) or len(path) > MAX_KEY_DEPTH:
        raise SettingsError(f"{source}: {'.'.join(path)!r} is not a key")
    value: Any = text
    if text.startswith(("[", "{", '"')) and path != ["hf_overrides"]:
        value = _parse(source, f"value = {text}")["value"]
    elif path == ["plugins", "enabled"]:
        value = text.replace(",", " ").split()
    for key in reversed(path[1:]):
        value = {key: value}
    return {path[0]: value}


def expand_home(path: str | os.PathLike[str]) -> Path:
    """A shell leaves the ~ of `--flag=~/file` alone. Here one that names no user is a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """Read a small file in whichever Unicode encoding an editor saved it."""
    try:
        with expand_home(path).open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise SettingsError(f"{path}: larger than the limit of {limit:,} bytes")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise SettingsError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}: line {line} is not Unicode; save it as UTF-8") from None


def _from_file(config: str | os.PathLike[str] | None) -> Iterator[_Source]:
    if config is not None or DEFAULT_FILE.exists():
        path = DEFAULT_FILE if config is None else Path(config)
        yield _Source(str(path), _parse(str(path), read_text(path)))


def _parse(source: str, text: str) -> dict[str, Any]:
    try:
        return merge([tomllib.loads(text)])
    except ValueError as error:
        raise SettingsError(f"{source}: not valid TOML: {error}") from None
    except RecursionError:
        raise SettingsError(f"{source}: nested too deeply") from None


def _schema(file: list[_Source], arguments: _Source) -> type[Settings]:
    """The `plugins` table is read first, because it decides which other keys there are."""
    sources = [*file, *_from_environment({"plugins"}), arguments]
    tables = [_Source(name, {"plugins": values.get("plugins")}) for name, values in sources]
    return settings_schema(_validate(Settings, tables).plugins)


def _variables() -> dict[str, str]:
    # In sorted order DEEPINFER_MODEL wins over DEEPINFER_HF_MODEL_DIR, and a key over its table.
    variables = sorted(os.environ.items())
    return {name: text for name, text in variables if name.startswith(PREFIX) and text.strip()}


def _path(variable: str) -> list[str]:
    return variable.removeprefix(PREFIX).lower().split("__")


def _from_environment(keys: Container[str]) -> Iterator[_Source]:
    for name, text in _variables().items():
        if name == MODEL_DIR:
            yield _Source(name, {"model": text})
        elif _path(name)[0] in keys:
            yield _Source(name, assignment(name, _path(name), text.strip()))


def _check_variable(name: str, schema: type[Settings]) -> None:
    """The prefix is not ours alone: Kubernetes derives variables from a service's name."""
    if name == MODEL_DIR or _path(name)[0] in schema.model_fields:
        return
    valid = [variable.upper() for variable in (*schema.model_fields, "hf_model_dir")]
    if close := difflib.get_close_matches(name.removeprefix(PREFIX).upper(), valid, 1, 0.75):
        raise SettingsError(f"{name}: unknown variable; did you mean {PREFIX}{close[0]}?")
    log.warning("%s is not a setting, and is ignored", name)


def _validate(schema: type[Settings], sources: list[_Source]) -> Settings:
    try:
        return schema.model_validate(merge(source.values for source in sources))
    except ValidationError as error:
        raise SettingsError(_blame(error, schema, sources)) from None


def _blame(error: ValidationError, schema: type[Settings], sources: list[_Source]) -> str:
    """Name the source that has one of the merged settings' faults by itself."""
    faults = {(fault["loc"], fault["msg"]) for fault in error.errors()}
    for name, values in reversed(sources):
        try:
            schema.model_validate(merge([values]))
        except ValidationError as own:
            if any((fault["loc"], fault["msg"]) in faults for fault in own.errors()):
                return f"{name}: {explain(own)}"
    return explain(error)
