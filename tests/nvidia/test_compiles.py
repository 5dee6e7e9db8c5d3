"""The bfloat16 kernels, which the interpreter cannot check, at least compile for their chips."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(("capability", "tensor_cores"), [(90, "wgmma"), (100, "tcgen05.mma")])
def test_ordinary_kernels_compile(capability, tensor_cores):
    report = subprocess.check_output(
        [sys.executable, "-m", "tests.nvidia.ahead_of_time", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    with_tensor_cores = {line.split()[0] for line in report.splitlines() if tensor_cores in line}
    assert with_tensor_cores == {"_attend", "_matmul", "_streaming_matmul", "_expert_matmul"}
