"""`prompt_logprobs_from`: the end of a prompt is scored, and its beginning may be cached."""

import pytest

from deepinfer_core import SamplingParams

CONTEXT = list(range(100, 170))
ENDINGS = [[1, 2, 3], [4], list(range(10, 50))]


def scoring(start=0, **others):
    fields = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 2} | others
    return SamplingParams(prompt_logprobs_from=start, **fields)


@pytest.mark.parametrize("budget", [7, 256])
@pytest.mark.parametrize("model", ["tiny_llama", "ring"])
def test_endings_share_their_context_and_keep_their_bits(request, start, model, budget):
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": budget, "batch_invariant": True}
    llm = start(request.getfixturevalue(model), **settings)
    prompts = [CONTEXT + ending for ending in ENDINGS]
    tails = llm.generate(prompts, scoring(len(CONTEXT)))
    assert [result.num_cached_tokens for result in tails] == [0, 64, 64]

    wholes = llm.generate(prompts, scoring())
    assert llm.stats()["cached_tokens"] == 128
    for tail, whole in zip(tails, wholes, strict=True):
        assert tail.prompt_logprobs == [None] * len(CONTEXT) + whole.prompt_logprobs[len(CONTEXT) :]
        assert tail.outputs == whole.outputs


@pytest.mark.parametrize("first, cached", [(32, 16), (33, 32), (69, 64), (70, 64), (999, 64)])
def test_a_hit_ends_before_the_token_that_predicts_the_first(tiny_llama, start, first, cached):
    llm = start(tiny_llama, batch_invariant=True)
    [whole] = llm.generate(CONTEXT, scoring())
    [tail] = llm.generate(CONTEXT, scoring(first))
    assert tail.num_cached_tokens == cached
    assert tail.prompt_logprobs[first:] == whole.prompt_logprobs[first:]
    assert not any(tail.prompt_logprobs[:first])


def test_a_prompt_that_is_only_scored_may_fill_the_context(tiny_llama, start):
    [roomy] = start(tiny_llama, batch_invariant=True).generate(CONTEXT[:64], scoring())
    llm = start(tiny_llama, batch_invariant=True, max_model_len=64, kv_cache_tokens=64)
    full, longer, generating = llm.generate(
        [CONTEXT[:64], CONTEXT[:65], CONTEXT[:64]], [scoring(), scoring(), scoring(max_tokens=2)]
    )
    assert (full.prompt_logprobs, full.outputs) == (roomy.prompt_logprobs, roomy.outputs)
    assert "too long" in longer.error and "too long" in generating.error


def test_a_start_without_scoring_is_refused():
    with pytest.raises(ValueError, match="needs prompt_logprobs"):
        SamplingParams(prompt_logprobs_from=3)
