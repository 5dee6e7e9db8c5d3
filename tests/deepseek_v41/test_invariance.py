"""In invariant mode nothing but the request decides its bits."""

from dataclasses import replace

import pytest
import torch

from deepinfer_core import SamplingParams
from deepinfer_core.api import Prompt
from tests.deepseek_v41.support import (
    CASES,
    OneSequence,
    by_hand,
    generate,
    prompt,
    start,
    start_with_model,
)

PROMPTS = [prompt(name) for name in ("len1", "len2", "len33", "image", "len300", "shared_prefix")]
SAMPLED = SamplingParams(max_tokens=10, seed=5, logprobs=5, ignore_eos=True)
ALONE = {}


def outputs(llm, prompts):
    return [result.outputs for result in generate(llm, prompts, SAMPLED)]


@pytest.fixture(params=["float32", "bfloat16"])
def settings(request, accelerator):
    if (accelerator, request.param) == ("nvidia", "float32"):
        pytest.skip("float32 on a GPU is PyTorch's, which is not invariant")
    return {"accelerator": accelerator, "dtype": request.param, "batch_invariant": True}


@pytest.fixture
def alone(settings):
    key = tuple(settings.values())
    if key not in ALONE:
        plain = {"swa_replay": "off", "enable_prefix_caching": False, "async_scheduling": False}
        with start(**settings, **plain, enforce_eager=True) as llm:
            ALONE[key] = [outputs(llm, [each])[0] for each in PROMPTS]
    return ALONE[key]


@pytest.mark.slow(quick=r"bfloat16")
def test_among_others_under_replay_and_from_hits(settings, alone):
    others = [Prompt([3 + length] * length) for length in range(1, 14)]
    with start(**settings, max_num_seqs=32) as llm:
        assert outputs(llm, others + PROMPTS[::-1])[: len(others) - 1 : -1] == alone
        assert outputs(llm, PROMPTS) == alone
        assert llm.stats()["cached_tokens"] > 400


def poison_rows_as_they_start(model):
    forward, rings = model.forward, [name for name, spec in model.state.items() if not spec.paged]

    def poisoned(batch, **options):
        for row, chunk in zip(batch.rows[batch.num_decodes :], batch.chunks, strict=True):
            for name in rings if chunk.start == 0 else ():
                batch.state[name][row].view(torch.uint8).fill_(255)
        return forward(batch, **options)

    model.forward = poisoned


@pytest.mark.slow
def test_in_odd_chunks_and_preempted(settings, alone):
    # Each of these prompts ends just short of a page of any size, and together they fill the cache.
    fillers = [Prompt([token] * 127) for token in (3, 4, 5)]
    llm, model = start_with_model(**settings, max_num_batched_tokens=131, kv_cache_tokens=384)
    poison_rows_as_they_start(model)
    with llm:
        *_, last = outputs(llm, fillers)
        assert llm.stats()["preemptions"] > 0
        assert outputs(llm, PROMPTS) == alone
    with start(**settings) as llm:
        assert outputs(llm, fillers[-1:]) == [last]


@pytest.mark.slow(quick=r"float32")
def test_a_second_turn_resumes_from_the_first_ones_output(settings):
    first = CASES["len127"]["prompt_ids"][:124]
    with start(**settings) as llm:
        second = Prompt(first + outputs(llm, [Prompt(first)])[0][0].token_ids + [9, 8, 7])
        (resumed,) = generate(llm, [second], SAMPLED)
    assert resumed.num_cached_tokens == 128
    with start(**settings, enable_prefix_caching=False) as llm:
        assert outputs(llm, [second]) == [resumed.outputs]


@pytest.mark.slow(quick=r"float32")
def test_a_hit_at_any_page_boundary(settings):
    llm, model = start_with_model(**settings)
    ids = CASES["len601"]["prompt_ids"][: 4 * model.page_size + 3]
    params = SAMPLED.model_copy(update={"max_tokens": 2})
    with llm:
        (cold,) = generate(llm, [Prompt(ids)], params)
    for boundary in range(model.page_size, len(ids), model.page_size):
        with start(**settings) as llm:
            generate(llm, [Prompt(ids[: boundary + 1])], params)
            (resumed,) = generate(llm, [Prompt(ids)], params)
        assert (resumed.num_cached_tokens, resumed.outputs) == (boundary, cold.outputs)


def test_refused_drafts_leave_no_trace(settings):
    """Windows, pending pairs and global entries, with the refusal at each slot and parity."""
    ids, drafts = CASES["len64"]["prompt_ids"][:54], 7
    with by_hand(**settings, rollback=drafts) as model:
        expected = OneSequence(model).logits(ids)
        sequence = OneSequence(model)
        sequence.logits(ids[:18])
        for accepted in range(drafts + 1):
            start, end = sequence.length, sequence.length + 1 + accepted
            found = sequence.logits(ids[start:end] + [3] * (drafts - accepted), decode=True)
            assert torch.equal(found[: 1 + accepted], expected[start:end])
            sequence.length = end


def test_padding_reaches_no_real_token_even_as_nan(settings):
    ids = CASES["len33"]["prompt_ids"]
    with by_hand(**settings) as model:
        expected = OneSequence(model).logits(ids)
        assert 0 not in ids[1:]
        sequence = OneSequence(model)
        sequence.logits(ids[:1])
        model.embedding.data[0] = torch.nan
        for position in range(1, 5):
            batch = sequence.batch(ids[position : position + 1], decode=True)
            fields = ("token_ids", "positions", "token_rows", "slots", "rows", "seq_lens")
            padded = {
                name: torch.nn.functional.pad(getattr(batch, name), (0, 3)) for name in fields
            }
            padded["query_starts"] = batch.query_starts[[0, 1, 1, 1, 1]]
            hidden = model.forward(replace(batch, **padded, num_decodes=4, num_decode_tokens=4))
            assert torch.equal(model.logits(hidden.final)[0].cpu(), expected[position])
