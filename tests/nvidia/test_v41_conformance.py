"""DeepSeek-V4.1's kernels against the reference: on the GPU, or else in Triton's interpreter."""

import pytest
import torch

from deepinfer_core import testing

pytest.importorskip("triton")

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """The interpreter patches the whole language on each call of a helper. Once is enough."""
    if HAS_GPU:
        return
    from triton.runtime.interpreter import InterpretedFunction

    call, seen = InterpretedFunction.__call__, set()

    def quick_call(self, *args, **kwargs):
        if self.fn.__module__ in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", quick_call)


class OnTriton:
    settings = {  # noqa: RUF012
        "accelerator": "nvidia" if HAS_GPU else "cpu",
        # The interpreter gets the other kernels' bfloat16 wrong.
        "backends": dict.fromkeys(("attention", "gemm", "layer_ops"), "triton"),
    }
    dtypes = ("bfloat16",)
    # These kernels are the same in both modes.
    invariance = (True,)
    real_sizes = HAS_GPU


class TestQuantized(OnTriton, testing.QuantizedSuite):
    pass


class TestResidual(OnTriton, testing.ResidualSuite):
    pass


class TestSparseAttention(OnTriton, testing.SparseAttentionSuite):
    pass
