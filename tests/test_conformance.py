"""The CPU's backends: oneDNN against the reference, and invariant mode against the ordinary one."""

import weakref

from deepinfer_core import testing
from deepinfer_core.api import Weight
from deepinfer_core.testing.kit import Kit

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


def test_a_repacked_weight_is_not_also_kept_as_it_was():
    kit = Kit(CPU | {"dtype": "float32"}, frozenset())
    data, x = kit.random(64, 32), kit.random(3, 32)
    expected, original = x @ data.T, weakref.ref(data)
    layer = kit.backends.gemm.linear(Weight(data))
    del data
    kit.assert_close(layer(x), expected)
    assert (original() is None) == (type(kit.backends.gemm).__name__ == "OneDnnGemm")
