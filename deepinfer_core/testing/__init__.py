"""The conformance kit: pytest suites that hold any backend against the reference.

Subclass a suite in a test file, and say in `settings` which backends to choose:

    class TestMyGemm(GemmSuite):
        settings = {"backends": {"gemm": "mine"}}

`deepinfer plugins --check` and the check at start-up run the same suites, without pytest.
"""

import sys
from pkgutil import iter_modules

if pytest := sys.modules.get("pytest"):
    pytest.register_assert_rewrite(*(f"{__name__}.{each.name}" for each in iter_modules(__path__)))

from deepinfer_core.testing.activations import ActivationsSuite
from deepinfer_core.testing.attention import AttentionVariantsSuite, DenseAttentionSuite
from deepinfer_core.testing.delta_rule import DeltaRuleSuite
from deepinfer_core.testing.gemm import GemmSuite
from deepinfer_core.testing.latent_attention import LatentAttentionSuite
from deepinfer_core.testing.layer_ops import GroupedRoutingSuite, LayerOpsSuite
from deepinfer_core.testing.packed import PackedSuite
from deepinfer_core.testing.quantized import QuantizedSuite
from deepinfer_core.testing.sampler import SamplerSuite
from deepinfer_core.testing.v41.residual import ResidualSuite
from deepinfer_core.testing.v41.sparse_attention import SparseAttentionSuite

__all__ = [
    "ActivationsSuite",
    "AttentionVariantsSuite",
    "DeltaRuleSuite",
    "DenseAttentionSuite",
    "GemmSuite",
    "GroupedRoutingSuite",
    "LatentAttentionSuite",
    "LayerOpsSuite",
    "PackedSuite",
    "QuantizedSuite",
    "ResidualSuite",
    "SamplerSuite",
    "SparseAttentionSuite",
]
