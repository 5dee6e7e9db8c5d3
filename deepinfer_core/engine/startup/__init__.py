"""From settings to a running engine. `load.py` calls the others, in this order.

`resolver.py`                  Chooses among the plugins' offers
`backend_choice.py`            Finds backends for what the best lacks, and `fallback.py` joins them
`engine_spec.py`               All that is decided before any weights are read
`model_builder.py`             Builds the backends, the model and any drafter
`self_check.py`                Checks backends that are new to the chip
`sizing.py`, `profile_run.py`  Give the KV cache the memory that a step leaves
`report.py`                    Tells the user what came of it

`rank_setup.py` has the points at which one of several ranks differs, and `survey.py` stops after
the choices.
"""

from deepinfer_core.api import StartupError

try:
    import torch  # noqa: F401
except RuntimeError as error:  # It loads every device's extension, with or without the driver.
    cause = f"{error} ({error.__cause__})".replace("\n", " ")
    raise StartupError(f"PyTorch cannot be imported: {cause}") from error
