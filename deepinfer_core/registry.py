"""Finds plugins, and chooses among their offers. Each engine has a registry of its own."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, metadata
from types import ModuleType
from typing import Any, Literal, TypeVar

import pluggy
from pydantic import create_model

from deepinfer_core.api import (
    Command,
    KnownModel,
    Offer,
    Settings,
    SettingsError,
    StartupError,
    vllm_names,
)
from deepinfer_core.api.errors import nearest
from deepinfer_core.api.hooks import HookSpecs
from deepinfer_core.api.record import Options
from deepinfer_core.api.settings import PluginSettings

logger = logging.getLogger("deepinfer")

GROUP = "deepinfer"
REFERENCE = "deepinfer_core.reference.plugin"

T = TypeVar("T")


@dataclass
class PluginStatus:
    name: str
    version: str
    state: Literal["loaded", "disabled", "broken"]
    detail: str | None = None


@dataclass(frozen=True)
class Choice:
    kind: str
    offer: Offer[Any] | None
    passed_over: dict[str, str]
    """The reason against each of the other offers."""
    plugin: PluginStatus | None = None
    """The one that made the offer, unless it comes with the core."""
    fallbacks: Mapping[str, str] = field(default_factory=dict)
    """For each feature that the offer lacks, the offer that does it instead."""

    @property
    def chosen(self) -> str | None:
        return self.offer.name if self.offer else None

    @property
    def reasons(self) -> str:
        return "; ".join(f"{name}: {reason}" for name, reason in self.passed_over.items())


class Registry:
    """A plugin that breaks is left out, unless it was named or is in use: that stops start-up."""

    def __init__(self, settings: PluginSettings) -> None:
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(HookSpecs)
        self._statuses: dict[str, PluginStatus] = {}
        self._required = set(settings.tables if settings.enabled is None else settings.enabled)

        installed = _installed()
        for name in sorted(self._required - installed.keys()):
            advice = how_to_install(name) or nearest(name, installed)
            raise SettingsError(f"plugin {name!r} is not installed; {advice}")
        self._bundled = _bundled(installed)
        self._required |= self._bundled
        enabled = _enabled(settings.enabled, installed)
        for name, point in sorted(installed.items()):
            version = point.dist.version if point.dist else ""
            self._statuses[name] = PluginStatus(name, version, "disabled")
            if name in enabled:
                self._load(point)
        for name in settings.tables:
            if name not in installed:
                raise SettingsError(f"plugins.{name}: no such plugin; {nearest(name, installed)}")
            if (plugin := self._manager.get_plugin(name)) is not None:
                schema = getattr(plugin, "deepinfer_options", lambda: Options)()
                settings.options(name, schema)

    @property
    def plugins(self) -> list[PluginStatus]:
        return list(self._statuses.values())

    def commands(self) -> list[Command]:
        return [command for _, command in self._call("deepinfer_command", Command)]

    def known_models(self) -> list[KnownModel]:
        return [model for _, model in self._call("deepinfer_known_models", KnownModel)]

    def choose(
        self, kind: str, *, name: str | None = None, invariant: bool = False, **arguments: Any
    ) -> Choice:
        """Pick from one hook's offers: the one named, or else the best that can be used."""
        # The reference backends import torch, so they wait until an engine needs them.
        if not self._manager.has_plugin(REFERENCE):
            self._manager.register(import_module(REFERENCE), REFERENCE)
        offers = self._call(f"deepinfer_{kind}", Offer, **arguments)
        offers.sort(key=lambda pair: (-pair[1].priority, pair[1].name))

        chosen, status = None, None
        passed_over: dict[str, str] = {}
        for plugin, offer in offers:
            if reason := _objection(offer, name, invariant, chosen):
                passed_over.setdefault(offer.name, reason)
            else:
                chosen = offer
                status = None if plugin in self._bundled else self._statuses.get(plugin)
                self._required.add(plugin)
        if name is not None and chosen is None:
            raise self._unavailable(kind, name, passed_over)
        return Choice(kind, chosen, passed_over, status)

    def _load(self, point: EntryPoint) -> None:
        try:
            plugin: ModuleType = point.load()
            self._manager.register(plugin, point.name)
            self._manager.check_pending()
            _declared_by(plugin)
        except (Exception, SystemExit) as error:  # Some libraries exit when they find no driver.
            self._drop(point.name, error)
        else:
            self._statuses[point.name].state = "loaded"

    def _call(self, hook: str, item_type: type[T], **arguments: Any) -> list[tuple[str, T]]:
        """Call each implementation by itself, so that a failure is laid at its plugin's door."""
        results: list[tuple[str, T]] = []
        for implementation in getattr(self._manager.hook, hook).get_hookimpls():
            try:
                wanted = {name: arguments[name] for name in implementation.argnames}
                items = list(implementation.function(**wanted) or ())
                if not all(isinstance(item, item_type) for item in items):
                    raise TypeError(f"{hook} must yield only {item_type.__name__} records")
                results += [(implementation.plugin_name, item) for item in items]
            except (Exception, SystemExit) as error:
                if isinstance(error, StartupError) or implementation.plugin_name == REFERENCE:
                    raise
                self._drop(implementation.plugin_name, error)
        return results

    def _drop(self, name: str, error: BaseException) -> None:
        status = self._statuses[name]
        status.state, status.detail = "broken", f"{type(error).__name__}: {error}"
        if name in self._required:
            raise StartupError(_describe_broken([status])) from error
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)
        logger.warning("%s; going on without it", _describe_broken([status]))

    def _unavailable(self, kind: str, name: str, passed_over: dict[str, str]) -> StartupError:
        label = kind.replace("_", " ")
        if name in passed_over:
            return StartupError(f"{label} {name!r} cannot be used: {passed_over[name]}")
        advice = how_to_install(name) if kind == "platform" else None
        message = f"no plugin offers the {label} {name!r}; {advice or nearest(name, passed_over)}"
        if broken := [status for status in self.plugins if status.state == "broken"]:
            message += f" ({_describe_broken(broken)})"
        return StartupError(message + (other_models() if kind == "model" else ""))


