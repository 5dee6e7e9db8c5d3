"""Streams a few layers of experts beside their resident twins, and prints the link's rate.

    python -m tests.offload.layers fp4|bfloat16|...

It needs an NVIDIA GPU. The experts have DeepSeek-V4.1's shape, and a layer has 24.
"""

import sys
import time
from functools import partial

import torch

from deepinfer_core.api import Footprint, MlpWeights, Residency, Weight
from deepinfer_core.testing import packed
from deepinfer_core.testing.kit import Kit
from deepinfer_offload.plan import MemoryPlan
from deepinfer_offload.streaming import HostOffload

LAYERS, EXPERTS, RESIDENT, TOP_K = 5, 24, 4, 6
FORMATS = {"fp4": None, "bfloat16": packed.PLAIN} | {repr(each): each for each in packed.LAYOUTS}


def stack(kit, format, rows, columns):
    if layout := FORMATS[format]:
        return packed.random_weight(kit, layout, EXPERTS, rows, columns)
    codes = kit.random_bytes(0, 256, EXPERTS, rows, columns // 2)
    return Weight(codes, "fp4", kit.random_bytes(119, 121, EXPERTS, rows, columns // 32))


@torch.inference_mode()
def compare(format, accelerator="nvidia", width=5120, inner=2304, sizes=(1, 512)):
    further = {"fp4": ["quantized_weights", "swiglu_limit"], "bfloat16": []}
    features = frozenset(["experts", *further.get(format, ["packed_weights"])])
    kit = Kit({"accelerator": accelerator, "batch_invariant": True, "dtype": "bfloat16"}, features)
    backends, platform = kit.backends, kit.target.platform

    def load(layer, _):
        kit.generator.manual_seed(layer)
        shapes = (2 * inner, width), (width, inner)
        limit = 10.0 if format == "fp4" else None
        return MlpWeights(*(stack(kit, format, *shape) for shape in shapes), limit)

    one_layer = backends.gemm.movable_experts(load(0, None)).tensors
    expert_bytes = sum(tensor.nbytes for tensor in one_layer) / EXPERTS
    plan = MemoryPlan(Residency(RESIDENT, 2, EXPERTS - RESIDENT), Footprint(0, EXPERTS, 1, 0))
    offload = HostOffload(kit.target, plan)
    resident, streamed = (
        [dispatch.mixture(EXPERTS, partial(load, n), gemm=backends.gemm) for n in range(LAYERS)]
        for dispatch in (backends.dispatch, offload.wrap(backends.dispatch))
    )

    def forward(layers, x, ids, out):
        with offload.forward_pass():
            for layer, picks, result in zip(layers, ids, out, strict=True):
                result.copy_(layer(x, picks, torch.full_like(picks, 0.25, dtype=torch.float32)))

    runs = []  # A pool of graphs cannot be used again once its last one has gone.
    for tokens in sizes:
        x = torch.randn(tokens, width, device=platform.device).bfloat16()
        ids = x.new_zeros(LAYERS, tokens, TOP_K, dtype=torch.int32)
        expected, found = x.new_empty(2, LAYERS, tokens, width)
        eager = partial(forward, streamed, x, ids, found)
        for mode in ("first", "eager", "graph"):
            runs.append(run := platform.capture(eager) if mode == "graph" else eager)
            for _ in range(2):  # Other picks must not find the last ones' rows.
                scores = torch.rand(LAYERS, tokens, EXPERTS, device=platform.device)
                ids.copy_(scores.topk(TOP_K).indices)
                forward(resident, x, ids, expected)
                found.zero_()
                platform.synchronize()
                before, began = offload.stats()["streamed_experts"], time.perf_counter()
                run()
                queued = time.perf_counter() - began
                platform.synchronize()
                seconds = time.perf_counter() - began
                fetched = offload.stats()["streamed_experts"] - before
                assert expected.any() and torch.equal(found, expected), (format, tokens, mode)
                assert fetched == sum(len(each[each >= RESIDENT].unique()) for each in ids)
            if mode != "first":
                print(
                    f"{format}, {tokens} tokens, {mode}: same bits; {fetched} experts at"
                    f" {fetched * expert_bytes / seconds / 1e9:.1f} GB/s; the host took"
                    f" {1e3 * queued:.1f} of {1e3 * seconds:.1f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    compare(sys.argv[1])
