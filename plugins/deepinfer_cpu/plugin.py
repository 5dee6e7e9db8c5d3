"""Offers the C kernels wherever the CPU computes in float32 and they can be compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

from deepinfer_core.api import AttentionBackend, Gemm, LayerOps, Offer, Sampler, Target, hookimpl

T = TypeVar("T")


def _offer(
    target: Target,
    backend: Callable[[Target, int], T],
    features: frozenset[str] | None = None,
    stores_as: str = "reference",
) -> Offer[T]:
    from deepinfer_cpu import library

    return Offer(
        "avx",  # Of equal priorities, the first by name is taken.
        lambda: backend(target, library.lanes()),
        unsupported=library.why_unsupported(target),
        features=features,
        batch_invariant=True,
        stores_as=stores_as,
    )


@hookimpl
def deepinfer_attention(target: Target) -> Iterator[Offer[AttentionBackend]]:
    from deepinfer_core.reference import ATTENTION_FEATURES
    from deepinfer_cpu.attention import AvxAttention

    yield _offer(target, AvxAttention, ATTENTION_FEATURES)


@hookimpl
def deepinfer_gemm(target: Target) -> Iterator[Offer[Gemm]]:
    from deepinfer_core.reference import GEMM_FEATURES
    from deepinfer_cpu.gemm import AvxGemm

    # That is the default of the same machine without a compiler.
    yield _offer(target, AvxGemm, GEMM_FEATURES, stores_as="fbgemm")


@hookimpl
def deepinfer_layer_ops(target: Target) -> Iterator[Offer[LayerOps]]:
    from deepinfer_cpu.layer_ops import AvxLayerOps

    yield _offer(target, AvxLayerOps)


@hookimpl
def deepinfer_sampler(target: Target) -> Iterator[Offer[Sampler]]:
    from deepinfer_cpu.sampler import AvxSampler

    yield _offer(target, AvxSampler)
