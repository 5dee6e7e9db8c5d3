"""In invariant mode, no drafter changes a token or a bit of a log-probability."""

import random
from functools import partial

import pytest
import torch

from deepinfer_core import SamplingParams
from tests.deepseek_v41.support import CASES, TINY
from tests.support.checkpoints import write_checkpoint
from tests.support.graphs import Replaying

# Outputs cross a page boundary, be pages of 16 tokens or of 64.
LENGTHS = (50, 1, 61, 30, 44)
SAMPLING = (
    {"temperature": 0},
    {"temperature": 0.3, "top_p": 0.9, "top_k": 40, "repetition_penalty": 0.6, "n": 2},
    {"min_p": 0.05, "presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": {9: 2.5}},
    {"temperature": 0, "frequency_penalty": -0.5, "prompt_logprobs": 2},
    {"temperature": 0.7, "logprobs": 3, "max_tokens": 9},
)
_rng = random.Random(0)
PROMPTS = [[first, *_rng.choices(range(256), k=n - 1)] for first, n in enumerate(LENGTHS, 1)]
PARAMS = [
    SamplingParams(**{"max_tokens": 36, "ignore_eos": True, "seed": seed} | sampling)
    for seed, sampling in enumerate(SAMPLING)
]
_unspeculated = {}


def bits(results):
    """Python's floats hold float32 exactly, so equal values are equal bits, and NaN never is."""
    assert not any(result.error for result in results)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def texts(results):
    return [result.prompt_token_ids + result.outputs[0].token_ids for result in results]


class Trial:
    def __init__(self, start, model, accelerator):
        self.start = lambda *plugins, **settings: start(
            model, accelerator, *plugins, **{"max_model_len": 128} | settings
        )
        self.captures = accelerator != "cpu"
        if (model, accelerator) not in _unspeculated:
            with self.start(enforce_eager=True, async_scheduling=False) as llm:
                _unspeculated[model, accelerator] = llm.generate(PROMPTS, PARAMS)
        self.expected = _unspeculated[model, accelerator]

    def check(self, plugins, *, times=1, **settings):
        """Return the engine's counters."""
        with self.start(plugins, **settings) as llm:
            for _ in range(times):
                assert bits(llm.generate(PROMPTS, PARAMS)) == bits(self.expected)
            stats = llm.stats()
        assert stats["drafted_tokens"] > 0
        assert llm.engine.settings.enforce_eager != self.captures
        return stats

    def foresight(self, **options):
        return {"foresight": {"texts": texts(self.expected), **options}}


@pytest.fixture
def trial(start, qwen3, accelerator):
    return Trial(start, qwen3, accelerator)


@pytest.fixture
def drafters(qwen3, dspark):
    return {
        "ngram": {"method": "ngram"},
        "itself": {"method": "draft_model", "model": str(qwen3)},
        "dspark": {"model": str(dspark)},
    }


@pytest.mark.slow(quick=r"-3-")
@pytest.mark.parametrize("schedule", ["fixed", "confidence"])
@pytest.mark.parametrize("drafts", [1, 3, 7])
@pytest.mark.parametrize("name", ["ngram", "itself", "dspark"])
def test_every_drafter_length_and_schedule(trial, drafters, name, drafts, schedule):
    table = drafters[name] | {"max_draft_tokens": drafts, "schedule": schedule}
    stats = trial.check({"spec": table}, async_scheduling=drafts != 3)
    if name == "itself":
        # It draws with the model's noise, penalties and truncation.
        assert stats["accepted_tokens"] == stats["drafted_tokens"]
    elif schedule == "fixed":
        assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


