"""Times the candidate tiles of the NVIDIA kernels, for the rules that choose among them.

Those are in deepinfer_nvidia: tiles.py for Triton, and csrc/tiling.py for Hopper's own product.

Prints the fastest few for each shape. A `!` marks a tile whose bits differ from the first one's.
"""

from __future__ import annotations

import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deepinfer_bench.studies.cuda import batch_of, microseconds, use_the_gpu
from deepinfer_core.api import DenseAttentionSpec
from deepinfer_nvidia.csrc import tiling
from deepinfer_nvidia.csrc.matmul import hopper_linear
from deepinfer_nvidia.kernels import attention, experts, matmul
from deepinfer_nvidia.kernels.launch import Tile, is_hopper, multiprocessors

# Each launch of a timing reads other weights, so that none comes from L2.
POOL_VALUES = 2**30
LAUNCHES = 8
BEST_ESTIMATED = 12

Case = tuple[str, str, Callable[..., Any]]
"""A shape, a tile, and the work, which takes the number of its turn."""

PRODUCTS: dict[str, tuple[int, int, dict[str, Any]]] = {  # out, in, options
    "llama qkv": (6144, 4096, {}),
    "llama out": (4096, 4096, {}),
    "llama gate_up": (28672, 4096, {"gated": True}),
    "llama down": (4096, 14336, {}),
    "llama head": (128256, 4096, {"out_dtype": torch.float32}),
    "granite qkv": (2048, 1024, {}),
    "granite out": (1024, 1024, {}),
    "granite router": (32, 1024, {"out_dtype": torch.float32}),
    "granite head": (49155, 1024, {"out_dtype": torch.float32}),
}


def tiles(*specs: str) -> list[Tile]:
    return [Tile(*map(int, spec.split())) for spec in specs]


MATMUL_TILES = {
    1: tiles(
        *("16 16 256 2 6", "16 16 512 2 4", "16 32 128 4 8", "16 32 256 4 4", "16 32 256 4 6"),
        *("16 32 512 4 3", "16 64 128 4 4", "16 64 256 4 4", "16 16 256 2 3"),
    ),
    64: tiles(
        *("16 32 256 4 4", "32 32 256 4 4", "32 64 128 4 6", "64 16 256 4 4", "64 32 128 4 8"),
        *("64 64 128 4 6", "64 64 64 4 6", "64 128 64 4 4"),
    ),
    256: tiles("16 32 256 4 4", "64 32 128 4 4", "64 64 128 4 4", "128 128 64 8 3"),
    16384: tiles("64 32 128 4 4", "128 32 64 4 4"),
}
STREAMING_TILES = {
    64: tiles("64 32 128 4 8", "64 32 256 4 4", "64 64 128 4 6", "64 128 128 4 4", "64 256 64 4 5"),
    256: tiles(
        *("64 64 128 4 6", "64 128 128 4 4", "128 64 128 4 4", "128 128 64 4 6"),
        *("128 128 64 8 6", "128 256 64 8 4", "256 128 64 8 4"),
    ),
    512: tiles("64 128 128 4 4", "128 64 128 4 4", "128 128 64 8 6", "128 256 64 8 4"),
    16384: tiles("128 256 64 8 4", "128 256 64 8 3", "256 128 64 8 4", "128 128 64 4 6"),
}
EXPERT_TILES = {
    1: tiles("16 16 256 2 4", "16 32 256 4 4", "16 32 512 4 3", "16 64 128 4 4", "16 64 256 4 3"),
    64: tiles("16 64 128 4 4", "32 64 128 4 4", "32 64 64 4 4", "32 128 64 4 4", "64 64 64 4 4"),
    256: tiles("64 64 64 4 4", "64 128 64 4 4", "64 128 64 4 3", "128 64 64 4 4", "128 128 64 8 3"),
    512: tiles("64 128 64 4 4", "128 64 64 4 4", "128 128 64 8 3", "128 256 64 8 4"),
    16384: tiles(
        *("128 128 64 8 3", "128 128 64 4 3", "128 256 64 8 3", "128 256 64 8 4"),
        *("256 128 64 8 4", "64 256 64 4 2", "128 128 32 8 5"),
    ),
}


@cache
def pool() -> Tensor:
    return torch.randn(POOL_VALUES, dtype=torch.bfloat16).mul_(0.02)


