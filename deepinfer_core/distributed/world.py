"""How many ranks an engine has, and which of them this process is. Nothing here imports torch."""

from __future__ import annotations

import os
from dataclasses import dataclass

from deepinfer_core.api import Settings, SettingsError


@dataclass(frozen=True)
class World:
    """A rank is one of an engine's processes. Each has a device."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    """How many ranks this machine has."""
    folder: str | None = None
    """Where ranks that deepinfer launched find each other. None under torchrun."""

    @property
    def on_one_machine(self) -> bool:
        return self.local_size == self.size


def world_size(settings: Settings) -> int:
    return settings.data_parallel_size * group_size(settings)


def group_size(settings: Settings) -> int:
    """Return how many neighbouring ranks serve each that takes requests, itself included."""
    if settings.tensor_parallel_size > 1 and settings.context_parallel_size > 1:
        raise SettingsError(
            "tensor_parallel_size and context_parallel_size cannot both be above 1; the first"
            " shares out a long prompt's work too"
        )
    return settings.tensor_parallel_size * settings.context_parallel_size


def torchrun_world(settings: Settings) -> World | None:
    """Return None unless the settings call for several ranks, and torchrun has started them."""
    size = world_size(settings)
    if size == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    rank, started, local_rank, local_size = (int(os.environ[name]) for name in names)
    if started != size:
        raise SettingsError(
            f"torchrun started {started} ranks, and data_parallel_size times "
            f"tensor_parallel_size times context_parallel_size is {size}"
        )
    return World(rank, size, local_rank, local_size)


def torchrun_rank(settings: Settings) -> int | None:
    """Return this process's rank, or None unless torchrun has started the engine's ranks.

    Every rank must then call `start_engine`, and only rank 0 should touch a job's files.
    """
    world = torchrun_world(settings)
    return world.rank if world else None
