"""The plugin from end to end, on a double of torch-npu."""

import logging

import pytest
import torch

from deepinfer_core import testing
from deepinfer_core.api import DenseAttentionSpec, StartupError
from deepinfer_core.testing.kit import Kit
from tests.ascend.support import BACKENDS, prompts, sampled, start
from tests.deepseek_v41.support import TINY

pytestmark = pytest.mark.usefixtures("torch_npu")

# One decodes across a page's end, one is cut into chunks, and one is a single token.
PROMPTS = prompts(122, 270, 1, 30, 161)


class OnAscend:
    settings = {"accelerator": "ascend", "backends": BACKENDS}  # noqa: RUF012
    dtypes = ("bfloat16",)
    invariance = (False,)


class TestAttention(OnAscend, testing.DenseAttentionSuite):
    pass


class TestGemm(OnAscend, testing.GemmSuite):
    rewrites = True


class TestLayerOps(OnAscend, testing.LayerOpsSuite):
    pass


class TestSampler(OnAscend, testing.SamplerSuite):
    pass


def outputs(results):
    return [result.outputs[0] for result in results]


def assert_as_on_the_cpu(folder, results):
    """Score the drawn tokens in float32. Rounding may swap an expert, so go by the median."""
    whole = [r.prompt_token_ids + r.outputs[0].token_ids for r in results]
    with start(folder, accelerator="cpu") as cpu:
        scored = cpu.generate(whole, sampled(1, prompt_logprobs=0))
    for ours, exact in zip(outputs(results), scored, strict=True):
        tail = exact.prompt_logprobs[-len(ours.token_ids) :]
        expected = [each[token] for each, token in zip(tail, ours.token_ids, strict=True)]
        assert (torch.tensor(ours.token_logprobs) - torch.tensor(expected)).abs().median() < 0.05


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_moe"])
def test_graphs_give_what_eager_steps_and_the_cpu_do(request, torch_npu, caplog, model):
    folder, calls = request.getfixturevalue(model), torch_npu.npu.calls
    params = sampled(top_k=50, top_p=0.9, repetition_penalty=1.2)
    with caplog.at_level(logging.INFO), start(folder, accelerator="auto") as llm:
        calls.clear()
        results = llm.generate(PROMPTS, params)
        assert llm.engine.settings.accelerator == "ascend"
    assert all(f"{kind}=torch_npu" in caplog.text for kind in BACKENDS)
    assert "checks against the reference" in caplog.text
    assert calls["replay"] > 10 and calls["npu_fused_infer_attention_score"]
    assert bool(calls["npu_grouped_matmul"]) == (model == "tiny_moe")
    assert_as_on_the_cpu(folder, results)

    with start(folder, enforce_eager=True, self_check=False) as llm:
        eager = llm.generate(PROMPTS, params)
    assert [o.token_ids for o in outputs(eager)] == [o.token_ids for o in outputs(results)]


def test_drafts_are_verified_in_graphs(torch_npu, tiny_llama):
    spec = {"method": "draft_model", "model": str(tiny_llama), "schedule": "fixed"}
    plugins = {"enabled": ["ascend", "spec"], "spec": spec | {"max_draft_tokens": 3}}
    with start(tiny_llama, plugins, self_check=False) as llm:
        torch_npu.npu.calls.clear()
        results = llm.generate(PROMPTS[:3], sampled(24))
        assert llm.stats()["accepted_tokens"] > 30 and torch_npu.npu.calls["replay"]
    assert_as_on_the_cpu(tiny_llama, results)


def test_experts_are_spread_and_moved_over_hccl(torch_npu, tiny_moe):
    moving = {"eplb_interval": 4, "eplb_min_gain": 0, "num_redundant_experts": 2}
    with start(tiny_moe, data_parallel_size=2, **moving) as llm:
        torch_npu.npu.calls.clear()
        results = llm.generate(PROMPTS, sampled())
        assert llm.stats()["rebalances"]
    assert torch_npu.npu.calls["exchange"] and torch_npu.npu.calls["replay"]
    assert_as_on_the_cpu(tiny_moe, results)


def test_ranks_take_devices_in_turn():
    platform = Kit(OnAscend.settings, frozenset()).target.platform
    assert [platform.take_device(1, size) for size in (2, 3)] == [True, False]
    assert platform.seconds(platform.mark(), platform.mark()) > 0


def test_deepseek_v41_runs_with_the_reference_where_torch_npu_has_no_operator(caplog):
    plugins = {"enabled": ["ascend"]}
    with caplog.at_level(logging.INFO), start(TINY, plugins, kv_cache_tokens=512) as llm:
        assert len(outputs(llm.generate([5, 6, 7], sampled(3)))[0].token_ids) == 3
    assert "attention=reference, gemm=torch_npu" in caplog.text
    assert "the gemm backend leaves quantized_weights to reference" in caplog.text
    assert "layer_ops=torch_npu" in caplog.text


def test_a_head_size_that_the_operator_lacks_is_refused():
    attention = Kit(OnAscend.settings, frozenset()).backends.attention
    with pytest.raises(StartupError, match="multiple of 16"):
        attention.dense(DenseAttentionSpec(4, 2, 24, scale=1))


def test_a_layers_cache_stays_within_what_the_operator_can_address(tiny_llama, monkeypatch):
    values_per_page = 2 * 128 * 2 * 32
    monkeypatch.setattr("deepinfer_ascend.attention.MAX_CACHE_VALUES", 7 * values_per_page)
    with start(tiny_llama) as llm:
        assert llm.stats()["total_pages"] == 6
    with pytest.raises(StartupError, match="can address a cache of 768 tokens"):
        start(tiny_llama, kv_cache_tokens=769)
