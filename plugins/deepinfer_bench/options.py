"""The `[plugins.bench]` table, which is how a command speaks to this plugin's hooks."""

from __future__ import annotations

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from deepinfer_core.api import Options, Settings


class BenchOptions(Options):
    rank_slice: PositiveInt | None = None
    """Run as one of this many expert-parallel ranks, with random weights and no network."""
    drafts: NonNegativeInt = 3
    """How many drafts a rank slice verifies for each request in each step."""
    routing_skew: float = Field(0, ge=0, le=10)
    """The deviation of the logarithms of a rank slice's experts' popularity. 0: even routing."""
    deal_picks: bool = True
    """False: a slice of one rank, which holds every expert, follows its own router."""
    engram_gb: PositiveFloat = 4
    """The size of a rank slice's Engram tables together, in host memory."""
    tensor_slice: PositiveInt | None = None
    """Run as one of this many tensor-parallel ranks. `bench tensor-slice` sets this."""
    record: bool = False
    """List the operations that the model asks the backends for. `bench kernels` sets this."""
    scripted_acceptance: bool = False
    """A script decides which drafts of a rank slice are right. `bench draft-schedule` sets this."""


def read(settings: Settings) -> BenchOptions:
    return settings.plugins.options("bench", BenchOptions)


def changed(settings: Settings, plugin: str = "bench", **options: Any) -> Settings:
    table = settings.plugins.tables.get(plugin, {}) | options
    plugins = settings.plugins.model_copy(update={plugin: table})
    return settings.model_copy(update={"plugins": plugins})
