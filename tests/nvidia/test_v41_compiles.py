"""V4.1's kernels compile at the released shapes, fit the chip, and use its tensor cores."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

# A few spilled registers cost little. Many mean that Triton has chosen a bad layout.
MAX_STACK_BYTES = 256


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def launch_kernels():
    from deepinfer_core import api
    from deepinfer_core.testing.kit import Cache, Kit
    from deepinfer_nvidia.v41 import gemm
    from deepinfer_nvidia.v41.hyper_connection import TritonHyperConnection
    from deepinfer_nvidia.v41.sparse_attention import TritonSparseAttention
    from tests.nvidia.test_v41_memory import RELEASED

    def weight(format, *shape):
        *stack, rows, columns = shape
        width, scale_rows = (columns, rows // 32) if format == "fp8" else (columns // 2, rows)
        sizes = (rows, width), (scale_rows, columns // 32)
        data, scales = (empty(*stack, *size, dtype=torch.uint8) for size in sizes)
        return api.Weight(data, format, scales)

    gemm.linear(weight("fp8", 1792, 5120))(empty(8192, 5120))
    stacks = api.MlpWeights(weight("fp4", 2, 4608, 5120), weight("fp4", 2, 5120, 2304), 10)
    gemm.experts(stacks)(empty(32, 5120), empty(32, 2, dtype=torch.int32), floats(32, 2))

    tensors = floats(24, 20480), floats(24), floats(3), empty(5120)
    residual = api.Residual(empty(32, 4, 5120), floats(32, 4), floats(32, 4), floats(32, 4, 4))
    connection = TritonHyperConnection(api.HyperConnectionSpec(*tensors, 20, 1e-6, 1e-20))
    connection.cross(empty(32, 5120), residual)

    attention = TritonSparseAttention(RELEASED)
    specs = {"e": attention.entries(1), "k": attention.index_keys(1), "w": attention.window}
    cache = Cache(Kit({"accelerator": "cpu"}, frozenset()), specs, 64, rows=1, length=64)
    entries, keys, window = cache.rows.state.values()
    plan, stored = attention.plan(cache.batch([(1, 32)])), api.GlobalCache(1, entries, keys)
    layer = api.WindowLayer(floats(64, 64), empty(512), floats(64))
    selection = attention.select(empty(32, 32, 128), empty(32, 32), layer.rotary, stored, plan)
    attention.attend(empty(32, 64, 512), empty(32, 512), layer, window, plan, selection)


@pytest.mark.parametrize(("capability", "unit"), [(90, "wgmma"), (100, "tcgen05.mma")])
def test_compiles(capability, unit):
    done = subprocess.run(
        [sys.executable, "-m", "tests.nvidia.test_v41_compiles", str(capability)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    products = [line for line in lines if line.split()[0] in ("_packed_matmul", "score", "attend")]
    assert len(products) == 5 and all(unit in line for line in products), done.stdout
    for line in lines:
        assert int(re.search(r"STACK:(\d+)", line)[1]) <= MAX_STACK_BYTES, line


if __name__ == "__main__":
    from tests.nvidia.ahead_of_time import compile_instead_of_launching, describe

    kernels = compile_instead_of_launching(int(sys.argv[1]))
    launch_kernels()
    print("\n".join(map(describe, kernels)))
