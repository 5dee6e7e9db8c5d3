"""Compiles kernels for a GPU that need not be there. It takes over Triton, so give it a process.

python -m tests.nvidia.ahead_of_time 90
"""

import ast
import pkgutil
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib import import_module

import torch
import triton
from triton.backends.compiler import GPUTarget

import deepinfer_nvidia
from deepinfer_core.api import (
    DenseAttentionSpec,
    GlobalCache,
    MlpWeights,
    Rotary,
    Weight,
)

MAX_SHARED_BYTES = 227 * 1024
INSTRUCTIONS = "wgmma", "tcgen05.mma", "mma.sync", "mxf8f6f4.block_scale"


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
    units = [name for name in INSTRUCTIONS if name in kernel.asm["ptx"]]
    return f"{kernel.name} {registers} SHARED:{kernel.metadata.shared} {' '.join(units)}"


def all_kernels():
    """Return the package's Triton functions that no other one calls."""
    modules = pkgutil.walk_packages(deepinfer_nvidia.__path__, "deepinfer_nvidia.")
    names = [module.name for module in modules if ".tilelang_" not in module.name]
    functions = [
        value
        for name in names
        for value in vars(import_module(name)).values()
        if isinstance(value, triton.JITFunction) and value.fn.__module__ == name
    ]
    called = {
        id(function.fn.__globals__.get(node.id))
        for function in functions
        for node in ast.walk(function.parse())
        if isinstance(node, ast.Name) and node.id not in function.fn.__code__.co_varnames
    }
    return [function for function in functions if id(function) not in called]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def launch_ordinary_kernels():
    """Launch each kernel of the ordinary families in bfloat16, with each of its tiles."""
    from deepinfer_core.testing.kit import Cache, Kit
    from deepinfer_core.testing.sampler import random_draws
    from deepinfer_nvidia.attention import TritonAttention
    from deepinfer_nvidia.gemm import TritonDispatch, TritonGemm
    from deepinfer_nvidia.layer_ops import TritonLayerOps
    from deepinfer_nvidia.sampler import TritonSampler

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


def launch_block_scaled_products():
    """One with FP8 weights and the wide tile, then two with FP4 experts and the narrow one."""
    from deepinfer_core.testing.kit import Kit
    from deepinfer_core.testing.quantized import _weight
    from deepinfer_nvidia.sm100.gemm import BlockScaledGemm

    kit = Kit({"accelerator": "cpu"}, frozenset())
    gemm = BlockScaledGemm(kit.target)
    gemm.linear(_weight(kit, "fp8", 256, 5120))(empty(256, 5120))
    stacks = MlpWeights(_weight(kit, "fp4", 2, 4608, 5120), _weight(kit, "fp4", 2, 5120, 2304), 10)
    ids, factors = empty(32, 2, dtype=torch.int32), empty(32, 2, dtype=torch.float32)
    gemm.experts(stacks)(empty(32, 5120), ids, factors)


def launch_v41_kernels():
    """Launch the large ones that have a test of their own, and then the rest."""
    from deepinfer_core.testing.kit import Cache, Kit
    from deepinfer_core.testing.residual import _engram
    from deepinfer_nvidia.layer_ops import TritonLayerOps
    from deepinfer_nvidia.v41.places import place_blocks
    from deepinfer_nvidia.v41.sparse_attention import TritonSparseAttention
    from tests.nvidia.test_v41_compiles import floats, launch_kernels
    from tests.nvidia.test_v41_memory import RELEASED

    launch_kernels()
    kit = Kit({"accelerator": "cpu", "dtype": "bfloat16"}, frozenset())
    attention, ops = TritonSparseAttention(RELEASED), TritonLayerOps(kit.target)
    specs = {"e": attention.entries(2), "k": attention.index_keys(2), "p": attention.pending(2)}
    cache = Cache(kit, specs, attention.page_size, rows=1, length=64)
    batch, (entries, keys, pending) = cache.batch([(1, 32)]), cache.rows.state.values()
    plan, stored = attention.plan(batch), GlobalCache(2, entries, keys)
    latents = attention.pool(floats(32, 1024), empty(512), 2, pending, plan)
    attention.store_global(latents, empty(32, 128), empty(128), floats(64, 64), stored, plan)
    place_blocks(batch.rows, batch.rows, 5)

    ops.route_biased(floats(32, 384), 6, floats(2, 384), None, scale=1.5)
    engram = ops.engram(_engram(kit, 4, 5120, 4, 8, 256, 10))
    engram.fetch(engram.hash(batch))
    engram.gate(empty(32, 4, 5120), empty(32, 5, 5120), empty(32, dtype=torch.bool))


def main(capability):
    """Print a line for each compiled kernel, and one for each that nothing here has launched."""
    from deepinfer_nvidia.kernels import launch

    hopper = False
    launch.is_hopper = lambda device: hopper
    launch.multiprocessors = lambda device: 132
    compiled = compile_instead_of_launching(capability)
    launch_ordinary_kernels()
    launch_block_scaled_products()
    launch_v41_kernels()
    if hopper := capability == 90:  # Its own kernels then take the place of some portable ones.
        launch_v41_kernels()
    print("\n".join(map(describe, compiled)))
    reached = {id(kernel.src.fn) for kernel in compiled}
    for kernel in all_kernels():
        if id(kernel) not in reached:
            print("MISSED", kernel.fn.__module__, kernel.fn.__name__)


if __name__ == "__main__":
    main(int(sys.argv[1]))