def build(choice: Choice) -> Any:
    if choice.offer is None:
        raise StartupError(f"no {choice.kind} can be used here ({choice.reasons})")
    try:
        return choice.offer.build()
    except StartupError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise StartupError(f"{choice.kind} {choice.chosen!r} failed to start: {cause}") from error


def build_if_offered(choice: Choice | None) -> Any:
    """Return None for a part that an engine can do without, if no plugin offers it."""
    return build(choice) if choice and choice.offer else None


def settings_schema(plugins: PluginSettings) -> type[Settings]:
    """Return `Settings` with the fields that the enabled plugins declare."""
    installed, declared = _installed(), []
    for name in sorted(_enabled(plugins.enabled, installed)):
        with suppress(Exception, SystemExit):  # A `Registry` says which plugins are broken.
            if schema := _declared_by(installed[name].load()):
                declared.append((name, schema))
    return _joined(tuple(declared))


def with_declared(settings: Settings) -> Settings:
    """Return the settings with the plugins' fields. A key that none declares is refused."""
    schema = settings_schema(settings.plugins)
    refuse_unknown(settings.model_extra or (), schema)
    return schema.of(settings)


def refuse_unknown(keys: Iterable[str], schema: type[Settings], *, source: str = "") -> None:
    for key in keys:
        if key not in schema.model_fields:
            advice = vllm_names.advice(key, vllm_names.SETTINGS)
            problem = advice or f"unknown key {key!r}; {nearest(str(key), schema.model_fields)}"
            raise SettingsError(f"{source}: {problem}" if source else problem)


def how_to_install(name: str) -> str | None:
    """Return the command, if one of our extras has this name and its plugin is absent."""
    try:
        extras = metadata("deepinfer").get_all("Provides-Extra") or ()
    except PackageNotFoundError:
        return None
    if name not in extras or entry_points(group=GROUP, name=name):
        return None
    return f'in a clone of deepinfer, run pip install ".[{name}]"'


def other_models() -> str:
    """Return the line that follows the refusal of a model that no plugin offers, if one is due."""
    advice = how_to_install("transformers")
    return f"\nMost other decoders run through transformers: {advice}" if advice else ""


def _installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def _bundled(installed: Mapping[str, EntryPoint]) -> set[str]:
    return {name for name, p in installed.items() if p.dist and p.dist.name == "deepinfer"}


def _enabled(named: Iterable[str] | None, installed: Mapping[str, EntryPoint]) -> set[str]:
    if named is None:
        return set(installed)
    return _with_needs({*named, *_bundled(installed)}, installed) & installed.keys()


def _declared_by(plugin: ModuleType) -> type[Settings] | None:
    if not hasattr(plugin, "deepinfer_settings"):
        return None
    schema = plugin.deepinfer_settings()
    if not (isinstance(schema, type) and issubclass(schema, Settings)):
        raise TypeError("deepinfer_settings must return a subclass of Settings")
    return schema


@cache
def _joined(declared: tuple[tuple[str, type[Settings]], ...]) -> type[Settings]:
    if len(declared) < 2:
        return declared[0][1] if declared else Settings
    fields: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for plugin, schema in declared:
        for key, info in schema.model_fields.items():
            if key in Settings.model_fields and info.default == Settings.model_fields[key].default:
                continue
            if (owner := owners.setdefault(key, plugin)) != plugin:
                raise SettingsError(f"the plugins {owner!r} and {plugin!r} both declare {key!r}")
            fields[key] = info.annotation, info
    return create_model("Settings", __base__=tuple(schema for _, schema in declared), **fields)


def _with_needs(names: set[str], installed: Mapping[str, EntryPoint]) -> set[str]:
    """Add the plugins whose distributions these depend on, as installing them would."""

    def project(requirement: str) -> str:
        return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()

    dists = {name: point.dist for name, point in installed.items() if point.dist}
    lines = (line for name in names & dists.keys() for line in dists[name].requires or ())
    needed = {project(line) for line in lines if "extra" not in line.partition(";")[2]}
    more = {name for name, dist in dists.items() if project(dist.name) in needed} - names
    return _with_needs(names | more, installed) if more else names


def _objection(
    offer: Offer[Any], name: str | None, invariant: bool, chosen: Offer[Any] | None
) -> str | None:
    if offer.unsupported:
        return offer.unsupported
    if invariant and not offer.batch_invariant:
        return "is not batch-invariant"
    if name is not None and offer.name != name:
        return f"{name} was named"
    if name is None and offer.priority < 0:
        return "is taken only by name"
    return f"{chosen.name} ranks higher" if chosen else None


def _describe_broken(statuses: Iterable[PluginStatus]) -> str:
    return "; ".join(f"plugin {status.name!r} is broken: {status.detail}" for status in statuses)
