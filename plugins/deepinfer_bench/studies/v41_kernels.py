"""Time DeepSeek-V4.1's kernels at the released model's shapes, on one Hopper GPU.

Each case is replayed as a graph, on random values, with weights too many to stay in L2. `--sweep`
also tries other tiles than those that the kernels choose.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from deepinfer_bench.studies import expert_peers
from deepinfer_bench.studies.cuda import batch_of, microseconds, use_the_gpu
from deepinfer_core.api import (
    Batch,
    GlobalCache,
    HyperConnectionSpec,
    MlpWeights,
    Rewritable,
    Selection,
    SparseAttentionSpec,
    Weight,
    WindowLayer,
)
from deepinfer_nvidia import fp8
from deepinfer_nvidia.csrc.fp8_tiling import TILINGS, Fp8Tiling
from deepinfer_nvidia.csrc.hyper_connection import HopperHyperConnection
from deepinfer_nvidia.v41.sparse_attention import TritonSparseAttention

D, EXPERT_WIDTH, CONTEXT = 5120, 2304, 131_072
SPEC = SparseAttentionSpec(
    *(64, 512, 64, 128, (1, 2), 32, 128, 512, 2048, 8, 1e-20, 12, torch.bfloat16),
    quantized=True,
    output_groups=8,
    output_encoder=fp8.encode,
)
DENSE = {
    "wq_a+wkv": (1792, D, 1),
    "wq_b": (32768, 1280, 1),
    "wo_a": (8192, 4096, 8),
    "wo_b": (D, 8192, 1),
}
CHOOSE_TILING = "csrc.fp8_matmul.choose_tiling"


@dataclass(frozen=True)
class Case:
    name: str
    calls: Sequence[Callable[[], object]]
    """The same work on different memory."""
    flops: float
    bytes: float
    rule: str = ""
    """The function in `deepinfer_nvidia` whose result `others` stand in for."""
    others: Sequence[Any] = ()


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def weight(format: Any, *shape: int) -> Weight:
    *stack, rows, columns = shape
    scale_rows, width = (rows // 32, columns) if format == "fp8" else (rows, columns // 2)
    data = torch.randint(0, 256, (*stack, rows, width), dtype=torch.uint8)
    scales = torch.randint(116, 119, (*stack, scale_rows, columns // 32), dtype=torch.uint8)
    return Weight(data, format, scales)


def mlp_weights(format: str, *stack: int) -> MlpWeights:
    gate_up = weight(format, *stack, 2 * EXPERT_WIDTH, D)
    return MlpWeights(gate_up, weight(format, *stack, D, EXPERT_WIDTH), limit=10)


def tilings(tokens: float) -> list[Fp8Tiling]:
    """Return those that might suit a matrix with so many tokens."""
    fewest, most = min(tokens / 4, 80), max(2 * tokens, 32)
    return [tiling for tiling in TILINGS if fewest <= tiling.tokens <= most]


def dense() -> Iterator[Case]:
    def cases(name: str, layers: list[Any], width: int, size: int) -> Iterator[Case]:
        for tokens in (32, 128, 384, 1024, 8192):
            calls = [partial(layer, x) for x in [normal(tokens, width)] for layer in layers]
            others = tilings(tokens)
            yield Case(f"{name} x{tokens}", calls, 2 * tokens * size, size, CHOOSE_TILING, others)

    for name, (rows, columns, groups) in DENSE.items():
        copies = range(int(1.5e8) // (rows * columns))
        layers = [fp8.linear(weight("fp8", rows, columns), groups=groups) for _ in copies]
        yield from cases(name, layers, groups * columns, rows * columns)
    layers = [Rewritable.chain(*fp8.mlp_halves(mlp_weights("fp8"))) for _ in range(4)]
    yield from cases("shared expert", layers, D, 3 * D * EXPERT_WIDTH)


def experts() -> Iterator[Case]:
    size = 3 * D * EXPERT_WIDTH
    for count, runs in ((48, (8, 256, 1024, 8192)), (6, (32, 128, 1024))):
        layer = fp8.experts(mlp_weights("fp4", count))
        for tokens in runs:
            shares, ids = torch.rand(tokens, count).topk(6)
            yield Case(
                f"{count} experts x{tokens}",
                [partial(layer, normal(tokens, D), ids.int(), shares)],
                2 * 6 * tokens * size,
                len(ids.unique()) * size * 17 / 32,
                CHOOSE_TILING,
                tilings(6 * tokens / count),
            )


def peers() -> Iterator[Case]:
    """The experts' two products alone, beside those of the other libraries that are installed."""
    weights, size = mlp_weights("fp4", 48), 3 * D * EXPERT_WIDTH
    layer = fp8.experts(weights)
    libraries = {name: make(weights) for name, make in expert_peers.installed().items()}
    for tokens in (8, 256, 8192):
        shares, ids = torch.rand(tokens, 48).topk(6)
        costs = 2 * 6 * tokens * size, len(ids.unique()) * size * 17 / 32
        whole = partial(layer, normal(tokens, D), ids.int(), shares)
        yield Case(f"x{tokens}: our whole layer", [whole], *costs)
        for name, library in libraries.items():
            for form, call in library(ids.int()):
                yield Case(f"x{tokens}: {name} {form}", [call], *costs)


