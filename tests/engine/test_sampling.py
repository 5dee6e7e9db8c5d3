"""Each sampling parameter through `LLM`, mostly on a model whose logits never change."""

import math
from collections import Counter

import pytest
import torch

from deepinfer_core import SamplingParams

A, B, C, D, E = b"ABCDE"
LOGITS = {A: 3.0, B: 2.5, C: 2.2, D: 1.0, E: -1.0}
# The chi-square that chance exceeds once in 10,000, by degrees of freedom.
CRITICAL = {1: 15.14, 2: 18.42, 3: 21.11, 4: 23.51, 24: 58.61}


def softmax(logits, temperature=1):
    masses = {token: math.exp(logit / temperature) for token, logit in logits.items()}
    return {token: mass / sum(masses.values()) for token, mass in masses.items()}


def only(*tokens):
    return {token: LOGITS[token] for token in tokens}


def fits(samples, probabilities):
    counts = Counter(samples)
    expected = {item: probability * len(samples) for item, probability in probabilities.items()}
    chi_square = sum((counts[item] - mean) ** 2 / mean for item, mean in expected.items())
    return counts.keys() <= expected.keys() and chi_square < CRITICAL[len(expected) - 1]


@pytest.fixture
def steady(scripted, start, accelerator):
    model = scripted(logits=LOGITS)
    return lambda **settings: start(model, accelerator=accelerator, **settings)


def test_draws_follow_the_distribution_that_the_parameters_define(steady):
    # The probabilities are 0.453, 0.275, 0.203, 0.061 and 0.008.
    cases = [
        ({}, softmax(LOGITS)),
        ({"top_k": -1, "temperature": 2}, softmax(LOGITS, 2)),
        ({"top_k": 10**30, "temperature": 0.7}, softmax(LOGITS, 0.7)),
        ({"top_k": 2}, softmax(only(A, B))),
        ({"top_p": 0.75}, softmax(only(A, B, C))),
        ({"top_p": 0.75, "temperature": 0.5}, softmax(only(A, B), 0.5)),
        ({"top_p": 0.75, "top_k": 3}, softmax(only(A, B))),
        ({"min_p": 0.1}, softmax(only(A, B, C, D))),
        ({"min_p": 0.1, "temperature": 0.5}, softmax(only(A, B, C), 0.5)),
        ({"logit_bias": {A: -100, E: 4}, "top_k": 2}, softmax({E: 3, B: 2.5})),
    ]
    params = [SamplingParams(max_tokens=100, n=20, seed=1, **given) for given, _ in cases]
    results = steady(kv_cache_tokens=32_768).generate(["?"] * len(cases), params)
    draws = [[token for each in result.outputs for token in each.token_ids] for result in results]
    for tokens, (given, probabilities) in zip(draws, cases, strict=True):
        assert len(tokens) == 2000
        assert fits(tokens, probabilities), given
    assert not fits(draws[0], softmax(LOGITS, 1.3)), "the test is too weak to see a wrong draw"


def test_draws_are_independent_across_positions_choices_and_seeds(steady):
    params = [
        SamplingParams(max_tokens=200, n=2, seed=seed, temperature=2) for seed in range(1, 21)
    ]
    results = steady(kv_cache_tokens=16_384).generate(["?"] * len(params), params)
    draws = torch.tensor([[each.token_ids for each in result.outputs] for result in results])
    one = softmax(LOGITS, 2)
    both = {(first, second): one[first] * one[second] for first in one for second in one}
    for axis in range(3):
        pairs = draws.movedim(axis, -1).reshape(-1, 2).tolist()
        assert fits([tuple(pair) for pair in pairs], both), axis


def test_the_edge_of_each_range_gives_the_greedy_token(tiny_llama, start, accelerator):
    llm = start(tiny_llama, accelerator=accelerator, dtype="bfloat16", batch_invariant=True)
    edges = [{"temperature": value} for value in (0, 1e-6, 1e-30, 1e-300)]
    edges += [{"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
    params = [SamplingParams(max_tokens=8, ignore_eos=True, seed=0, **edge) for edge in edges]
    greedy, *others = (result.outputs[0] for result in llm.generate(["Hi"] * len(edges), params))
    assert all(output == greedy for output in others)
    assert all(map(math.isfinite, greedy.token_logprobs))


@pytest.mark.parametrize(
    ("prompt", "penalty", "expected"),
    [
        ("?", {"presence_penalty": 2}, "ABCAAA"),
        ("AB", {"presence_penalty": 2}, "ABCAAA"),
        ("?", {"frequency_penalty": 0.45}, "AABCAB"),
        ("?", {"frequency_penalty": -2, "logit_bias": {B: 1}}, "BBBBBB"),
        ("?", {"repetition_penalty": 2}, "ABCAAA"),
        ("AB", {"repetition_penalty": 2}, "CAAAAA"),
        ("D", {"repetition_penalty": 0.25}, "DDDDDD"),
    ],
)
def test_penalties_see_the_newest_token_in_a_batch_that_had_none(
    steady, runs_ahead, prompt, penalty, expected
):
    llm = steady(async_scheduling=runs_ahead)
    plain = llm.stream("?", SamplingParams(temperature=0, max_tokens=12))
    text = "".join(next(plain).text for _ in range(3))
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=6, **penalty))
    assert result.outputs[0].text == expected
    assert llm.stats()["running"] == 1
    assert text + "".join(delta.text for delta in plain) == "A" * 12


