"""In invariant mode a request's tokens and log-probability bits are those that it gets alone."""

import random
from contextlib import contextmanager

import pytest
import torch

from deepinfer_core import LLM, SamplingParams
from tests.support import SMOLLM2, from_the_hub

# Pages hold 16 tokens on the CPU and 64 on NVIDIA. These lengths cross boundaries of both.
PROMPT_LENGTHS = (139, 60, 1, 128, 75)
SAMPLING = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.3, "logprobs": 3},
    {"n": 2},
    {"min_p": 0.05, "presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": {9: 2.5}},
    {"temperature": 0, "frequency_penalty": 1, "prompt_logprobs": 2},
)


def random_tokens(rng, length):
    return [rng.randrange(256) for _ in range(length)]


def bits(result):
    """Python's floats hold float32 exactly, so equal values are equal bits, and NaN never is."""
    assert result.error is None
    return result.outputs, result.prompt_logprobs


class Trial:
    """A few requests on one model, and the answers that each gets with the engine to itself."""

    def __init__(self, model, *, lengths=PROMPT_LENGTHS, max_tokens=24, **settings):
        self.settings = {
            "model": model,
            "batch_invariant": True,
            "enable_prefix_caching": False,
            "max_model_len": 256,
            "max_num_seqs": 160,
            "kv_cache_tokens": 16_384,
        } | settings
        rng = random.Random(0)
        self.requests = [
            (
                random_tokens(rng, length),
                SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=seed, **sampling),
            )
            for seed, (length, sampling) in enumerate(zip(lengths, SAMPLING, strict=False))
        ]
        with self.engine(async_scheduling=False, enforce_eager=True) as llm:
            self.alone = [bits(llm.generate(*request)[0]) for request in self.requests]

    @contextmanager
    def engine(self, **settings):
        settings = self.settings | settings
        with LLM(**settings) as llm:
            yield llm
            stats = llm.stats()
        assert stats["free_pages"] == stats["total_pages"]
        captures = settings["accelerator"] == "nvidia" and not settings.get("enforce_eager")
        assert (stats["graph_replays"] > 0) == captures

    def among(self, llm, others):
        """Run the requests shuffled among ragged others, and return their answers."""
        rng = random.Random(others)
        requests = self.requests + [
            (
                random_tokens(rng, rng.randint(1, 40)),
                SamplingParams(
                    max_tokens=rng.randint(2, 16),
                    ignore_eos=True,
                    seed=index,
                    temperature=rng.choice([0, 0.5, 1.5]),
                    top_k=rng.choice([0, 0, 5]),
                    presence_penalty=rng.choice([0, 0, 1]),
                ),
            )
            for index in range(others)
        ]
        order = rng.sample(range(len(requests)), len(requests))
        results = llm.generate(*zip(*(requests[index] for index in order), strict=True))
        return [bits(results[order.index(index)]) for index in range(len(self.requests))]


@pytest.fixture(scope="module", params=["tiny_llama", "tiny_moe"])
def trial(request, accelerator):
    return Trial(request.getfixturevalue(request.param), accelerator=accelerator)


@pytest.mark.slow(quick=r"llama-in-step|moe-default")
@pytest.mark.parametrize(
    "settings",
    [{}, {"async_scheduling": False}, {"enforce_eager": True}],
    ids=["default", "in-step", "eager"],
)
def test_batch_mates(trial, settings):
    if "enforce_eager" in settings and trial.settings["accelerator"] == "cpu":
        pytest.skip("the CPU captures no graphs, so this is the default")
    with trial.engine(**settings) as llm:
        assert [bits(llm.generate(*request)[0]) for request in trial.requests] == trial.alone
        for others in (7, 47, 130):
            before = llm.stats()["steps"]
            assert trial.among(llm, others) == trial.alone
            assert llm.stats()["steps"] - before < 32, "they did not run together"


