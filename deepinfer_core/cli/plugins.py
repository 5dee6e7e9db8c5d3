"""`deepinfer plugins`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from deepinfer_core.api import Settings


def plugins(
    settings: Settings,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show what is installed, what would be chosen, and why."""
    from deepinfer_core.engine.startup import survey

    found = survey(settings, with_model="model" in settings.model_fields_set)
    if as_json:
        report = {
            "plugins": [asdict(plugin) for plugin in found.plugins],
            "choices": [
                {"kind": choice.kind, "chosen": choice.chosen, "passed_over": choice.passed_over}
                for choice in found.choices
            ],
        }
        print(json.dumps(report, indent=2))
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


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