def test_a_row_keeps_nothing_of_its_last_owners_parameters(steady):
    llm = steady(max_num_seqs=1)
    given = [{"logit_bias": {D: 9, E: 12}}, {"logit_bias": {B: 1}}, {"presence_penalty": 2}, {}]
    params = [SamplingParams(temperature=0, max_tokens=3, **each) for each in given]
    texts = [result.outputs[0].text for result in llm.generate(["?"] * 4, params)]
    assert texts == ["EEE", "BBB", "ABC", "AAA"]


def test_a_drawn_seed_is_returned_and_replays_every_choice(steady):
    llm = steady()
    first, second = llm.generate(["?"] * 2, SamplingParams(max_tokens=40, n=3))
    assert [output.index for output in first.outputs] == [0, 1, 2]
    assert len({output.text for output in first.outputs + second.outputs}) == 6
    [again] = llm.generate("?", SamplingParams(max_tokens=40, n=5, seed=first.seed))
    assert (again.seed, again.outputs[:3]) == (first.seed, first.outputs)


def test_distant_seeds_are_distinct(steady):
    seeds = [0, -1, 2**32, 2**63, -(2**63), 2**64 - 1]
    results = steady().generate(["?"] * 6, [SamplingParams(max_tokens=40, seed=s) for s in seeds])
    assert [result.seed for result in results] == seeds
    assert len({result.outputs[0].text for result in results}) == 6


def test_log_probabilities_are_the_models_own(steady):
    own = {token: math.log(probability) for token, probability in softmax(LOGITS).items()}
    changed = {"temperature": 0.5, "top_k": 2, "presence_penalty": 1, "logit_bias": {E: 9}}
    counts = [None, 0, 5, 7, -1, 10**30]
    params = [SamplingParams(max_tokens=3, logprobs=k, seed=0, **changed) for k in counts]
    outputs = [result.outputs[0] for result in steady().generate(["?"] * len(counts), params)]
    for output in outputs:
        assert output.token_logprobs == pytest.approx([own[E]] * 3, abs=1e-5)
    none, zero, five, seven, *whole = (output.top_logprobs for output in outputs)
    assert (none, zero) == (None, [{}] * 3)
    assert five == [pytest.approx(own, abs=1e-5)] * 3
    assert list(seven[0]) == [A, B, C, D, E, 0, 1], "likeliest first, and ties to the lowest id"
    assert [len(top) for tops in whole for top in tops] == [300] * 6


def test_prompt_log_probabilities_are_those_of_generating_each_token(
    tiny_llama, start, accelerator, runs_ahead
):
    settings = {"accelerator": accelerator, "batch_invariant": True}
    prompt = [(7 * index) % 256 for index in range(150)]
    whole = start(tiny_llama, **settings)
    scoring = SamplingParams(max_tokens=2, prompt_logprobs=2, n=2, ignore_eos=True)
    [result] = whole.generate(prompt, scoring)
    assert len(result.prompt_logprobs) == len(prompt) and result.prompt_logprobs[0] is None
    for length in (1, 16, 128, 129, 149):
        [step] = whole.generate(prompt[:length], SamplingParams(max_tokens=1, logprobs=-1))
        [top] = step.outputs[0].top_logprobs
        wanted = [prompt[length], *list(top)[:2]]
        assert result.prompt_logprobs[length] == {token: top[token] for token in wanted}
    assert whole.generate([5], scoring)[0].prompt_logprobs == [None]

    # The first request needs its next page while the second is half read.
    small = {"kv_cache_tokens": 256, "max_num_batched_tokens": 7, "async_scheduling": runs_ahead}
    llm = start(tiny_llama, **settings | small)
    page = 256 // llm.stats()["total_pages"]
    rest = 256 - -(-len(prompt) // page) * page
    older = SamplingParams(max_tokens=12, ignore_eos=True)
    _, squeezed = llm.generate([[1] * (rest - 4), prompt], [older, scoring])
    assert llm.stats()["preemptions"] > 0
    assert squeezed.prompt_logprobs == result.prompt_logprobs