@pytest.mark.slow(quick=r"llama-5-|moe-37")
@pytest.mark.parametrize(("budget", "runs_ahead"), [(5, True), (37, False), (100, True)])
def test_chunk_size(trial, budget, runs_ahead):
    settings = {"max_num_batched_tokens": budget, "max_num_seqs": min(budget, 16)}
    with trial.engine(async_scheduling=runs_ahead, **settings) as llm:
        prompt, params = trial.requests[0]
        assert bits(llm.generate(prompt, params)[0]) == trial.alone[0]
        assert llm.stats()["steps"] == -(-len(prompt) // budget) + params.max_tokens - 1
        assert trial.among(llm, 7) == trial.alone


@pytest.mark.slow(quick=r"llama-True-True|moe-False")
@pytest.mark.parametrize(("runs_ahead", "caches"), [(True, False), (False, False), (True, True)])
def test_preemption(trial, runs_ahead, caches):
    settings = {"async_scheduling": runs_ahead, "enable_prefix_caching": caches}
    with trial.engine(kv_cache_tokens=256, **settings) as llm:
        # Two of these fill the cache before they have drawn a token, and both go on to need more.
        prompt, params = trial.requests[3]
        results = llm.generate([prompt[::-1], prompt], params)
        assert llm.stats()["preemptions"] > 0
        assert bits(results[1]) == trial.alone[3]
        assert trial.among(llm, 7) == trial.alone


def test_prefix_hits(trial):
    (prompt, params), answer = trial.requests[0], trial.alone[0]
    with trial.engine(enable_prefix_caching=True) as llm:
        for length in (64, 128):
            # What is found was computed in a prompt that went on differently.
            llm.generate([*prompt[:length], 299], SamplingParams(max_tokens=1))
            [result] = llm.generate(prompt, params)
            assert result.num_cached_tokens == length
            assert bits(result) == answer
        assert trial.among(llm, 47) == trial.alone


def test_a_hit_on_what_was_decoded_equals_reading_it_as_a_prompt(trial):
    prompt, params = trial.requests[1]
    second_turn = prompt + trial.alone[1][0][0].token_ids
    with trial.engine(enable_prefix_caching=True) as llm:
        llm.generate(prompt, params)
        [warm] = llm.generate(second_turn, params)
        # A request that scores its prompt takes no hit.
        [cold] = llm.generate(second_turn, params.model_copy(update={"prompt_logprobs": 0}))
    assert warm.num_cached_tokens > len(prompt)
    assert cold.num_cached_tokens == 0
    assert warm.outputs == cold.outputs
    scored = zip(cold.prompt_logprobs[len(prompt) :], second_turn[len(prompt) :], strict=True)
    assert [scores[token] for scores, token in scored] == trial.alone[1][0][0].token_logprobs


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_moe"])
def test_bfloat16_on_the_cpu(model, request):
    trial = Trial(request.getfixturevalue(model), accelerator="cpu", dtype="bfloat16")
    with trial.engine(max_num_batched_tokens=200) as llm:
        assert trial.among(llm, 47) == trial.alone


@pytest.fixture
def set_threads():
    threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(threads)


def test_a_trained_model_whatever_the_thread_count(set_threads):
    """Its rows, unlike a tiny model's, are wide enough for PyTorch to split among threads."""
    model = from_the_hub(SMOLLM2)
    set_threads(1)
    trial = Trial(model, lengths=(21, 9), max_tokens=4, accelerator="cpu", kv_cache_tokens=1024)
    set_threads(3)
    with trial.engine(max_num_seqs=8, max_num_batched_tokens=19) as llm:
        assert trial.among(llm, 2) == trial.alone
    assert torch.get_num_threads() == 3


def test_the_comparison_can_tell_ordinary_mode_apart(tiny_moe):
    trial = Trial(
        tiny_moe, accelerator="cpu", batch_invariant=False, backends={"gemm": "reference"}
    )
    with trial.engine(max_num_seqs=16, max_num_batched_tokens=37) as llm:
        assert trial.among(llm, 7) != trial.alone
