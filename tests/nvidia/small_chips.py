"""Compiles the ordinary families' kernels for chips with little shared memory. Give it a process.

python -m tests.nvidia.small_chips 89
"""

import json
import sys

from deepinfer_core.api import DenseAttentionSpec, Weight
from deepinfer_core.testing.kit import Cache, Kit
from deepinfer_core.testing.packed import FP8_BLOCKS, random_weight
from tests.nvidia import ahead_of_time
from tests.nvidia.ahead_of_time import empty

LARGE_CHIPS_ONLY = {"_streaming_matmul", "_attend_expanded"}


def kit_for(dtype="bfloat16", invariant=False, **more):
    settings = {"accelerator": "cpu", "dtype": dtype, "batch_invariant": invariant}
    return Kit(settings | more, frozenset())


def launch_attention(kit, head_dim, *batches, **options):
    from deepinfer_nvidia.attention import TritonAttention

    spec = DenseAttentionSpec(16, 8, head_dim, 0.1, **options)
    attention = TritonAttention(kit.target).dense(spec)
    cache = Cache(kit, {"kv": attention.cache}, attention.page_size, rows=1, length=2100)
    for count, decodes, padding in batches:
        batch = cache.batch([(1, count)], decodes=decodes, padding=padding)
        queries = empty(count + padding, 16, head_dim, dtype=kit.target.dtype)
        attention.attend(queries, batch.state["kv"], attention.plan(batch))


def launch_linear(kit, rows, columns, inner):
    from deepinfer_nvidia.gemm import TritonGemm

    dtype = kit.target.dtype
    weight = Weight(empty(columns, inner, dtype=dtype))
    TritonGemm(kit.target).linear(weight)(empty(rows, inner, dtype=dtype))


def launch_what_differs_by_chip():
    """Attention and a product whose stages have been cut, and FP8, which only some chips have."""
    from deepinfer_nvidia import packed

    launch_attention(kit := kit_for(invariant=True), 128, (1, 1, 40))
    launch_linear(kit, 1, 6144, 1024)
    packed.linear(random_weight(kit, FP8_BLOCKS, 256, 1024), kit.dtype)(empty(1, 1024))


def launch_all():
    """Every kernel, with every tile."""
    ahead_of_time.launch_ordinary_kernels(kit := kit_for())
    ahead_of_time.launch_weight_only_products(kit)
    ahead_of_time.launch_latent_attention(kit)
    ahead_of_time.launch_delta_rule(kit)
    ahead_of_time.launch_variants()
    for rows, columns in ((1, 64), (1, 1024), (64, 1024), (64, 4096), (64, 8192), (512, 8192)):
        launch_linear(kit, rows, columns, 4096)
    launch_linear(kit_for("float32"), 1, 64, 1024)
    for head_dim in (64, 128, 256):
        in_float32 = [kit_for("float32")] if head_dim <= 128 else []
        for each in (kit, kit_for(invariant=True), *in_float32):
            launch_attention(each, head_dim, (2000, 0, 0), (1, 1, 0), (1, 1, 20), (1, 1, 40))
    for head_dim in (128, 256, 512):
        launch_attention(kit, head_dim, (2000, 0, 0), window=128, softcap=30.0)
    launch_attention(kit_for(kv_cache_dtype="fp8"), 128, (2000, 0, 0))


def main(architecture):
    """Print a line of JSON for each kernel, and for each that was not reached."""
    from deepinfer_nvidia.kernels import launch

    launch.multiprocessors = lambda device: 108
    compiled = ahead_of_time.compile_instead_of_launching(architecture)
    launch_what_differs_by_chip()
    launch_all()
    reached = {id(kernel.src.fn) for kernel in compiled}
    for kernel in ahead_of_time.all_kernels():
        ordinary = (
            ".kernels." in kernel.fn.__module__ and kernel.fn.__name__ not in LARGE_CHIPS_ONLY
        )
        if ordinary and id(kernel) not in reached:
            print(json.dumps({"missed": kernel.fn.__name__}))
    for kernel in compiled:
        ptx, metadata = kernel.asm["ptx"], kernel.metadata
        facts = {"architecture": metadata.target.arch, "overlaps": metadata.launch_pdl}
        facts |= {"waits": "griddepcontrol.wait" in ptx, "converts_fp8": ".e4m3x2" in ptx}
        print(json.dumps(ahead_of_time.describe(kernel) | facts))


if __name__ == "__main__":
    main(int(sys.argv[1]))
