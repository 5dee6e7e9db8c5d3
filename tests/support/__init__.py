from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def outside_data(relative):
    """Return a path in the folder of other people's data beside the checkout, or skip the test."""
    path = Path(__file__).parents[3] / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs {relative}, which is not part of the repository")
    return path
