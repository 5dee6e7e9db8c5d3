"""The backends that one engine has chosen."""

from __future__ import annotations

from dataclasses import dataclass

from deepinfer_core.api.attention import AttentionBackend
from deepinfer_core.api.dispatch import Dispatch
from deepinfer_core.api.gemm import Gemm
from deepinfer_core.api.layer_ops import LayerOps
from deepinfer_core.api.sampler import Sampler


@dataclass(frozen=True)
class Backends:
    attention: AttentionBackend
    gemm: Gemm
    dispatch: Dispatch
    layer_ops: LayerOps
    sampler: Sampler
