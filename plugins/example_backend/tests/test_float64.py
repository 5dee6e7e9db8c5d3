import torch

from deepinfer_core import testing
from deepinfer_core.api import Weight


class TestFloat64(testing.GemmSuite):
    settings = {"accelerator": "cpu", "backends": {"gemm": "float64"}}  # noqa: RUF012

    def test_it_keeps_what_float32_loses(self, kit):
        # The first product is 2 ** 24 + 2 ** 13 + 1, which float32 has to round.
        layer = kit.backends.gemm.linear(Weight(torch.tensor([[4097.0, -4096.0]])))
        assert layer(torch.tensor([[4097.0, 4098.0]])).item() == 1
