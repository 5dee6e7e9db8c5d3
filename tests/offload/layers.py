"""Streams a few layers of experts beside their resident twins, and prints the link's rate.

    python -m tests.offload.layers fp4|bfloat16

It needs an NVIDIA GPU. The experts have DeepSeek-V4.1's shape, and a layer has 24.
"""

import sys
import time
from functools import partial

import torch

from deepinfer_core.api import MlpWeights, Residency, Settings, Weight
from deepinfer_core.engine.startup.resolver import Resolver, build_backends
from deepinfer_offload.plan import MemoryPlan
from deepinfer_offload.streaming import HostOffload

LAYERS, EXPERTS, RESIDENT, TOP_K = 5, 24, 4, 6


def stack(format, rows, columns, generator):
    random = {"generator": generator, "device": generator.device}
    if format == "bfloat16":
        values = torch.randn(EXPERTS, rows, columns, dtype=torch.bfloat16, **random)
        return Weight(values.mul_(0.02))
    codes = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8, **random)
    scales = torch.randint(119, 121, (EXPERTS, rows, columns // 32), dtype=torch.uint8, **random)
    return Weight(codes, "fp4", scales)


@torch.inference_mode()
def compare(format, accelerator="nvidia", width=5120, inner=2304, sizes=(1, 512)):
    resolver = Resolver(Settings(accelerator=accelerator, batch_invariant=True))
    features = {"experts"} | ({"quantized_weights", "swiglu_limit"} if format == "fp4" else set())
    target = resolver.target(frozenset(features), "bfloat16")
    backends, platform = build_backends(resolver.backend_choices(target)), target.platform
    inner //= 1 if format == "fp4" else 3  # About the same bytes.
    expert_bytes = 3 * width * inner * (17 / 32 if format == "fp4" else 2)

    def load(layer, _):
        generator = torch.Generator(platform.device).manual_seed(layer)
        shapes = (2 * inner, width), (width, inner)
        limit = 10.0 if format == "fp4" else None
        return MlpWeights(*(stack(format, *shape, generator) for shape in shapes), limit)

    offload = HostOffload(target, MemoryPlan(Residency(RESIDENT, 2, EXPERTS - RESIDENT), layer=1))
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
