"""Plain PyTorch behind every interface: it runs anywhere, and is each kernel's oracle.

A backend may subclass these and override only what it can do better.
"""

from deepinfer_core.reference.all_to_all import AllToAllDispatch
from deepinfer_core.reference.attention import ATTENTION_FEATURES, ReferenceAttention
from deepinfer_core.reference.dispatch import LocalDispatch
from deepinfer_core.reference.gemm import GEMM_FEATURES, ReferenceGemm
from deepinfer_core.reference.host import expect_random_reads, host_memory
from deepinfer_core.reference.invariant import softplus
from deepinfer_core.reference.layer_ops import ReferenceLayerOps
from deepinfer_core.reference.quantize import dequantize, weight_values
from deepinfer_core.reference.rounds import Rounds
from deepinfer_core.reference.sampler import ReferenceSampler

__all__ = [
    "ATTENTION_FEATURES",
    "GEMM_FEATURES",
    "AllToAllDispatch",
    "LocalDispatch",
    "ReferenceAttention",
    "ReferenceGemm",
    "ReferenceLayerOps",
    "ReferenceSampler",
    "Rounds",
    "dequantize",
    "expect_random_reads",
    "host_memory",
    "softplus",
    "weight_values",
]
