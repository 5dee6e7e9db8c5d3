"""The Triton kernels against the reference: on the GPU, or without one in Triton's interpreter."""

import pytest
import torch
from torch.nn.functional import pad

from deepinfer_core import testing
from deepinfer_core.api import DenseAttentionSpec, LatentAttentionSpec, Rotary
from deepinfer_core.testing.kit import Cache, Suite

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


class TestFp8Cache(OnTriton, Suite):
    settings = OnTriton.settings | {"kv_cache_dtype": "fp8"}

    def test_every_bfloat16_is_rounded_as_pytorch_rounds_it(self, kit):
        values = torch.arange(1 << 16, device=kit.device).short().view(torch.bfloat16).to(kit.dtype)
        values = values.nan_to_num().view(16, 64, 64)
        attention = kit.backends.attention.dense(DenseAttentionSpec(64, 64, 64, 1))
        cache = Cache(kit, {"kv": attention.cache}, attention.page_size, rows=1, length=16)
        batch, rotary = cache.batch([(1, 16)]), Rotary(kit.random(16, 64, dtype=torch.float32))
        attention.store(pad(values, (0, 0, 128, 0)), rotary, batch.state["kv"], batch)
        stored = batch.state["kv"][batch.page_table[1, 0], 1, :, :16].transpose(0, 1)
        assert torch.equal(
            stored, values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        )

    def test_attention(self, kit):
        testing.AttentionVariantsSuite.test_variant(
            self, kit, (DenseAttentionSpec(2, 1, 32, 1), 70)
        )


class TestActivations(OnTriton, testing.ActivationsSuite):
    rewrites = True


class TestDeltaRule(OnTriton, testing.DeltaRuleSuite):
    invariance = (True,)  # Chunks lie at fixed positions, so the interpreter is invariant too.


class TestLatentAttention(OnTriton, testing.LatentAttentionSuite):
    def test_prompts_and_long_chunks_are_expanded(self, kit):
        if kit.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("needs a Hopper GPU")
        attention = kit.backends.attention.latent(LatentAttentionSpec(64, 16, 16, 16, 16, 1))
        cache = Cache(kit, {}, attention.page_size, rows=4, length=1200)
        cache.batch([(1, 5), (2, 5), (3, 5)])
        batch = cache.batch([(1, 1), (2, 40), (3, 1100), (4, 70)], decodes=1)
        _, chunks = attention.plan(batch)
        assert (chunks is None) == kit.invariant
        if chunks:
            firsts = batch.query_starts[:-1]
            assert chunks.expands[firsts].tolist() == [False, False, True, True]
            assert chunks.absorbs[firsts].tolist() == [True, True, True, False]


class TestLayerOps(OnTriton, testing.LayerOpsSuite):
    invariance = (True,)


class TestGroupedRouting(OnTriton, testing.GroupedRoutingSuite):
    dtypes, invariance = ("float32",), (True,)


class TestSampler(OnTriton, testing.SamplerSuite):
    dtypes = ("float32",)
    invariance = (True,)
