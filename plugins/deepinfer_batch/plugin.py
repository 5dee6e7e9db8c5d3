"""Adds the command."""

from collections.abc import Iterator

from deepinfer_batch.command import batch
from deepinfer_core.api import Command, hookimpl


@hookimpl
def deepinfer_command() -> Iterator[Command]:
    yield Command("batch", batch)
