"""Compiles kernels for a GPU that need not be there. It takes over Triton, so give it a process.

python -m tests.nvidia.ahead_of_time 90
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from deepinfer_core.api import (
    DenseAttentionSpec,
    MlpWeights,
    Rotary,
    Weight,
)

MAX_SHARED_BYTES = 227 * 1024


class AbsentDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(capability):
    """From now on a launch only compiles. Return the list that collects the compiled kernels."""
    triton.runtime.driver.set_active(AbsentDriver(capability))
    run, compiled = triton.JITFunction.run, []

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        if kernel not in compiled:
            compiled.append(kernel)
            assert kernel.metadata.shared <= MAX_SHARED_BYTES, describe(kernel)

    triton.JITFunction.run = compile_only
    return compiled


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", cubin.name], text=True)
    registers = re.search(r"REG:\d+ STACK:\d+", usage)[0]
    units = [name for name in ("wgmma", "tcgen05.mma", "mma.sync") if name in kernel.asm["ptx"]]
    return f"{kernel.name} {registers} SHARED:{kernel.metadata.shared} {' '.join(units)}"


def launch_ordinary_kernels():
    """Launch each kernel of the ordinary families in bfloat16, with each of its tiles."""
    from deepinfer_core.testing.kit import Cache, Kit
    from deepinfer_core.testing.sampler import random_draws
    from deepinfer_nvidia.attention import TritonAttention
    from deepinfer_nvidia.gemm import TritonDispatch, TritonGemm
    from deepinfer_nvidia.layer_ops import TritonLayerOps
    from deepinfer_nvidia.sampler import TritonSampler

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    kit = Kit({"accelerator": "cpu"}, frozenset())
    target = replace(kit.target, dtype=torch.bfloat16)
    attention = TritonAttention(target).dense(DenseAttentionSpec(32, 8, 128, 0.1))
    cache = Cache(kit, {"kv": attention.cache}, attention.page_size, rows=1, length=600)
    rotary = Rotary(empty(600, 128, dtype=torch.float32), empty(128), empty(128), 1e-6)
    for batch in (cache.batch([(1, 599)]), cache.batch([(1, 1)], decodes=1)):
        qkv = empty(len(batch.positions), 48, 128)
        queries = attention.store(qkv, rotary, batch.state["kv"], batch)
        attention.attend(queries, batch.state["kv"], attention.plan(batch))

    gemm, ops = TritonGemm(target), TritonLayerOps(target)
    mlp = gemm.mlp(MlpWeights(Weight(empty(16384, 1024)), Weight(empty(1024, 8192))))
    stacks = MlpWeights(Weight(empty(32, 1024, 1024)), Weight(empty(32, 1024, 512)))
    mixture = TritonDispatch().mixture(32, lambda _: stacks, gemm=gemm)
    for rows in (1, 64, 256, 4096):
        x = ops.add_rms_norm(empty(rows, 1024), empty(rows, 1024), empty(1024), 1e-6)[0]
        mixture(mlp(x), *ops.route(empty(rows, 32, dtype=torch.float32), 8, renormalize=True))

    logits, sampler = kit.random(2, 128256), TritonSampler()
    sampler.draw(logits, random_draws(kit, logits))
    sampler.log_sum_exp(logits)


if __name__ == "__main__":
    kernels = compile_instead_of_launching(int(sys.argv[1]))
    launch_ordinary_kernels()
    print("\n".join(map(describe, kernels)))
