"""Steps that read prompts, on the CPU platform whose graphs are as strict as a GPU's."""

import random
from unittest.mock import patch

import pytest

from deepinfer_core import SamplingParams
from deepinfer_core.engine.graphs import MAX_PADDED_PROMPTS, padded_prompts


@pytest.fixture
def run(tiny_llama, start, install_plugin):
    """Return the results of some requests, and how many steps ran outside `Graphs`."""
    install_plugin("replaying", "tests.support.graphs")

    def run(prompts, params, **settings):
        limits = {"max_num_seqs": 3, "max_num_batched_tokens": 40, "max_model_len": 128}
        llm = start(tiny_llama, accelerator="replaying", batch_invariant=True, **limits | settings)
        runner = llm.engine._runner
        with patch.object(runner, "_run_eagerly", wraps=runner._run_eagerly) as spy:
            return llm.generate(prompts, params), spy.call_count, runner.graphs

    return run


def test_one_graph_reads_other_prompts_in_each_replay(run):
    rng = random.Random(0)
    lengths = 100, 3, 17, 1, 45, 9, 30, 2, 12
    prompts = [rng.choices(range(256), k=length) for length in lengths]
    prompts.append(prompts[4][:40])  # A prefix hit.
    params = [SamplingParams(max_tokens=1 + seed % 4, seed=seed) for seed in range(len(prompts))]

    expected, eager_steps, _ = run(prompts, params, enforce_eager=True)
    results, outside, graphs = run(prompts, params)
    assert results == expected and results[-1].num_cached_tokens
    assert eager_steps > 10 and outside == 0
    captured = {key[1] for key, graph in graphs._graphs.items() if graph and key[0] == "prompts"}
    assert captured == {32, 40}


def test_a_step_that_scores_its_prompt_runs_directly(run):
    prompts, params = [[1, 2, 3]], SamplingParams(max_tokens=1, seed=0, prompt_logprobs=1)
    results, outside, _ = run(prompts, params)
    assert outside == 1 and results == run(prompts, params, enforce_eager=True)[0]


def test_few_sizes_serve_with_little_padding():
    sizes = {tokens: padded_prompts(tokens, 5000) for tokens in range(1, 5001)}
    assert sizes.pop(5000) == 5000
    assert {tokens for tokens, size in sizes.items() if size} == {*range(1, MAX_PADDED_PROMPTS + 1)}
    assert all(0 <= size - n < max(32, n / 8) for n, size in sizes.items() if size)
    assert len(set(sizes.values()) - {None}) == 32
