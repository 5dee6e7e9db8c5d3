from pathlib import Path

import pytest
from huggingface_hub import errors, snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def outside_data(relative):
    """Return a path in the folder of other people's data beside the checkout, or skip the test."""
    path = Path(__file__).parents[3] / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs {relative}, which is not part of the repository")
    return path


def from_the_hub(model):
    """Return a model's name, or skip the test if the Hub does not serve it.

    The Hub's own client decides, so that a fault in our loading still fails the test.
    """
    try:
        snapshot_download(model, allow_patterns=["config.json"])
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        pytest.skip(f"needs {model}: {str(error).splitlines()[0]}")
    return model
