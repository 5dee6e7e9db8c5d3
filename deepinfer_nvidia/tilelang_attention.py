"""Our attention backend, with the compressor's kernels in TileLang."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import tilelang
import torch
from torch import Tensor

from deepinfer_core.api import (
    GlobalCache,
    SparseAttention,
    SparseAttentionSpec,
    StartupError,
    Target,
)
from deepinfer_nvidia import tilelang_compressor as compressor
from deepinfer_nvidia.attention import TritonAttention
from deepinfer_nvidia.v41.sparse_attention import TritonSparseAttention


class TileLangAttention(TritonAttention):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._architecture = _architecture(target.platform.device)
        if self._architecture and not tilelang.env.CUDA_HOME:
            raise StartupError("TileLang needs nvcc: put it on PATH, or set CUDA_HOME")
        # It would report each compilation on standard output, among the answers.
        tilelang.set_log_level("WARNING")

    def sparse(self, spec: SparseAttentionSpec) -> SparseAttention:
        if not spec.quantized:
            raise StartupError("TileLang's sparse attention needs quantised caches")
        return TileLangSparseAttention(spec, self._architecture)


class TileLangSparseAttention(TritonSparseAttention):
    def __init__(self, spec: SparseAttentionSpec, architecture: str | None) -> None:
        super().__init__(spec)
        self._architecture = architecture

    def pool(
        self, projected: Tensor, gain: Tensor, ratio: int, pending: Tensor, plan: Any
    ) -> Tensor:
        spec = self.spec
        out = projected.new_empty(len(projected), spec.head_dim, dtype=spec.dtype)
        if len(out):
            shape = spec.head_dim, ratio, pending.shape[1]
            kernel = compiled(compressor.pool, shape, self._architecture)
            kernel(*_span(projected), _bits(gain), plan.places, pending, _bits(out), spec.eps)
        return out

    def store_global(
        self,
        latents: Tensor,
        keys: Tensor,
        key_gain: Tensor,
        rotary: Tensor,
        cache: GlobalCache,
        plan: Any,
    ) -> None:
        if not len(latents):
            return
        spec = self.spec
        shape = spec.head_dim, spec.index_dim, spec.rope_dim, cache.ratio, cache.entries.shape[1]
        compiled(compressor.store_global, shape, self._architecture)(
            *(*_span(_bits(latents)), *_span(_bits(keys)), _bits(key_gain)),
            *(rotary, plan.places, plan.batch.slots.contiguous()),
            *(cache.entries.flatten(1), cache.index_keys.flatten(1), spec.eps),
        )


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.uint16)


def _span(x: Tensor) -> tuple[Tensor, int]:
    (rows, width), stride = x.shape, x.stride(0)
    return x.as_strided([(rows - 1) * stride + width], [1]), stride


def _architecture(device: torch.device) -> str | None:
    """Return nvcc's name for a GPU, or None for the CPU."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}a"


@cache
def compiled(program: Callable[..., Any], shape: tuple[int, ...], architecture: str | None) -> Any:
    if architecture is None:
        return tilelang.compile(program(*shape), target="c")
    return tilelang.compile(
        program(*shape),
        target={"kind": "cuda", "arch": architecture},
        # A rotation rounds its two products apart, and one bit there can change a code.
        compile_flags=["--fmad=false"],
    )
