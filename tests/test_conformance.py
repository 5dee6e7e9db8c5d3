"""The plain backends: packed products against the reference, and one mode against the other."""

import weakref
from unittest.mock import patch

import pytest
import torch

from deepinfer_core import testing
from deepinfer_core.api import StartupError, Weight
from deepinfer_core.reference.onednn import OneDnnGemm
from deepinfer_core.testing.kit import Kit

PLAIN = dict.fromkeys(("attention", "gemm", "layer_ops", "sampler"), "reference")
CPU = {"accelerator": "cpu", "backends": PLAIN}


class TestGemm(testing.GemmSuite):
    settings = CPU
    invariance = (True,)


class TestOneDnn(testing.GemmSuite):
    settings = CPU | {"backends": {"gemm": "onednn"}}
    dtypes = ("float32",)


@pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="needs FBGEMM")
class TestFbgemm(testing.GemmSuite):
    settings = CPU | {"backends": {"gemm": "fbgemm"}}
    dtypes, invariance = ("float32",), (False,)


class TestPacked(testing.PackedSuite):
    settings = CPU
    invariance = (True,)
    rewrites = True


class TestAttention(testing.DenseAttentionSuite):
    settings = CPU


class TestAttentionVariants(testing.AttentionVariantsSuite):
    settings = CPU
    dtypes = ("float32",)


class TestActivations(testing.ActivationsSuite):
    settings = CPU
    invariance = (True,)


class TestDeltaRule(testing.DeltaRuleSuite):
    settings = CPU
    invariance = (True,)


class TestLatentAttention(testing.LatentAttentionSuite):
    settings = CPU


class TestLayerOps(testing.LayerOpsSuite):
    settings = CPU
    invariance = (True,)


class TestGroupedRouting(testing.GroupedRoutingSuite):
    settings, dtypes, invariance = CPU, ("float32",), (True,)


class TestSampler(testing.SamplerSuite):
    settings = CPU
    invariance = (True,)


def kit_with(gemm):
    try:
        return Kit(CPU | {"dtype": "float32", "backends": {"gemm": gemm}}, frozenset())
    except StartupError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("gemm", ["onednn", "fbgemm"])
def test_a_repacked_weight_is_not_also_kept_as_it_was(gemm):
    kit = kit_with(gemm)
    data, x = kit.random(64, 32).bfloat16().float(), kit.random(3, 32)
    expected, original = x @ data.T, weakref.ref(data)
    layer = kit.backends.gemm.linear(Weight(data))
    del data
    kit.assert_close(layer(x), expected)
    assert original() is None


@pytest.mark.parametrize(
    ("stored", "scale", "halved"),
    [
        (torch.bfloat16, 0.02, True),
        (torch.float16, 0.02, True),
        (torch.float32, 0.02, False),
        (torch.bfloat16, 1e-6, False),
        (torch.bfloat16, 1e6, False),
    ],
)
def test_fbgemm_halves_only_weights_that_float16_can_hold(stored, scale, halved):
    kit = kit_with("fbgemm")
    data = kit.random(301, 70, scale=scale, dtype=stored).float()
    # float16 could not hold these inputs, so they must stay float32.
    x, bias = kit.random(131, 90, scale=1e6)[:, :70], kit.random(301, scale=1e6 * scale)
    with patch.object(OneDnnGemm, "linear", wraps=OneDnnGemm(kit.target).linear) as fallback:
        layer = kit.backends.gemm.linear(Weight(data.clone()), bias=bias)
    assert fallback.called != halved
    for rows in (0, 1, 2, 7, 131):
        kit.assert_close(layer(x[:rows]), x[:rows] @ data.T + bias)
