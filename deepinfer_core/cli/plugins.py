"""`deepinfer plugins`."""

from __future__ import annotations

import json
import platform
import sys
from dataclasses import asdict
from importlib.metadata import packages_distributions, version
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from deepinfer_core.api import Settings, StartupError

if TYPE_CHECKING:
    from deepinfer_core.testing.runner import SuiteReport

# A report is for pasting, so it leaves out the plugins' tables, which may hold keys.
SHAPE_THE_CHECK = {"model", "accelerator", "dtype", "batch_invariant", "backends"}


def plugins(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Hold the chosen backends against the reference.")
    ] = False,
) -> int:
    """Show what is installed, what would be chosen and why, and what a model needs."""
    with_model = "model" in settings.model_fields_set
    if check:
        return 0 if _check(settings, with_model=with_model, as_json=as_json) else 1
    _show(settings, with_model=with_model, as_json=as_json)
    return 0


def _show(settings: Settings, *, with_model: bool, as_json: bool) -> None:
    from deepinfer_core.cli.needs import Needs
    from deepinfer_core.distributed.world import world_size
    from deepinfer_core.engine.startup.survey import survey

    found = survey(settings, with_model=with_model, ranks=(ranks := world_size(settings)))
    needs = found.spec and Needs.of(found.spec, ranks)
    if as_json:
        report = {
            "plugins": [asdict(plugin) for plugin in found.plugins],
            "choices": [
                {"kind": choice.kind, "chosen": choice.chosen, "passed_over": choice.passed_over}
                for choice in found.choices
            ],
        }
        print(json.dumps(report | ({"needs": asdict(needs)} if needs else {}), indent=2))
        return
    installed = _table("Plugin", "Version", "State", "Detail")
    for plugin in found.plugins:
        installed.add_row(plugin.name, plugin.version, plugin.state, plugin.detail)
    choices = _table("Kind", "Chosen", "Passed over")
    for choice in found.choices:
        reasons = "\n".join(f"{name}: {reason}" for name, reason in choice.passed_over.items())
        choices.add_row(choice.kind, choice.chosen or "(none)", reasons)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(installed, "", choices)
    if needs:
        room = _table("The model needs", "")
        for row in needs.rows():
            room.add_row(*row)
        console.print("", room)


def _check(settings: Settings, *, with_model: bool, as_json: bool) -> bool:
    before = set(sys.modules) - {"torch"}
    from deepinfer_core.engine.startup.survey import identify
    from deepinfer_core.testing.runner import run_suites

    chip, plugins = identify(settings)
    facts = {
        "deepinfer": version("deepinfer"),
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "chip": ", ".join(filter(None, [chip.description, chip.toolkit])),
        "plugins": ", ".join(f"{p.name} {p.version} ({p.state})" for p in plugins),
        "settings": settings.model_dump_json(include=SHAPE_THE_CHECK, exclude_defaults=True),
    }

    def say(text: str) -> None:
        if not as_json:  # As it goes, because a kernel may take the process with it.
            print(text, flush=True)

    say("".join(f"{name}: {value}\n" for name, value in facts.items()))
    outcomes = []
    for outcome in run_suites(settings, with_model=with_model):
        outcomes.append(outcome)
        say(_describe(outcome))
    if not any(outcome.passed or outcome.failed for outcome in outcomes):
        why = next((text for each in outcomes for text in each.skipped), "no suite fits the model")
        raise StartupError(f"nothing could be checked: {why}")

    # The core knows no kernel library by name, but it can see what was loaded.
    owners, loaded = packages_distributions(), set(sys.modules) - before
    names = sorted({name for module in loaded for name in owners.get(module, ())})
    libraries = ", ".join(f"{name} {version(name)}" for name in names)
    passed = not any(outcome.failed for outcome in outcomes)
    say(f"\nlibraries: {libraries}\nresult: {'passed' if passed else 'FAILED'}")
    if as_json:
        suites = [asdict(outcome) for outcome in outcomes]
        report = {**facts, "libraries": libraries, "suites": suites, "passed": passed}
        # JSON has no infinity, which is the error of a NaN.
        print(json.dumps(report, indent=2).replace(": Infinity", ": 1e999"))
    return passed


def _describe(outcome: SuiteReport) -> str:
    state = "FAILED" if outcome.failed else "passed" if outcome.passed else "skipped"
    line = f"{outcome.suite}: {state}"
    if outcome.backends:
        backends = ", ".join(f"{kind}={name}" for kind, name in outcome.backends.items())
        cases = outcome.passed + len(outcome.failed) + len(outcome.skipped)
        line += f" ({outcome.passed} of {cases} cases pass in {outcome.dtype}; {backends})"
    if outcome.worst_error is not None:
        line += f", worst error {outcome.worst_error:.1e} of {outcome.tolerance:.0e} allowed"
    notes = [f"  failed: {text}" for text in outcome.failed]
    return "\n".join([line, *notes, *(f"  skipped: {text}" for text in outcome.skipped)])


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
