"""In float32, through the engine, against DeepSeek's reference algorithm."""

import pytest
import torch

from deepinfer_core import SamplingParams
from deepinfer_core.api import Prompt
from tests.deepseek_v41.oracle import Oracle
from tests.deepseek_v41.support import CASES, EXACT, TINY, generate, golden, logprobs, prompt, start

PROMPTS = [prompt(name) for name in CASES]


def check(results, names=CASES):
    for name, result in zip(names, results, strict=True):
        assert result.outputs[0].token_ids == CASES[name]["exact"]["greedy_ids"], name
        expected = golden("expected_exact")[f"{name}.logits"].log_softmax(-1)
        assert (logprobs(result) - expected).abs().max() < EXACT, name


@pytest.fixture
def exact(accelerator):
    return lambda **settings: start(accelerator=accelerator, dtype="float32", **settings)


def test_alone(exact):
    with exact(enable_prefix_caching=False) as llm:
        check([generate(llm, [each])[0] for each in PROMPTS])


@pytest.mark.slow(quick=r"-exact")
@pytest.mark.parametrize("replay", ["exact", "off"])
def test_batched_and_then_from_prefix_hits(exact, replay):
    with exact(swa_replay=replay) as llm:
        check(generate(llm, PROMPTS))
        again = generate(llm, PROMPTS)
    check(again)
    hits = {name: result.num_cached_tokens for name, result in zip(CASES, again, strict=True)}
    assert hits["len601"] >= 512 and hits["len300"] >= 256


def test_a_hit_where_two_prompts_part(exact):
    with exact() as llm:
        generate(llm, [prompt("len300")])
        # The first to leave the prefix finds no windows there, and leaves a snapshot for the next.
        other = Prompt(CASES["len300"]["prompt_ids"][:203] + [7] * 70)
        assert generate(llm, [other], SamplingParams(max_tokens=1))[0].num_cached_tokens == 0
        (result,) = generate(llm, [prompt("shared_prefix")])
    assert 128 <= result.num_cached_tokens <= 203
    check([result], ["shared_prefix"])


@pytest.mark.slow
def test_in_odd_chunks(exact):
    with exact(max_num_batched_tokens=37) as llm:
        check(generate(llm, PROMPTS))
        assert llm.stats()["steps"] > sum(len(each.token_ids) for each in PROMPTS) / 37


def test_a_chunk_may_end_inside_an_image(exact):
    with exact(max_num_batched_tokens=3) as llm:
        check(generate(llm, [prompt("image")]), ["image"])


@pytest.mark.slow
def test_preempted(exact):
    # The first five outgrow the cache together, be its pages of 16 tokens or of 64.
    names = dict.fromkeys(["len300", "len127", "len64", "len33", "len16", *CASES])
    with exact(kv_cache_tokens=640) as llm:
        check(generate(llm, map(prompt, names)), names)
        stats = llm.stats()
    assert stats["preemptions"] > 0 and stats["free_pages"] == stats["total_pages"]


def test_prompt_logprobs(exact):
    with exact(max_num_batched_tokens=301) as llm:
        results = generate(llm, PROMPTS, SamplingParams(max_tokens=1, prompt_logprobs=0))
    for name, result in zip(CASES, results, strict=True):
        pairs = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
        found = torch.tensor([scores[token] for token, scores in pairs])
        expected = golden("expected_exact").get(f"{name}.prompt_logprobs", torch.empty(0))
        torch.testing.assert_close(found, expected, atol=EXACT, rtol=0)


@pytest.mark.parametrize("name", ["len1", "len127"])
def test_the_oracle_of_the_other_tests_is_right(name):
    ids = CASES[name]["prompt_ids"] + CASES[name]["exact"]["greedy_ids"][:-1]
    expected = golden("expected_exact")[f"{name}.logits"].log_softmax(-1)
    assert (Oracle(TINY).logprobs(ids)[-20:] - expected).abs().max() < EXACT
