"""Which rank a process is. Nothing here imports torch."""

from __future__ import annotations

import os
from dataclasses import dataclass

from deepinfer_core.api import Settings, SettingsError, StartupError


class RankError(StartupError):
    """A rank failed, died or hung. The engine cannot go on."""


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    local_size: int
    """How many ranks this machine has."""
    folder: str | None = None
    """Where ranks that deepinfer started find each other. None under torchrun."""


def num_ranks(settings: Settings) -> int:
    return settings.data_parallel_size * settings.context_parallel_size


def torchrun_place(settings: Settings) -> Place | None:
    """Return None unless the settings call for several ranks, and torchrun has started them."""
    size = num_ranks(settings)
    if size == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    rank, started, local_rank, local_size = (int(os.environ[name]) for name in names)
    if started != size:
        raise SettingsError(
            f"torchrun started {started} ranks, and data_parallel_size times "
            f"context_parallel_size is {size}"
        )
    return Place(rank, size, local_rank, local_size)
