"""The reference twins under the suites that every backend for this model must pass."""

from deepinfer_core.testing import QuantizedSuite, ResidualSuite, SparseAttentionSuite


class Reference:
    settings = {"accelerator": "cpu"}  # noqa: RUF012
    # Without invariance, most of a suite would compare the reference with itself.
    invariance = (True,)


class TestSparseAttention(Reference, SparseAttentionSuite):
    pass


class TestQuantized(Reference, QuantizedSuite):
    pass


class TestResidual(Reference, ResidualSuite):
    pass
