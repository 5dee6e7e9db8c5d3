"""The reference backends register through the same hooks as any others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar

from deepinfer_core.api import (
    AttentionBackend,
    Dispatch,
    Gemm,
    LayerOps,
    Offer,
    Platform,
    Sampler,
    Settings,
    Target,
    hookimpl,
)
from deepinfer_core.reference import (
    ATTENTION_FEATURES,
    GEMM_FEATURES,
    AllToAllDispatch,
    LocalDispatch,
    ReferenceAttention,
    ReferenceGemm,
    ReferenceLayerOps,
    ReferenceSampler,
    fbgemm,
    onednn,
)
from deepinfer_core.reference.platform import CpuPlatform

T = TypeVar("T")


def _reference(target: Target, build: Callable[[], T], *, capturable: bool = False) -> Offer[T]:
    # On an accelerator, PyTorch picks how to split a reduction by the size of the batch.
    on_cpu = target.platform.device.type == "cpu"
    return Offer("reference", build, batch_invariant=on_cpu, capturable=capturable)


@hookimpl
def deepinfer_platform(settings: Settings) -> Iterator[Offer[Platform]]:
    yield Offer("cpu", partial(CpuPlatform, settings))


@hookimpl
def deepinfer_attention(target: Target) -> Iterator[Offer[AttentionBackend]]:
    yield replace(
        _reference(target, partial(ReferenceAttention, target)), features=ATTENTION_FEATURES
    )


@hookimpl
def deepinfer_gemm(target: Target) -> Iterator[Offer[Gemm]]:
    """Of equal priorities the first by name is taken, and here that is the fastest."""
    yield replace(_reference(target, partial(ReferenceGemm, target)), features=GEMM_FEATURES)
    yield Offer(
        "onednn",
        partial(onednn.OneDnnGemm, target),
        unsupported=onednn.why_unsupported(target),
        features=GEMM_FEATURES,
        batch_invariant=True,
    )
    yield Offer(
        "fbgemm",
        partial(fbgemm.FbgemmGemm, target),
        unsupported=fbgemm.why_unsupported(target),
        features=GEMM_FEATURES,
    )


@hookimpl
def deepinfer_dispatch(target: Target) -> Iterator[Offer[Dispatch]]:
    build: Callable[[], Dispatch] = LocalDispatch
    if target.ranks:
        build = partial(AllToAllDispatch, target)
    yield Offer("reference", build, batch_invariant=True, cheap_invariance=True, capturable=True)


@hookimpl
def deepinfer_layer_ops(target: Target) -> Iterator[Offer[LayerOps]]:
    # Engram's rows are read by the host.
    capturable = "engram" not in target.features
    yield _reference(target, partial(ReferenceLayerOps, target), capturable=capturable)


@hookimpl
def deepinfer_sampler(target: Target) -> Iterator[Offer[Sampler]]:
    yield _reference(target, ReferenceSampler, capturable=True)
