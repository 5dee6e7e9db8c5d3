"""The hooks."""

from __future__ import annotations

from collections.abc import Iterator

import typer

from deepinfer_bench.throughput import throughput
from deepinfer_core.api import Command, hookimpl


@hookimpl
def deepinfer_command() -> Iterator[Command]:
    bench = typer.Typer(help="Measure speed.", no_args_is_help=True)
    bench.command()(throughput)
    yield Command("bench", bench)
