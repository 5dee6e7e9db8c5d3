"""The CPU's backends: oneDNN against the reference, and invariant mode against the ordinary one."""

from deepinfer_core import testing

CPU = {"accelerator": "cpu"}


class TestGemm(testing.GemmSuite):
    settings = CPU


class TestReferenceGemm(testing.GemmSuite):
    settings = CPU | {"backends": {"gemm": "reference"}}
    dtypes = ("float32",)
    invariance = (True,)


class TestAttention(testing.DenseAttentionSuite):
    settings = CPU


class TestLayerOps(testing.LayerOpsSuite):
    settings = CPU
    invariance = (True,)


class TestSampler(testing.SamplerSuite):
    settings = CPU
    invariance = (True,)
