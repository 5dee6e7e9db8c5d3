"""Preemption, prefix hits and a full cache, through `LLM`."""

import random

import pytest
import torch

from deepinfer_core import SamplingParams
from deepinfer_core.engine.model_runner import ModelRunner
from tests.support.ring import greedy_tokens


def tokens(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)


@pytest.fixture
def poison(monkeypatch):
    """Fill each row and page with NaN as it gets a new owner. Returns the pages so treated."""
    forward, poisoned = ModelRunner.execute_model, []

    def poisoning(runner, scheduled, *args, **kwargs):
        # Snapshots of a row's last owner are saved first, so they go in a step of their own.
        runner.kv_cache.update(type(scheduled)(saves=scheduled.saves))
        scheduled.saves = []
        found = {sequence.row: start // 16 for sequence, start in scheduled.admitted}
        pages = [page for row, index, page in scheduled.new_pages if index >= found.get(row, 0)]
        for name, tensor in runner.kv_cache.tensors.items():
            tensor[list(found) if name == "ring" else pages] = torch.nan
        poisoned.extend(pages)
        return forward(runner, scheduled, *args, **kwargs)

    monkeypatch.setattr(ModelRunner, "execute_model", poisoning)
    return poisoned


@pytest.mark.parametrize("caches", [False, True])
def test_seeded_requests_in_a_cache_that_holds_two(tiny_llama, start, poison, runs_ahead, caches):
    prompts = [tokens(seed, 20) for seed in range(5)]
    params = SamplingParams(max_tokens=28, ignore_eos=True, seed=3, frequency_penalty=1, logprobs=1)
    settings = {"batch_invariant": True, "async_scheduling": runs_ahead}
    large = start(tiny_llama, **settings)
    small = start(tiny_llama, kv_cache_tokens=96, enable_prefix_caching=caches, **settings)
    assert small.generate(prompts, params) == large.generate(prompts, params)
    assert small.stats()["preemptions"] > 0 == large.stats()["preemptions"]
    assert small.stats()["generated_tokens"] == 5 * 28
    assert poison


@pytest.mark.parametrize("caches", [False, True])
@pytest.mark.parametrize("budget", [6, 1024])
def test_per_sequence_state_after_preemption(ring, start, poison, runs_ahead, caches, budget):
    settings = {"enable_prefix_caching": caches, "max_num_batched_tokens": budget}
    llm = start(ring, kv_cache_tokens=128, async_scheduling=runs_ahead, **settings)
    prompts = [tokens(seed % 3, 17 + 3 * seed) for seed in range(5)]
    for prompt, result in zip(prompts, llm.generate(prompts, greedy(40)), strict=True):
        assert result.outputs[0].token_ids == greedy_tokens(prompt, 40)
    assert llm.stats()["preemptions"] > 0
    assert poison


def test_with_per_sequence_state_a_hit_ends_at_a_snapshot(ring, start, poison, runs_ahead):
    llm = start(ring, async_scheduling=runs_ahead, max_num_seqs=1)

    def hit(prompt, count=3):
        [result] = llm.generate(prompt, greedy(count))
        assert result.outputs[0].token_ids == greedy_tokens(prompt, count)
        return result.num_cached_tokens

    prompt = tokens(0, 70)
    assert hit(prompt, 30) == 0
    assert hit(prompt) == 64, "the prompt's last page boundary"
    assert hit([*prompt, *greedy_tokens(prompt, 30), 1, 2]) == 96, "the output's last"
    assert hit(prompt[:40] + tokens(1, 20)) == 0, "pages, but no snapshot"
    assert hit(prompt[:40] + tokens(2, 20)) == 32, "a branch that was seen before"


def test_choices_share_their_prompt(ring, tiny_llama, start, poison):
    prompt = tokens(0, 70)
    for model in (tiny_llama, ring):
        llm = start(model)
        [result] = llm.generate(prompt, greedy(5).model_copy(update={"n": 4}))
        assert llm.stats()["cached_tokens"] == 3 * 64
        assert len({tuple(output.token_ids) for output in result.outputs}) == 1
    assert result.outputs[0].token_ids == greedy_tokens(prompt, 5)


def test_a_hit_needs_the_whole_prefix_and_leaves_a_token_to_run(tiny_llama, start):
    first, second, other = (tokens(seed, 16) for seed in range(3))
    prompts = [first + second, first + second, first + second + [1], other + second + [1]]
    for caches, expected in [(True, [0, 16, 32, 0]), (False, [0] * 4)]:
        llm = start(tiny_llama, enable_prefix_caching=caches)
        assert [llm.generate(p, greedy(1))[0].num_cached_tokens for p in prompts] == expected


def test_a_request_that_can_never_fit_blocks_nobody(tiny_llama, start, runs_ahead):
    llm = start(tiny_llama, kv_cache_tokens=96, max_model_len=512, async_scheduling=runs_ahead)
    prompts = [tokens(0, length) for length in (150, 5, 80, 96, 97)]
    huge, small, growing, full, over = llm.generate(prompts, [greedy(n) for n in (1, 4, 100, 9, 1)])
    for refused in (huge, over):
        assert "kv_cache_tokens" in refused.error and not refused.outputs
    outputs = [result.outputs[0] for result in (small, growing, full)]
    assert [len(output.token_ids) for output in outputs] == [4, 17, 1]
    assert {output.finish_reason for output in outputs} == {"length"}


def test_two_half_cached_prompts_do_not_hold_each_other_up(tiny_llama, start, runs_ahead):
    settings = {"max_num_batched_tokens": 24, "async_scheduling": runs_ahead}
    llm = start(tiny_llama, kv_cache_tokens=160, **settings)
    prompts = [tokens(seed, 125) for seed in range(2)]
    llm.generate([prompt[:65] for prompt in prompts], greedy(1))
    results = llm.generate(prompts, greedy(3))
    assert results[0].num_cached_tokens == 64
    assert [len(result.outputs[0].token_ids) for result in results] == [3, 3]