def from_pool(turn: int, *shape: int) -> Tensor:
    size = torch.Size(shape).numel()
    start = turn % (POOL_VALUES // size) * size
    return pool()[start : start + size].view(shape)


def cublas(x: Tensor, weight: Tensor, *, gated: bool = False, out_dtype: Any = None) -> Tensor:
    """Of a gated weight only the product is timed, which flatters cuBLAS."""
    return torch.mm(x, weight.T, out_dtype=out_dtype) if out_dtype else x @ weight.T


def matmul_cases() -> Iterator[Case]:
    def run(product: Callable[..., Tensor], x: Tensor, out: int, turn: int) -> Tensor:
        return product(x, from_pool(turn, out, x.shape[1]))

    for (name, (out, width, options)), rows in itertools.product(
        PRODUCTS.items(), (1, 64, 256, 512, 16384)
    ):
        if "head" in name and rows > 256:
            continue
        variants: dict[str, Callable[..., Tensor]] = {}
        for tile in MATMUL_TILES.get(rows, ()) if rows <= 256 or "router" in name else ():
            variants[str(tuple(tile))] = partial(matmul.matmul, tile=tile)
        for tile in STREAMING_TILES.get(rows, ()) if "out_dtype" not in options else ():
            variants[f"{tuple(tile)} streaming"] = partial(matmul.streaming_matmul, tile=tile)
        x = torch.randn(rows, width, dtype=torch.bfloat16)
        if is_hopper(x.device) and out % 16 == 0:
            output = tiling.Output(4 if "out_dtype" in options else 2, "gated" in options)
            sizes = rows, out, width, multiprocessors(x.device)
            estimates = {t: tiling.estimate(t, *sizes) for t in tiling.candidates(rows, output)}
            for each in sorted(estimates, key=estimates.__getitem__)[:BEST_ESTIMATED]:
                variants[f"{tuple(each)} CUDA"] = partial(hopper_linear, tiling=each)
        for label, product in (variants | {"cublas": cublas}).items():
            yield f"{name} x{rows}", label, partial(run, partial(product, **options), x, out)


def experts_cases() -> Iterator[Case]:
    def run(x: Tensor, shape: Any, lists: Any, tile: Tile, factors: Any, turn: int) -> Tensor:
        ending = experts.Ending(factors, gated=factors is not None)
        return experts.expert_matmul(x, from_pool(turn, *shape), lists, tile, ending)

    for tokens, candidates in EXPERT_TILES.items():
        ids, factors = experts.route(torch.randn(tokens, 32), 8, renormalize=True)
        lists = experts.list_picks(ids, 32)
        yield f"list x{tokens}", "", lambda _, ids=ids: experts.list_picks(ids, 32).counts
        for name, rows, width, scale in (
            ("gate_up", tokens, 1024, factors),
            ("down", 8 * tokens, 512, None),
        ):
            x = torch.randn(rows, width, dtype=torch.bfloat16)
            for tile in candidates:
                work = partial(run, x, (32, 1024, width), lists, tile, scale)
                yield f"granite experts {name} x{tokens}", str(tuple(tile)), work


def attention_cases() -> Iterator[Case]:
    def run(queries: Tensor, shape: Any, work: Any, turn: int) -> Tensor:
        spec = DenseAttentionSpec(queries.shape[1], shape[2], queries.shape[2], scale=0.1)
        return attention.attend(queries, from_pool(turn, *shape), work, spec)

    workloads = [(1, 576, 1), (64, 576, 1), (256, 576, 1), (32, 512, 512), (1, 8192, 8192)]
    for (heads, head_dim), (sequences, length, count) in itertools.product(
        ((32, 128), (16, 64)), workloads
    ):
        batch = batch_of(sequences, count, length, 64)
        shape = batch.page_table.numel(), 2, 8, 64, head_dim
        queries = torch.randn(sequences * count, heads, head_dim, dtype=torch.bfloat16)
        shapes = [(64, 4), (16, 4), (16, 2)] if count == 1 else [(64, 4), (128, 8), (128, 4)]
        for (lines, warps), stages, splits in itertools.product(
            shapes, (3, 5), (1, 8, 16) if sequences * count == 1 else (1,)
        ):
            tile = Tile(lines, 64, head_dim, warps, stages)
            work = attention.cut_into_tiles(
                batch, heads // 8, attention.Shape(tile, splits, decoding=count == 1)
            )
            yield (
                f"attention d{head_dim} {sequences}x{count} of {length}",
                f"{lines, warps, stages} {splits=}",
                partial(run, queries, shape, work),
            )


KINDS = {"matmul": matmul_cases, "experts": experts_cases, "attention": attention_cases}


def each_case(kinds: list[str]) -> Iterator[Case]:
    return itertools.chain.from_iterable(KINDS[kind]() for kind in kinds)


def compile_share(kinds: list[str], share: int, shares: int) -> None:
    use_the_gpu()
    for shape, label, work in itertools.islice(each_case(kinds), share, None, shares):
        try:
            work(0)
        except Exception as error:
            print(f"{shape} {label}: {str(error)[-200:]}", file=sys.stderr)
    torch.cuda.synchronize()


def run(kinds: list[str], out: Path | None) -> None:
    use_the_gpu()
    shares = min(os.cpu_count() or 1, 13)
    with multiprocessing.get_context("spawn").Pool(shares) as workers:
        workers.starmap(compile_share, [(kinds, share, shares) for share in range(shares)])

    results: dict[str, dict[str, float]] = {}
    for shape, cases in itertools.groupby(each_case(kinds), lambda case: case[0]):
        first, times = None, results.setdefault(shape, {})
        for _, label, work in cases:
            try:
                result = work(0)
            except Exception:
                continue  # Reported when it was compiled.
            first = result if first is None else first
            time = microseconds([partial(work, turn) for turn in range(LAUNCHES)])
            times[label + "!" * (not torch.equal(result, first))] = round(time, 1)
        best = sorted(times, key=times.__getitem__)
        shown = dict.fromkeys(best[:3] + [label for label in best if "cublas" in label])
        print(shape, "|", "; ".join(f"{label}: {times[label]}" for label in shown), flush=True)
        torch.cuda.empty_cache()
        if out:
            out.write_text(json.dumps(results))
