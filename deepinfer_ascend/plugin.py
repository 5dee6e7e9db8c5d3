"""The plugin's offers. Nothing here imports torch or torch-npu until a hook is called."""

from __future__ import annotations

from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

from deepinfer_core.api import (
    AttentionBackend,
    Gemm,
    LayerOps,
    Offer,
    Platform,
    Sampler,
    Target,
    hookimpl,
)

PRIORITY = 10


def _why_no_npu() -> str | None:
    try:
        import torch_npu
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return 'torch-npu is not installed; pip install ".[ascend]" in a clone'
        cause = str(error).partition("\n")[0]
        return f"torch-npu does not load ({cause}); is CANN's set_env.sh sourced?"
    return None if torch_npu.npu.is_available() else "no Ascend NPU was found"


def _offer(
    target: Target,
    path: str,
    *arguments: Any,
    objection: str | None = None,
    features: frozenset[str] | None = None,
    capturable: bool = True,
) -> Offer[Any]:
    from deepinfer_ascend.npu import NpuPlatform

    on_npu = isinstance(target.platform, NpuPlatform)
    return Offer(
        "torch_npu",
        lambda: resolve_name(f"deepinfer_ascend.{path}")(*arguments),
        priority=PRIORITY,
        unsupported=objection if on_npu else "needs an Ascend NPU",
        features=features,
        capturable=capturable,
        proven=False,
    )


@hookimpl
def deepinfer_platform() -> Iterator[Offer[Platform]]:
    def build() -> Platform:
        from deepinfer_ascend.npu import NpuPlatform

        return NpuPlatform()

    yield Offer("ascend", build, priority=PRIORITY, unsupported=_why_no_npu())


@hookimpl
def deepinfer_attention(target: Target) -> Iterator[Offer[AttentionBackend]]:
    import torch

    objection = None
    if "sparse_attention" in target.features and "dense_attention" not in target.features:
        objection = "has no sparse attention"
    elif target.dtype != torch.bfloat16:
        objection = "needs bfloat16"
    features = frozenset({"dense_attention"})
    yield _offer(target, "attention:NpuAttention", objection=objection, features=features)


@hookimpl
def deepinfer_gemm(target: Target) -> Iterator[Offer[Gemm]]:
    yield _offer(target, "gemm:NpuGemm", target, features=frozenset({"experts", "block_diagonal"}))


@hookimpl
def deepinfer_layer_ops(target: Target) -> Iterator[Offer[LayerOps]]:
    # Engram is the reference's, whose rows are read by the host.
    capturable = "engram" not in target.features
    yield _offer(target, "layer_ops:NpuLayerOps", target, capturable=capturable)


@hookimpl
def deepinfer_sampler(target: Target) -> Iterator[Offer[Sampler]]:
    yield _offer(target, "sampler:NpuSampler")