@cache
def rotary() -> Tensor:
    angles = 3 * normal(CONTEXT, 32, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def filled_cache(backend: TritonSparseAttention, batch: Batch) -> GlobalCache:
    """Write a few thousand random entries, and repeat their pages."""
    specs, size = (backend.entries(1), backend.index_keys(1)), 8192
    few = [torch.zeros(size // backend.page_size, *s.shape, dtype=s.dtype) for s in specs]
    plan = backend.plan(batch_of(1, size, size, backend.page_size))
    inputs = normal(size, 512), normal(size, 128), normal(128)
    backend.store_global(*inputs, rotary(), GlobalCache(1, *few), plan)
    pages = torch.randint(len(few[0]), (batch.page_table[1:].numel(),))
    return GlobalCache(1, *(tensor[pages] for tensor in few))


def attention() -> Iterator[Case]:
    backend = TritonSparseAttention(SPEC)
    layer = WindowLayer(rotary(), normal(512), normal(64, dtype=torch.float32))
    for sequences, tokens in ((8, 4), (256, 1), (256, 4), (1, 8192)):
        count, batch = sequences * tokens, batch_of(sequences, tokens, 32768, backend.page_size)
        window = torch.zeros(1 + sequences, *backend.window.shape, dtype=backend.window.dtype)
        earlier = batch_of(sequences, 140, 32768, backend.page_size)
        backend.store_window(normal(sequences * 140, 512), layer, window, backend.plan(earlier))
        plan, stored = backend.plan(batch), filled_cache(backend, batch)
        attend = partial(backend.attend, normal(count, 64, 512), normal(count, 512), layer, window)
        chosen = torch.randint(24576, (4, count, 512)).sort().values.int()
        yield Case(
            f"attention {sequences}x{tokens}",
            [partial(attend, plan, Selection(stored, entries)) for entries in chosen],
            count * 640 * 64 * 512 * 4,
            count * (512 * 288 + 4 * 64 * 512) + sequences * 128 * 528,
        )


def indexer() -> Iterator[Case]:
    backend = TritonSparseAttention(SPEC)
    others = [(4096, 4), (16384, 8), (32768, 8), (32768, 16)]
    for sequences, tokens, context in ((8, 4, CONTEXT), (256, 4, CONTEXT), (1, 8192, 32768)):
        count, batch = sequences * tokens, batch_of(sequences, tokens, context, backend.page_size)
        inputs = normal(count, 32, 128), normal(count, 32), rotary()
        select = partial(backend.select, *inputs, filled_cache(backend, batch), backend.plan(batch))
        within = partial(select, within=select(pick_blocks=True).blocks)
        for name, call, keys, readers in (
            ("all", select, context - tokens // 2, sequences),
            ("candidates", within, 16384, count),
        ):
            label = f"indexer {sequences}x{tokens} of {context}, {name}"
            costs = count * keys * 8192, readers * keys * 68
            yield Case(label, [call], *costs, "v41.tiles.for_choice", others)


def streams() -> Iterator[Case]:
    floats = partial(normal, dtype=torch.float32)
    spec = HyperConnectionSpec(
        floats(24, 4 * D) / 140, floats(24), floats(3), normal(D), 20, 1e-6, 1e-20
    )
    connection = HopperHyperConnection(spec)
    for tokens in (32, 1024, 8192):
        _, residual = connection.enter(normal(tokens, 4, D), floats(tokens, 4))
        yield Case(
            f"hyper-connection x{tokens}",
            [partial(connection.cross, normal(tokens, D), residual)],
            tokens * 4 * D * 48,
            tokens * 10 * D * 2,
        )


KINDS = {kind.__name__: kind for kind in (dense, experts, peers, attention, indexer, streams)}


def run(kinds: Sequence[str], *, sweep: bool) -> None:
    use_the_gpu()
    print(torch.cuda.get_device_name())
    for case in (case for kind in kinds for case in KINDS[kind]()):
        calls = [*case.calls] * (1 if case.flops > 1e11 else -(-8 // len(case.calls)))
        time = microseconds(calls)
        rates = f"{case.flops / time / 1e6:6.0f} TFLOP/s {case.bytes / time / 1e3:6.0f} GB/s"
        print(f"{case.name:40} {time:9.1f} us {rates}", flush=True)
        for other in case.others if sweep else ():
            with mock.patch(f"deepinfer_nvidia.{case.rule}", return_value=other):
                print(f"{microseconds(calls):50.1f} us with {other}", flush=True)
