"""The Triton kernels against the reference: on the GPU, or without one in Triton's interpreter."""

import pytest
import torch

from deepinfer_core import testing

pytest.importorskip("triton")

HAS_GPU = torch.cuda.is_available()
KINDS = ("attention", "gemm", "dispatch", "layer_ops", "sampler")


class OnTriton:
    settings = {  # noqa: RUF012
        "accelerator": "nvidia" if HAS_GPU else "cpu",
        "backends": dict.fromkeys(KINDS, "triton"),
    }
    # The interpreter's bfloat16 arithmetic is wrong, and it multiplies with NumPy, whose bits
    # depend on a row's place in the tile.
    invariance = (False, True) if HAS_GPU else (False,)
    dtypes = ("float32", "bfloat16") if HAS_GPU else ("float32",)
    real_sizes = HAS_GPU


class TestGemm(OnTriton, testing.GemmSuite):
    rewrites = True


class TestAttention(OnTriton, testing.DenseAttentionSuite):
    pass


class TestAttentionVariants(OnTriton, testing.AttentionVariantsSuite):
    pass


class TestActivations(OnTriton, testing.ActivationsSuite):
    rewrites = True


class TestDeltaRule(OnTriton, testing.DeltaRuleSuite):
    invariance = (True,)  # Chunks lie at fixed positions, so the interpreter is invariant too.


class TestLatentAttention(OnTriton, testing.LatentAttentionSuite):
    pass


class TestLayerOps(OnTriton, testing.LayerOpsSuite):
    invariance = (True,)


class TestGroupedRouting(OnTriton, testing.GroupedRoutingSuite):
    dtypes, invariance = ("float32",), (True,)


class TestSampler(OnTriton, testing.SamplerSuite):
    dtypes = ("float32",)
    invariance = (True,)
