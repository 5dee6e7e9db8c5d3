"""Each way to attend gives the same bits, on enough lines to show a sum in another order."""

from dataclasses import replace

import pytest
import torch

from deepinfer_core.api import DenseAttentionSpec
from deepinfer_core.testing.kit import Cache, Kit

pytest.importorskip("triton")

from deepinfer_nvidia import attention as triton_attention

HAS_GPU = torch.cuda.is_available()
SETTINGS = {"accelerator": "nvidia", "dtype": "bfloat16"} if HAS_GPU else {"accelerator": "cpu"}
# Rounding to bfloat16 hides nearly every difference in the last bit of a sum.
SHAPES = [(16, 8, 64), (9, 3, 64), (32, 8, 128)] if HAS_GPU else [(3, 1, 24)]
ROUNDS, TOKENS, LENGTH = (200, 32, 700) if HAS_GPU else (1, 3, 130)


@pytest.mark.parametrize("shape", SHAPES)
def test_prompts_and_split_and_whole_decodes_agree(shape, monkeypatch):
    kit = Kit(SETTINGS | {"batch_invariant": True}, frozenset())
    heads, kv_heads, head_dim = shape
    spec = DenseAttentionSpec(heads, kv_heads, head_dim, scale=head_dim**-0.5)
    attention = triton_attention.TritonDenseAttention(spec, kit.target)
    cache = Cache(kit, {"kv": attention.cache}, attention.page_size, rows=1, length=LENGTH)
    cache.batch([(1, LENGTH - TOKENS)])
    batch = cache.batch([(1, TOKENS)], decodes=1)
    pages = batch.state["kv"].normal_()

    prompt, split = attention.plan(replace(batch, unlisted_prompts=True)), attention.plan(batch)
    monkeypatch.setattr(triton_attention, "MAX_KEPT_PAGES", 0)
    whole = attention.plan(batch)
    assert split.shape.splits > whole.shape.splits == 1 and not prompt.shape.decoding

    for _ in range(ROUNDS):
        queries = kit.random(TOKENS, heads, head_dim)
        expected = attention.attend(queries, pages, prompt)
        assert torch.equal(attention.attend(queries, pages, split), expected)
        assert torch.equal(attention.attend(queries, pages, whole), expected)
