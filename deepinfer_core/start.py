"""Starts the kind of engine that the settings call for: in this process, or over several ranks."""

from __future__ import annotations

from deepinfer_core.api import Engine, Settings
from deepinfer_core.distributed.world import world_size


def start_engine(settings: Settings) -> Engine:
    """Load the model, or raise `StartupError`.

    Under torchrun this returns only on rank 0. The other ranks serve that one, and then exit.
    """
    # Torch is imported only now, so that help and mistakes in the settings come at once.
    from deepinfer_core.engine.startup.load import load_engine

    if world_size(settings) == 1:
        return load_engine(settings)
    from deepinfer_core.distributed.start import start_distributed_engine

    return start_distributed_engine(settings)
