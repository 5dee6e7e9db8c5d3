"""What the commands share: their flags, starting an engine, and printing a result."""

from __future__ import annotations

import json
import sys
from collections.abc import Collection, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from deepinfer_bench import options
from deepinfer_core import LLM
from deepinfer_core.api import Engine, SamplingParams, Settings, SettingsError
from deepinfer_core.api.errors import nearest

Repeats = Annotated[int, typer.Option(min=1, help="Timed runs, of which the median counts.")]
RankSlice = Annotated[
    int | None,
    typer.Option(
        metavar="RANKS",
        min=1,
        help="Be one of this many ranks of DeepSeek-V4.1, with random weights and no network.",
    ),
]
Profile = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        file_okay=False,
        help="After timing, write Chrome traces there and show the time by kernel.",
    ),
]


def counts(flag: str, text: str) -> list[int]:
    """Read a list such as 1,64,256."""
    try:
        numbers = [int(part) for part in text.split(",")]
        if min(numbers) > 0:
            return list(dict.fromkeys(numbers))
    except ValueError:
        pass
    raise SettingsError(f"{flag} takes positive numbers such as 1,64,256, not {text!r}")


def chosen(names: list[str] | None, valid: Collection[str]) -> list[str]:
    """Return the names that were given, or all the valid ones."""
    for name in names or ():
        if name not in valid:
            raise SettingsError(f"there is no {name!r}; {nearest(name, valid)}")
    return names or list(valid)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingsError(f"cannot make {path}: {error.strerror}") from None


def sliced(settings: Settings, ranks: int | None) -> Settings:
    if ranks is None:
        return settings
    return options.changed(settings, rank_slice=ranks).model_copy(update={"load_format": "dummy"})


def with_defaults(settings: Settings, **defaults: Any) -> Settings:
    """The benchmark's own defaults yield to whatever the user has set."""
    # Repeated prompts would otherwise be timed as cache hits.
    defaults = {"enable_prefix_caching": False, **defaults}
    return Settings.model_validate(defaults | settings.model_dump(exclude_unset=True))


def start(settings: Settings, **defaults: Any) -> LLM:
    return LLM(**with_defaults(settings, **defaults).model_dump(exclude_unset=True))


def command_line(settings: Settings, folder: Path, *arguments: str) -> list[str]:
    """Return a command of deepinfer that reads these settings from a file, which is written."""
    config = folder / "deepinfer.toml"
    config.write_text("\n".join(_toml(settings.model_dump(mode="json", exclude_unset=True))))
    return [sys.executable, "-m", "deepinfer_core", *arguments, f"--config={config}"]


def _toml(table: dict[str, Any]) -> Iterator[str]:
    def spell(value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{', '.join(_toml(value))}}}"
        if isinstance(value, list):
            return f"[{', '.join(map(spell, value))}]"
        return json.dumps(value, ensure_ascii=False)

    return (f"{spell(key)} = {spell(value)}" for key, value in table.items() if value is not None)


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def describe(engine: Engine) -> dict[str, Any]:
    fields = {
        "engine": f"deepinfer {version('deepinfer')}",
        "card": engine.platform.description,
        "model": Path(engine.settings.model).name,
        "dtype": engine.settings.dtype,
        "batch_invariant": engine.settings.batch_invariant,
    }
    wanted = options.read(engine.settings)
    if ranks := wanted.rank_slice:
        skew = f" and a routing skew of {wanted.routing_skew:g}" if wanted.routing_skew else ""
        fields["note"] = f"One rank of {ranks}, with random weights{skew}; the network is left out"
    return fields


def print_line(fields: dict[str, Any]) -> None:
    print(json.dumps(fields), flush=True)
