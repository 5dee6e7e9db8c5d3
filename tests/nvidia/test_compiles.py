"""Every Triton kernel compiles for Hopper and for Blackwell, with or without a GPU here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.fixture(scope="module", params=[90, 100])
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def report(capability):
    text = subprocess.check_output(
        [sys.executable, "-m", "tests.nvidia.ahead_of_time", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    return [line.split() for line in text.splitlines()]


def test_no_kernel_is_left_out(capability, report):
    missed = {line[1] for line in report if line[0] == "MISSED"}
    # Hopper's own kernels use instructions that Blackwell lacks.
    excused = {module for module in missed if ".hopper" in module and capability != 90}
    assert missed == excused, "launch their kernels in ahead_of_time.py"
    assert excused or capability == 90, "the search for kernels found none"


def test_ordinary_products_use_tensor_cores(capability, report):
    unit = "wgmma" if capability == 90 else "tcgen05.mma"
    with_tensor_cores = {line[0] for line in report if unit in line}
    assert with_tensor_cores >= {"_attend", "_matmul", "_streaming_matmul", "_expert_matmul"}


def test_fp8_and_fp4_products_are_block_scaled_on_blackwell(capability, report):
    units = ["wgmma"] if capability == 90 else ["tcgen05.mma", "mxf8f6f4.block_scale"]
    assert [line[4:] for line in report if line[0] == "_scaled_matmul"] == [units] * 3
