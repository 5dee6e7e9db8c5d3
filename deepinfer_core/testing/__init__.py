"""The conformance kit: pytest suites that hold any backend against the reference.

Subclass a suite in a test file, and say in `settings` which backends to choose:

    class TestMyGemm(GemmSuite):
        settings = {"backends": {"gemm": "mine"}}
"""

from pkgutil import iter_modules

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{each.name}" for each in iter_modules(__path__)))

from deepinfer_core.testing.attention import DenseAttentionSuite  # noqa: E402
from deepinfer_core.testing.gemm import GemmSuite  # noqa: E402
from deepinfer_core.testing.layer_ops import LayerOpsSuite  # noqa: E402
from deepinfer_core.testing.quantized import QuantizedSuite  # noqa: E402
from deepinfer_core.testing.residual import ResidualSuite  # noqa: E402
from deepinfer_core.testing.sampler import SamplerSuite  # noqa: E402
from deepinfer_core.testing.sparse_attention import SparseAttentionSuite  # noqa: E402

__all__ = [
    "DenseAttentionSuite",
    "GemmSuite",
    "LayerOpsSuite",
    "QuantizedSuite",
    "ResidualSuite",
    "SamplerSuite",
    "SparseAttentionSuite",
]
