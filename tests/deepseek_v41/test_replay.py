"""Which tokens the decoder layers run, and what `bounded` makes of leaving out more."""

from collections import Counter

import pytest
import torch

from deepinfer_core import SamplingParams
from deepinfer_core.api import Prompt, SettingsError
from deepinfer_v41.attention import Attention
from tests.deepseek_v41.oracle import Oracle
from tests.deepseek_v41.support import (
    CASES,
    EXACT,
    TINY,
    OneSequence,
    by_hand,
    generate,
    logprobs,
    prompt,
    start,
)

WINDOW, KEPT = 16, 20
PARAMS = SamplingParams(max_tokens=6, temperature=0, logprobs=-1, ignore_eos=True)
LONG = CASES["len300"]["prompt_ids"]


@pytest.fixture
def tokens_run(monkeypatch):
    counts, attend = Counter(), Attention.__call__

    def count(attention, x, step):
        counts[attention.layer] += len(x)
        return attend(attention, x, step)

    monkeypatch.setattr(Attention, "__call__", count)
    return counts


@pytest.mark.parametrize(
    ("replay", "decoder"),
    [("off", [300] * 6), ("exact", [94, 79, 64, 49, 34, 19]), ("bounded", [KEPT] * 6)],
)
def test_the_tokens_that_each_layer_runs(tokens_run, replay, decoder):
    with by_hand(swa_replay=replay, swa_replay_tokens=KEPT, rollback=3) as model:
        sequence = OneSequence(model)
        for first in range(0, 300, 77):
            sequence.logits(LONG[first : first + 77], horizon=300)
    assert list(tokens_run.values()) == [300] * 6 + decoder


def test_exact_replay_leaves_room_to_go_back():
    with by_hand(batch_invariant=True, rollback=3) as model:
        expected = OneSequence(model).logits(LONG[:200])
        sequence = OneSequence(model)
        sequence.logits(LONG[:200], horizon=200)
        sequence.length -= 3
        assert torch.equal(sequence.logits(LONG[197:200], decode=True), expected[-3:])


@pytest.fixture
def bounded(accelerator):
    settings = {"dtype": "float32", "swa_replay": "bounded", "swa_replay_tokens": KEPT}
    return lambda **more: start(accelerator=accelerator, **settings, **more)


def distance(result, **how):
    ids = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
    return (logprobs(result) - Oracle(TINY).logprobs(ids, **how)[-PARAMS.max_tokens :]).abs().max()


@pytest.mark.slow(quick=r"-29")
@pytest.mark.parametrize("chunk", [29, 1024])
def test_bounded_replay_in_the_decoder(bounded, chunk):
    with bounded(max_num_batched_tokens=chunk, enable_prefix_caching=False) as llm:
        short, *longer = generate(llm, map(prompt, ["len16", "len64", "len300"]), PARAMS)
    assert distance(short) < EXACT
    for result in longer:
        assert distance(result, decoder_from=len(result.prompt_token_ids) - KEPT) < EXACT
        assert distance(result) > 10 * EXACT


@pytest.mark.slow(quick=r"1024")
@pytest.mark.parametrize("chunk", [7, 1024])
def test_bounded_replay_after_a_hit_that_brings_no_windows(bounded, chunk):
    with bounded(max_num_batched_tokens=chunk) as llm:
        generate(llm, [Prompt(LONG)], PARAMS)
        (branch,) = generate(llm, [Prompt(LONG[:135] + LONG[:15])], PARAMS)
        # Had the replay written to the shared pages, this would now differ.
        (again,) = generate(llm, [Prompt(LONG)], PARAMS)
    assert branch.num_cached_tokens == 128
    assert distance(branch, hit=128, decoder_from=150 - KEPT) < EXACT
    assert distance(branch, decoder_from=150 - KEPT) > 10 * EXACT
    assert 256 <= again.num_cached_tokens <= 300 - KEPT
    assert distance(again, decoder_from=300 - KEPT) < EXACT


def test_a_hit_leaves_the_whole_suffix_to_compute(bounded):
    with bounded() as llm:
        generate(llm, [Prompt(LONG)], PARAMS)
        (result,) = generate(llm, [Prompt(LONG[:260])], PARAMS)
    hit = result.num_cached_tokens
    assert 128 <= hit <= 260 - KEPT
    assert distance(result, hit=hit, decoder_from=260 - KEPT) < EXACT


def test_preemption_changes_nothing(bounded):
    prompts = [Prompt(LONG[first : first + 126]) for first in (0, 1)]
    with bounded(kv_cache_tokens=256, enable_prefix_caching=False) as llm:
        results = generate(llm, prompts, PARAMS)
        assert llm.stats()["preemptions"] > 0
    assert max(distance(result, decoder_from=126 - KEPT) for result in results) < EXACT


def test_prompt_logprobs_turn_replay_off(bounded):
    with bounded() as llm:
        (result,) = generate(
            llm, [prompt("len127")], PARAMS.model_copy(update={"prompt_logprobs": 0})
        )
    assert distance(result) < EXACT


@pytest.mark.parametrize("kept", [WINDOW - 1, WINDOW + 1])
def test_a_suffix_without_room_to_roll_back_is_refused(kept):
    with pytest.raises(SettingsError, match=f"swa_replay_tokens is {kept}"):
        start(swa_replay="bounded", swa_replay_tokens=kept)
