"""Too long for CI, so it runs only by name: pytest tests/nvidia/small_chips_sweep.py"""

import pytest

from tests.nvidia.test_small_chips import ARCHITECTURES, check


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_and_tile_fits(architecture):
    assert len(check("--all", architecture)) > 50
