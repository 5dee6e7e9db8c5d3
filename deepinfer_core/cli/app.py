"""Puts the commands together, and turns whatever ends one into an exit status."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from deepinfer_core.api import (
    Command,
    EngineDeadError,
    RequestError,
    Settings,
    SettingsError,
    StartupError,
)
from deepinfer_core.cli.flags import with_flags
from deepinfer_core.cli.generate import generate
from deepinfer_core.cli.plugins import plugins
from deepinfer_core.cli.verify import verify
from deepinfer_core.config import load_settings, schema_before_flags
from deepinfer_core.registry import Registry, how_to_install

BUILT_IN = [
    Command("generate", generate),
    Command("verify", verify),
    Command("plugins", plugins),
]
USER_ERROR = 2
CRASH = 70  # EX_SOFTWARE. Python's own 1 would read as "the job ran, and a row failed".
INTERRUPTED = 130

# Typer exports only a subclass, and takes the class itself from click or from its own copy of it.
UsageError: Any = typer.BadParameter.__base__

log = logging.getLogger("deepinfer")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    args = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    _replace_closed_streams()
    with _logging_to_stderr():
        try:
            command = typer.main.get_command(_assemble(args[0]))
            status = command.main(args, "deepinfer", standalone_mode=False)
        except (StartupError, RequestError, EngineDeadError) as error:
            log.error("%s", error)
            return USER_ERROR
        except UsageError as error:
            if message := error.format_message():  # Empty where a group has shown its help.
                log.error("%s", message)
            return USER_ERROR
        except (KeyboardInterrupt, typer.Abort):
            return INTERRUPTED
        except Exception:
            traceback.print_exc()
            return CRASH
    return status if isinstance(status, int) else 0


def _assemble(first_argument: str) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,  # Rich's tables cut long flags short at 80 columns.
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_deepinfer)
    schema = schema_before_flags()
    taken = {command.name for command in BUILT_IN}
    others = [] if first_argument in {*taken, "--version"} else _plugin_commands()
    # Each command has dozens of flags, which take time to build. Only help needs them all.
    named = first_argument in {*taken, *(command.name for command in others)}

    def needed(command: Command) -> bool:
        return not named or command.name == first_argument

    for command in filter(needed, BUILT_IN):
        _add(app, command, schema)
    for command in filter(needed, others):
        try:
            if command.name in taken:
                raise ValueError("another command has that name")
            # One function that Typer cannot convert would take the whole app with it.
            typer.main.get_command(_add(typer.Typer(), command, schema))
        except Exception as error:
            log.warning("a plugin's command %r is left out: %s", command.name, error)
        else:
            _add(app, command, schema)
            taken.add(command.name)
    if first_argument not in taken and (advice := how_to_install(first_argument)):
        raise SettingsError(f"there is no command {first_argument!r} without its plugin; {advice}")
    return app


def _plugin_commands() -> list[Command]:
    try:
        registry = Registry(load_settings(None, {}).plugins)
    except StartupError as error:
        # Help must work all the same, and the command's own flags may yet mend the settings.
        log.warning("%s", error)
        registry = Registry(Settings().plugins)
    return registry.commands()


def _add(app: typer.Typer, command: Command, schema: type[Settings]) -> typer.Typer:
    if isinstance(command.run, typer.Typer):
        app.add_typer(_group_with_flags(command.run, schema), name=command.name)
    else:
        app.command(command.name)(with_flags(command.run, schema))
    return app


def _group_with_flags(group: typer.Typer, schema: type[Settings]) -> typer.Typer:
    group = copy(group)
    group.registered_commands = [copy(info) for info in group.registered_commands]
    group.registered_groups = [copy(info) for info in group.registered_groups]
    for command in group.registered_commands:
        if command.callback:
            command.callback = with_flags(command.callback, schema)
    for subgroup in group.registered_groups:
        if subgroup.typer_instance:
            subgroup.typer_instance = _group_with_flags(subgroup.typer_instance, schema)
    return group


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"deepinfer {version('deepinfer')}")
        raise typer.Exit


def _deepinfer(
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Batch inference for large language models."""


def _replace_closed_streams() -> None:
    """Otherwise a file that a command opens would get one's number, and a library's warnings."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        try:
            # Looked up each time: a progress bar swaps sys.stderr to keep lines above itself.
            print(level + self.format(record), file=sys.stderr, flush=True)
        except OSError:
            # A job outlives the reader of its log. Python would try the line again at exit.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler, level = _StderrHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
