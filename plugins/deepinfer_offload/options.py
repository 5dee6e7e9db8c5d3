"""The table `plugins.offload`."""

from __future__ import annotations

from pydantic import PositiveFloat

from deepinfer_core.api import Options


class OffloadOptions(Options):
    pool_gb: PositiveFloat | None = None
    """For benchmarks with dummy weights: layers share host buffers of this size in all."""