@pytest.mark.parametrize("wrong", range(6))
def test_a_drafter_that_is_wrong_at_each_slot(trial, wrong):
    with trial.start(trial.foresight(wrong=[wrong]), async_scheduling=False) as llm:
        assert bits(llm.generate(PROMPTS[0], PARAMS[0])) == bits(trial.expected[:1])
        # The prompt gives the first of 36 tokens, and the last is never drafted.
        assert llm.stats()["steps"] == 2 + -(-34 // (wrong + 1))
    assert bool(trial.check(trial.foresight(wrong=[wrong]))["accepted_tokens"]) >= bool(wrong)


def test_ragged_drafts_beside_chunks_of_prompts(trial):
    stats = trial.check(trial.foresight(wrong=[3], ragged=True), max_num_batched_tokens=19)
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


@pytest.mark.parametrize("name", ["itself", "dspark"])
def test_a_drafters_cache_follows_preemption_and_prefix_hits(trial, drafters, name):
    table = drafters[name] | {"schedule": "fixed"}
    stats = trial.check({"spec": table}, kv_cache_tokens=192)
    assert stats["preemptions"] > 0
    if name == "itself":
        assert stats["accepted_tokens"] == stats["drafted_tokens"]

    conversation = texts(trial.expected)[2][:90]
    with trial.start({"spec": table}, enable_prefix_caching=False) as llm:
        cold, cold_stats = llm.generate(conversation, PARAMS[0]), llm.stats()
    with trial.start({"spec": table}) as llm:
        llm.generate(PROMPTS[2], PARAMS[2])
        before = llm.stats()
        warm = llm.generate(conversation, PARAMS[0])
        assert warm[0].num_cached_tokens > len(PROMPTS[2])
        assert bits(warm) == bits(cold)
        for counter in ("drafted_tokens", "accepted_tokens"):
            assert llm.stats()[counter] - before[counter] == cold_stats[counter]


@pytest.mark.parametrize("vocab_size", [298, 302])
def test_a_small_model_may_pad_its_vocabulary_differently(trial, tmp_path, vocab_size):
    small = write_checkpoint(tmp_path, "LlamaForCausalLM", vocab_size=vocab_size)
    trial.check({"spec": {"method": "draft_model", "model": str(small), "schedule": "fixed"}})


@pytest.mark.parametrize("name", ["itself", "dspark"])
def test_drafts_stop_short_of_the_end_of_the_context(trial, drafters, name):
    params, table = SamplingParams(seed=1, ignore_eos=True), drafters[name] | {"schedule": "fixed"}
    with trial.start(max_model_len=64) as plain:
        expected = plain.generate(PROMPTS[:3], params)
    with trial.start({"spec": table}, max_model_len=64) as llm:
        assert bits(llm.generate(PROMPTS[:3], params)) == bits(expected)
        assert llm.stats()["drafted_tokens"] > 0
    assert [len(text) for text in texts(expected)] == [64] * 3


@pytest.mark.slow(quick=r"ngram|foresight")
@pytest.mark.parametrize("name", ["ngram", "itself", "dspark", "foresight"])
def test_drafting_and_verification_replay_as_graphs(start, qwen3, drafters, name, monkeypatch):
    captured, capture = set(), Replaying.capture

    def note(platform, work):
        if isinstance(work, partial):  # The first capture only sets memory aside.
            prompts = getattr(work.args[-1], "unlisted_prompts", False)
            captured.add("prompts" if prompts else work.func.__name__)
        return capture(platform, work)

    monkeypatch.setattr(Replaying, "capture", note)
    trial = Trial(start, qwen3, "replaying")
    plugins = trial.foresight(wrong=[4], ragged=True)
    if name != "foresight":
        plugins = {"spec": drafters[name] | {"schedule": "fixed"}}
    # With few places, prompts begin while others decode and have drafts.
    limits = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "gpu_memory_utilization": 1}
    stats = trial.check(plugins, times=2, kv_cache_tokens=None, **limits)
    assert captured - {"prompts"} == {"_draft", "_run_model", "_draw", "_verify"}
    assert ("prompts" in captured) == (name != "foresight")  # That one does not allow it.
    assert stats["graph_replays"] > stats["steps"] and stats["accepted_tokens"] > 0
    if name == "itself":
        assert stats["accepted_tokens"] == stats["drafted_tokens"]


def test_the_replaying_platform_is_as_strict_as_it_says(start, qwen3):
    with start(qwen3, "replaying") as llm:
        platform, inputs, host = llm.engine.platform, torch.ones(2), [1]
    replay = platform.capture(lambda: inputs.add_(1) * host[0])
    assert inputs.tolist() == [1, 1]
    host[0] = 5
    assert [replay().tolist() for _ in range(2)] == [[2, 2], [3, 3]]
    for waits in (lambda: inputs.tolist(), lambda: inputs[inputs > 0], lambda: bool(inputs[0])):
        with pytest.raises(AssertionError):
            platform.capture(waits)


@pytest.mark.slow(quick=r"dspark")
@pytest.mark.parametrize("drafter", ["dspark", "foresight"])
def test_refused_drafts_leave_no_trace_in_deepseek_v41(start, accelerator, drafter):
    """Its windows, pending pairs and Engram history, and then a snapshot that is taken of them."""
    prompts = [[3, *CASES["len33"]["prompt_ids"], *range(10, 34)], CASES["len5"]["prompt_ids"]]
    params = [
        SamplingParams(max_tokens=14, ignore_eos=True, seed=0, temperature=temperature)
        for temperature in (0, 0.8)
    ]

    def converse(plugins=None, **settings):
        with start(TINY, accelerator, plugins, max_model_len=256, **settings) as llm:
            first = llm.generate(prompts, params)
            second = llm.generate(texts(first)[0], SamplingParams(max_tokens=5, temperature=0))
            return first + second, llm.stats()

    if (TINY, accelerator) not in _unspeculated:
        _unspeculated[TINY, accelerator], _ = converse(enable_prefix_caching=False)
    expected = _unspeculated[TINY, accelerator]
    plugins = {"spec": {"max_draft_tokens": 5}}
    if drafter == "foresight":
        plugins = {"foresight": {"texts": texts(expected)[:2], "wrong": [2]}}
    results, stats = converse(plugins)
    assert bits(results) == bits(expected)
    assert results[2].num_cached_tokens == 64
    assert stats["drafted_tokens"] > stats["accepted_tokens"] >= (drafter == "foresight")
