"""Ampere, Ada and compute capability 12. `small_chips_sweep.py` has every kernel and tile."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ARCHITECTURES = 80, 89, 120
# The A100 has more, but the other chips of its generation do not.
MAX_SHARED_BYTES = 99 * 1024
# The next kernel may read what these copy before it waits.
NEVER_OVERLAPPED = {"_gather_rows", "_copy_bytes"}


def check(*options):
    text = subprocess.check_output(
        [sys.executable, "-m", "tests.nvidia.small_chips", *map(str, options)],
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
    return kernels


def test_kernels_fit_and_use_only_what_each_chip_has():
    kernels = check(*ARCHITECTURES)
    for architecture in ARCHITECTURES:
        own = {each["name"]: each for each in kernels if each["architecture"] == architecture}
        assert all(own[name]["units"] for name in ("_attend", "_matmul", "_weight_only_matmul"))
        assert own["_weight_only_matmul"]["converts_fp8"] == (architecture >= 89)
