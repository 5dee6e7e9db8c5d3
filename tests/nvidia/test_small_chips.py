"""Every kernel and tile of the ordinary families, on Ampere, Ada and compute capability 12."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The A100 has more, but the other chips of its generation do not.
MAX_SHARED_BYTES = 99 * 1024
# The next kernel may read what these write before it waits.
NEVER_OVERLAPPED = {"_gather_rows", "_copy_bytes", "_lay_out_tokens"}


@pytest.mark.parametrize("architecture", [80, 89, 120])
def test_kernels_fit_and_use_only_what_the_chip_has(architecture):
    text = subprocess.check_output(
        [sys.executable, "-m", "tests.nvidia.small_chips", str(architecture)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    kernels = [json.loads(line) for line in text.splitlines()]
    assert not [each for each in kernels if "missed" in each], "launch them in small_chips.py"
    for kernel in kernels:
        assert kernel["shared"] <= MAX_SHARED_BYTES, kernel
        assert kernel["units"] in ([], ["mma.sync"]), kernel
        overlaps = kernel["architecture"] >= 90 and kernel["name"] not in NEVER_OVERLAPPED
        assert kernel["waits"] == kernel["overlaps"] == overlaps, kernel
    # The width of an operand decides the order of a sum, which must be the same in every tile.
    products = [each for each in kernels if each["units"] and "matmul" in each["name"]]
    assert {tuple(each["operand_widths"]) for each in products} == {("2",)}

    assert len(kernels) > 50 and {each["architecture"] for each in kernels} == {architecture}
    on_tensor_cores = {each["name"] for each in kernels if each["units"]}
    assert on_tensor_cores >= {"_attend", "_matmul", "_weight_only_matmul"}
    converts = (each["converts_fp8"] for each in kernels if each["name"] == "_weight_only_matmul")
    assert any(converts) == (architecture >= 89)
