"""DeepSeek-V4.1's kernels against the reference: on the GPU, or else in Triton's interpreter."""

import re

import pytest
import torch

from deepinfer_core import testing

pytest.importorskip("triton")

HAS_GPU = torch.cuda.is_available()


# The interpreter takes minutes over the whole suites. Without a GPU these cases are left out, and
# the others still reach every kernel.
ONLY_ON_A_GPU = re.compile(
    r"test_window\[|test_pages_far|test_quantised_experts\[.*fp8|8x128-ratio1"
    r"|(and_selection|drafts|pool|select)\[.*8x128"
)


@pytest.fixture(autouse=True)
def interpreter(request, monkeypatch):
    if HAS_GPU:
        return
    if ONLY_ON_A_GPU.search(request.node.name):
        pytest.skip("too slow in Triton's interpreter")
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    call, dot, seen = InterpretedFunction.__call__, InterpreterBuilder.create_dot, set()

    def widened_dot(self, a, b, *rest):
        """The plain product, which these suites also use, would multiply bfloat16's raw bits."""
        a, b = (self.cast_impl(x, tl.float32) if x.dtype == tl.bfloat16 else x for x in (a, b))
        return dot(self, a, b, *rest)

    def quick_call(self, *args, **kwargs):
        """The interpreter patches the whole language on each call of a helper. Once is enough."""
        if self.fn.__module__ in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened_dot)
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
