"""Adds the command."""

from collections.abc import Iterator

from deepinfer_core.api import Command, hookimpl
from deepinfer_eval.command import evaluate


@hookimpl
def deepinfer_command() -> Iterator[Command]:
    yield Command("eval", evaluate)
