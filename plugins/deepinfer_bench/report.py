"""A sweep's tables and plots."""

from __future__ import annotations

import importlib.util
import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from deepinfer_bench import common
from deepinfer_core.api import SettingsError

Run = dict[str, Any]

_SHARED = {"share_of_limit": ("Of the limit", ".0%"), "bound": ("Bound by", "")}
COLUMNS = {
    "decode": {
        "requests": ("Requests decoding", ""),
        "tokens_per_s": ("Tokens/s", ",.0f"),
        "tokens_per_s_per_user": ("Tokens/s a user", ",.1f"),
        "step_ms": ("Step, ms", ",.2f"),
        "tokens_per_step": ("Tokens a step", ".2f"),
        **_SHARED,
        "idle_share": ("Device idle", ".1%"),
    },
    "prefill": {
        "requests": ("Prompts", ""),
        "tokens_per_s": ("Tokens/s", ",.0f"),
        "latency_ms": ("Latency, ms", ",.1f"),
        **_SHARED,
    },
}
X_AXES = {
    "decode": ("tokens_per_s_per_user", "Tokens/s for each user"),
    "prefill": ("latency_ms", "Time until every prompt has its first token, ms"),
}

log = logging.getLogger("deepinfer")


def plot(
    sweeps: Annotated[list[Path], typer.Argument(help="Folders that `bench sweep` wrote.")],
    out: Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Where the plots go.")],
) -> None:
    """Draw several sweeps in the same two plots, each named after its folder."""
    common.make_folder(out)
    try:
        runs = {path.name: json.loads((path / "sweep.json").read_text()) for path in sweeps}
        draw(runs, out)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SettingsError(f"cannot plot these sweeps: {error!r}") from None


def tables(run: Run) -> str:
    """Return Markdown that also reads well in a terminal."""
    ceilings = f"{run['ceiling_tflops']:.3g} TFLOP/s and {run['ceiling_gb_per_s']:,.1f} GB/s"
    parts = [f"{_title(run)}\nCeilings measured in this run: {ceilings}"]
    for phase, columns in COLUMNS.items():
        if run[phase]:
            rows = [[heading for heading, _ in columns.values()]]
            rows.append(["-" * (len(heading) - 1) + ":" for heading in rows[0]])
            rows += [
                [_cell(point.get(key), *column) for key, column in columns.items()]
                for point in run[phase]
            ]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts) + "\n"


def draw(runs: dict[str, Run], out: Path) -> None:
    if not importlib.util.find_spec("matplotlib"):
        log.warning("no plots without matplotlib; `deepinfer bench plot` can draw them later")
        return
    from matplotlib.figure import Figure

    for phase, (x_key, x_label) in X_AXES.items():
        if not (shown := {name: run for name, run in runs.items() if run[phase]}):
            continue
        figure = Figure(figsize=(8, 5), dpi=130, layout="constrained")
        axes = figure.subplots()
        for name, run in shown.items():
            points = sorted(run[phase], key=lambda point: point["requests"])
            places = [(point[x_key], point["tokens_per_s"]) for point in points]
            axes.plot(*zip(*places, strict=True), marker="o", label=name)
            for point, place in zip(points, places, strict=True):
                axes.annotate(_note(point), place, (5, 6), textcoords="offset points", fontsize=8)
        figure.suptitle(f"{phase.capitalize()}: requests at once, and share of the limit")
        axes.set_title("\n".join(dict.fromkeys(map(_title, shown.values()))), fontsize=9)
        axes.set(xlabel=x_label, ylabel="Tokens/s in all")
        axes.set_xlim(0, 1.15 * axes.dataLim.xmax)
        axes.set_ylim(0, 1.15 * axes.dataLim.ymax)
        axes.grid(alpha=0.3)
        if len(shown) > 1:
            axes.legend()
        figure.savefig(out / f"{phase}.png")


def _title(run: Run) -> str:
    title = f"{run['model']} on {run['card']}, {run['dtype']}, {run['context']:,} tokens"
    return f"{title}\n{run['note']}" if "note" in run else title


def _cell(value: Any, heading: str, style: str) -> str:
    return ("-" if value is None else format(value, style)).rjust(len(heading))


def _note(point: dict[str, Any]) -> str:
    share = f" ({point['share_of_limit']:.0%})" if "share_of_limit" in point else ""
    return f"{point['requests']}{share}"
