"""The step: schedule, run, record. Start reading at `engine.py`."""

from deepinfer_core.api import Engine, Settings


def start_engine(settings: Settings) -> Engine:
    """Torch is imported only now, so that help and mistakes in the settings come at once."""
    from deepinfer_core.engine.startup.load import start_engine

    return start_engine(settings)
