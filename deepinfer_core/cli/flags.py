"""Makes flags of the fields of `Settings` and `SamplingParams`, so that neither is listed twice."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from deepinfer_core.api import Options, SamplingParams, Settings, SettingsError
from deepinfer_core.api.record import explain
from deepinfer_core.config import assignment, load_settings, merge, read_text

MAX_GRAMMAR_BYTES = 16 << 20

_ONLY_FOR_TRAINERS = ("return_routed_experts", "allow_weight_updates")


class _Flag(NamedTuple):
    """Values reach the record as text, so that it alone decides what is valid."""

    name: str
    help: str
    metavar: str | None = None
    kind: Any = str
    short: str | None = None


def with_flags(
    command: Callable[..., Any], schema: type[Settings] = Settings
) -> Callable[..., Any]:
    """Replace a command's `Settings` and `SamplingParams` parameters by their fields' flags.

    The command is called with the finished records. A flag that it declares itself stays its own.
    `schema` has the plugins' settings too.
    """
    hints = get_type_hints(command, include_extras=True)
    own = []
    records: dict[str, type[Options]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        hint = hints.get(name, parameter.annotation)
        if hint is Settings or hint is SamplingParams:
            records[name] = schema if hint is Settings else hint
        else:
            own.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint))
    taken = {parameter.name for parameter in own}
    flags = {
        name: [flag for flag in _flags(record) if flag.name not in taken]
        for name, record in records.items()
    }

    @functools.wraps(command)
    def run(**arguments: Any) -> Any:
        for name, record in records.items():
            values = {flag.name: arguments.pop(flag.name) for flag in flags[name]}
            given = {key: value for key, value in values.items() if value not in (None, [])}
            arguments[name] = _settings(given) if record is schema else _sampling_params(given)
        return command(**arguments)

    parameters = own + [_parameter(flag) for name in records for flag in flags[name]]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    return run


def _flags(record: type[Options]) -> Iterator[_Flag]:
    for name, field in record.model_fields.items():
        # Tables are reached with --set.
        if not (isinstance(field.default, Options) or name in _ONLY_FOR_TRAINERS):
            yield _flag(name, field)
    if issubclass(record, Settings):
        yield _Flag("config", "A settings file. Default: ./deepinfer.toml, if it exists.", "FILE")
        example = "plugins.spec.method=ngram"
        yield _Flag("set", f"Any setting, such as {example}. Repeatable.", "KEY=VALUE", list[str])


def _flag(name: str, field: FieldInfo) -> _Flag:
    text = " ".join((field.description or "").split())
    if name == "json_schema":
        return _Flag(name, "The output is JSON that the schema in this file accepts.", "FILE")
    if name == "ebnf":
        return _Flag(name, "The output is a sentence of the grammar in this file.", "FILE")
    if name == "logit_bias":
        return _Flag(name, f"{text} Repeatable.", "ID=BIAS", list[str])
    kind = _plain_type(field.annotation)
    if get_origin(kind) is tuple:
        return _Flag(name, f"{text} Repeatable.", _metavar(get_args(kind)[0]), list[str])
    if kind is bool:
        return _Flag(name, _with_default(text, "on" if field.default else "off"), kind=bool)
    if get_origin(kind) is Literal:
        text += f" One of: {', '.join(get_args(kind))}."
    short = {"model": "-m", "n": "-n"}.get(name)
    return _Flag(name, _with_default(text, field.default), _metavar(kind), short=short)


def _with_default(text: str, default: object) -> str:
    return text if default is None or "Default:" in text else f"{text} Default: {default}."


def _plain_type(annotation: Any) -> Any:
    """Strip `| None` and pydantic's constraints."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _metavar(annotation: Any) -> str:
    return {int: "N", float: "X"}.get(_plain_type(annotation), "TEXT")


def _parameter(flag: _Flag) -> inspect.Parameter:
    dashed = flag.name.replace("_", "-")
    option = typer.Option(
        f"--{dashed}/--no-{dashed}" if flag.kind is bool else f"--{dashed}",
        *filter(None, [flag.short]),
        help=flag.help,
        metavar=flag.metavar,
        show_default=False,
    )
    return inspect.Parameter(
        flag.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[flag.kind | None, option],
    )


def _settings(given: dict[str, Any]) -> Settings:
    config = given.pop("config", None)
    pairs = [_pair("--set", "KEY=VALUE", text) for text in given.pop("set", ())]
    tables = [assignment("--set", key.split("."), value) for key, value in pairs]
    return load_settings(config, merge([*tables, given]))


def _sampling_params(given: dict[str, Any]) -> SamplingParams:
    if "logit_bias" in given:
        given["logit_bias"] = dict(_pair("--logit-bias", "ID=BIAS", t) for t in given["logit_bias"])
    if "ebnf" in given:
        given["ebnf"] = read_text(Path(given["ebnf"]), MAX_GRAMMAR_BYTES)
    if "json_schema" in given:
        given["json_schema"] = _read_schema(Path(given["json_schema"]))
    try:
        return SamplingParams.model_validate(given)
    except ValidationError as error:
        raise SettingsError(f"arguments: {explain(error)}") from None


def _read_schema(path: Path) -> Any:
    text = read_text(path, MAX_GRAMMAR_BYTES)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(schema, dict | bool):
        raise SettingsError(f"{path}: a JSON schema is an object")
    return schema


def _pair(flag: str, form: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise SettingsError(f"{flag} takes {form}, not {text!r}")
    return key.strip(), value.strip()
