"""The kernels compile for Hopper and Blackwell, fit them, and use their tensor cores.

They do so under the installed Triton, and under the newest supported, which `make` keeps apart.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
NEWEST = Path(sys.prefix) / "newest-triton"
# A few spilled registers cost little. Many mean that Triton has chosen a bad layout.
MAX_STACK_BYTES = 256
THEIR_TWINS = {"_packed_matmul", "score", "attend"}


@pytest.fixture(scope="module", params=[90, 100])
def capability(request):
    return request.param


@pytest.fixture(scope="module", params=["installed", "newest"])
def python_path(request):
    if request.param == "installed":
        return {}
    if not NEWEST.exists():
        pytest.skip("make test installs the newest Triton")
    return {"PYTHONPATH": str(NEWEST)}


@cache
def compile_all(capability, *which, **environment):
    text = subprocess.check_output(
        [sys.executable, "-m", "tests.nvidia.ahead_of_time", str(capability), *which],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"} | environment,
        text=True,
    )
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="module")
def report(capability, python_path, pytestconfig):
    if capability == 100 and python_path and not pytestconfig.getoption("--slow"):
        pytest.skip("slow: `make test-all` runs it")
    return compile_all(capability, **python_path)


@pytest.fixture(scope="module")
def kernels(report):
    return [line for line in report if "missed" not in line]


def test_the_pin_ends_at_the_versions_that_make_installs():
    project = tomllib.loads((ROOT / "deepinfer_nvidia" / "pyproject.toml").read_text())["project"]
    [pin] = [r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "triton"]
    makefile = (ROOT / "Makefile").read_text()
    oldest, newest = (
        Version(re.search(rf"^{end}_TRITON := (.+)", makefile, re.MULTILINE)[1])
        for end in ("OLDEST", "NEWEST")
    )
    assert oldest in pin and newest in pin
    assert f"{oldest.major}.{oldest.minor - 1}.9" not in pin
    assert f"{newest.major}.{newest.minor + 1}.0" not in pin


@pytest.mark.parametrize("python_path", ["newest"], indirect=True)
def test_the_kernels_that_hopper_replaces_compile_under_the_newest_triton(python_path):
    assert {line["name"] for line in compile_all(100, "twins", **python_path)} >= THEIR_TWINS


def test_no_kernel_is_left_out(capability, report):
    missed = {line["missed"] for line in report if "missed" in line}
    for_packed = {"_round_to_fp8", "_arrange_words", "_bias_scales"}
    replaced = THEIR_TWINS | for_packed if capability == 90 else {"_attend_expanded"}
    assert missed == replaced, "launch the others in ahead_of_time.py"


def test_products_use_tensor_cores(capability, kernels):
    unit, v41 = ("wgmma", set()) if capability == 90 else ("tcgen05.mma", THEIR_TWINS)
    with_tensor_cores = {kernel["name"] for kernel in kernels if unit in kernel["units"]}
    ordinary = {"_attend", "_matmul", "_streaming_matmul", "_expert_matmul"}
    ordinary |= {"_weight_only_matmul", "_weight_only_experts"}
    assert with_tensor_cores >= ordinary | v41
    # The tiles for a few tokens are too small for those units.
    assert all(kernel["units"] for kernel in kernels if kernel["name"] in ordinary | v41)


@pytest.mark.parametrize("capability", [100], indirect=True)
def test_invariant_attention_keeps_to_one_unit_on_blackwell(kernels):
    """There the small tiles' unit sums along a line in another order."""
    units = [each["units"] for each in kernels if each["invariant"] and each["name"] == "_attend"]
    assert units == [["tcgen05.mma"]] * 3


def test_products_with_packed_weights_sum_in_one_order_whatever_the_tile(kernels):
    """With more than two neighbouring columns in a thread, Triton has permuted them."""
    packed = [each for each in kernels if each["name"].startswith("_weight_only")]
    assert {width for each in packed for width in each["operand_widths"]} == {"2"}


def test_fp8_and_fp4_products_are_block_scaled_on_blackwell(capability, kernels):
    units = ["wgmma"] if capability == 90 else ["tcgen05.mma", "mxf8f6f4.block_scale"]
    assert [each["units"] for each in kernels if each["name"] == "_scaled_matmul"] == [units] * 3


def test_engram_rows_cross_the_bus_in_wide_loads_wherever_their_table_begins(kernels):
    """Only the scales are read by the byte."""
    aligned, shifted = (each["byte_loads"] for each in kernels if each["name"] == "_read_rows")
    assert shifted <= aligned <= 8


@pytest.mark.parametrize("python_path", ["installed"], indirect=True)
def test_v41_spills_few_registers(kernels):
    """Tiles are tuned for one release. Under 3.9, `attend` takes 272 bytes on Blackwell."""
    v41 = [kernel for kernel in kernels if kernel["module"].split(".")[1] == "v41"]
    worst = max(v41, key=lambda kernel: kernel["stack"])
    assert worst["stack"] <= MAX_STACK_BYTES, worst
