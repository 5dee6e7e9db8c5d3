"""Constraints in the engine."""

import gc
import json
import re
import weakref
from concurrent.futures import Future
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from deepinfer_bench.studies import validity
from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import (
    ConstraintEngine,
    Notation,
    Output,
    Prompt,
    ReplyFormat,
    SettingsError,
)
from deepinfer_core.engine.request import RequestState
from deepinfer_core.engine.structured_output.constraints import Constraints
from deepinfer_core.text import Markup, Tokenizer
from deepinfer_structured import matcher
from tests.structured import support
from tests.support import SMOLLM2, from_the_hub
from tests.support.checkpoints import END, SECOND_END, write_checkpoint
from tests.support.driving import stream_to_the_end

INTEGERS = {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2}
THINKING = Prompt([0], reply=ReplyFormat("reasoning"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ends")
    return str(write_checkpoint(folder, "LlamaForCausalLM", eos_token_id=[END, SECOND_END]))


@pytest.fixture(scope="module")
def llm(model, accelerator):
    with LLM(model, accelerator=accelerator, batch_invariant=True, kv_cache_tokens=4096) as llm:
        yield llm


def result_of(llm, **params):
    return llm.generate("a", SamplingParams(**{"seed": 0, "max_tokens": 64, **params}))[0]


def finished(llm, **params):
    [output] = result_of(llm, **params).outputs
    assert output.finish_reason == "stop"
    return output


def prefer(text, bias=50):
    return dict.fromkeys(text.encode(), bias)


def test_a_refused_request_is_freed_without_the_garbage_collector(llm):
    broken = [Output(index, token_ids=[ord("b")], token_logprobs=[0.0]) for index in range(2)]
    prompt, results = Prompt([0]), []
    gc.disable()
    try:
        llm.engine.submit(prompt, SamplingParams(regex="a+", n=2, seed=0), resume=broken)
        prompt = weakref.ref(prompt)
        while llm.engine.busy:
            results += [update.result for update in llm.engine.step()]
        assert [result.error for result in results] == ["a resumed output breaks the constraint"]
        assert prompt() is None
    finally:
        gc.enable()


def test_whitespace_is_bounded(llm):
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    text = finished(llm, json_schema=schema, logit_bias=prefer(" \n")).text
    assert json.loads(text) == {"a": None}
    assert len(text) == len('{"a":null}') + 3 * 8


def test_broken_constraints_fail_alone(llm):
    plain = [SamplingParams(seed=seed, max_tokens=6) for seed in (1, 2)]
    unique = {"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 2, "uniqueItems": True}
    broken = [{"json_schema": ""}, {"regex": "(ab"}, {"json_schema": unique}]
    first, *refused, last = llm.generate(
        ["a"] * 5, [plain[0], *(SamplingParams(**one) for one in broken), plain[1]]
    )
    for result, cause in zip(refused, ["empty", "regular expression", "uniqueItems"], strict=True):
        assert cause in result.error
        assert not result.outputs
    assert [first.outputs, last.outputs] == [llm.generate("a", one)[0].outputs for one in plain]


def test_the_worker_has_one_thread_so_that_it_may_fork(llm, compilers):
    finished(llm, regex="a")
    assert {psutil.Process(pid).num_threads() for pid in compilers.process_ids()} == {1}


def test_a_large_bound(llm):
    schema = {"type": "integer", "minimum": 0, "maximum": 9_000_000_000}
    text = finished(llm, json_schema=schema, logit_bias=prefer("9") | prefer("0", 25)).text
    assert text == "9" * 9


@pytest.mark.parametrize("pattern", ["[^а-я]{1,4}", "[α-ω]{3}"])  # noqa: RUF001
def test_classes_beyond_ascii(llm, pattern):
    outputs = result_of(llm, regex=pattern, n=8, logit_bias=prefer("да")).outputs
    assert all(re.fullmatch(pattern, output.text) for output in outputs)
    assert "\ufffd" not in "".join(output.text for output in outputs)
    assert len({output.text for output in outputs}) > 1


def test_every_end_token_waits_for_the_value(llm):
    schema = {"properties": {"s": {"type": "string", "maxLength": 3}}, "required": ["s"]}
    output = finished(llm, json_schema=schema | {"type": "object"}, logit_bias={SECOND_END: 100})
    assert list(json.loads(output.text)) == ["s"]
    assert output.token_ids[-1] == SECOND_END


def test_a_stop_token_is_an_end_and_never_text(llm):
    output = finished(llm, regex="[ab]{3}", stop_token_ids=[ord("a")], logit_bias=prefer("a"))
    assert (output.text, output.token_ids[-1]) == ("bbb", ord("a"))
    assert "no further token" in result_of(llm, regex="ba", stop_token_ids=[ord("a")]).error


def test_a_stop_string_is_refused(llm):
    assert "stop string" in result_of(llm, regex="a,b", stop=",").error


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({}, "a"),
        ({"min_tokens": 3}, "aaa"),
        ({"min_tokens": 9}, "aaaaa"),
        ({"ignore_eos": True}, "aaaaa"),
        ({"ignore_eos": True, "stop_token_ids": [END]}, "a"),
    ],
)
def test_the_end_is_put_off_as_far_as_the_constraint_allows(llm, params, text):
    assert finished(llm, regex="a{1,5}", logit_bias={END: 100}, **params).text == text


def test_no_bias_outweighs_the_mask(llm):
    bias = {ord("a"): -1e30, END: -1e30, SECOND_END: -1e30, ord("b"): 1e30}
    assert finished(llm, regex="aa", logit_bias=bias, temperature=1e-6, top_p=0.1).text == "aa"


def test_output_that_is_cut_short_says_so(llm):
    [output] = result_of(llm, regex="a{9}", max_tokens=4).outputs
    assert (output.text, output.finish_reason) == ("aaaa", "length")


def test_slow_masks_fail_their_own_request(llm, monkeypatch):
    monkeypatch.setattr(matcher, "SECONDS_PER_TOKEN", -1)
    params = [SamplingParams(regex="a{9}"), SamplingParams(max_tokens=9, ignore_eos=True)]
    slow, plain = llm.generate(["a", "a"], params)
    assert "so long for each token" in slow.error
    assert len(plain.outputs[0].token_ids) == 9


def test_the_outputs_of_a_request_share_their_spare_time(llm, monkeypatch):
    """On this clock, each mask and each advance takes 0.1 s."""
    ticks = count(step=0.1)
    clock = SimpleNamespace(perf_counter=ticks.__next__, thread_time=ticks.__next__)
    monkeypatch.setattr(matcher, "time", clock)
    one, many = SamplingParams(regex="aa"), SamplingParams(regex="aa", n=64)
    assert [result.error for result in llm.generate(["a"] * 64, one)] == [None] * 64
    before = next(ticks)
    assert "so long for each token" in llm.generate("a", many)[0].error
    assert next(ticks) - before < 2 * matcher.SHARED_SPARE_SECONDS


def test_one_answer_alone_or_preempted_and_without_async_scheduling(llm, model, accelerator):
    params = [
        SamplingParams(seed=seed, n=2, max_tokens=40, **constraint)
        for seed, constraint in enumerate([{"json_schema": INTEGERS}, {"regex": "[a-zé]{30}"}, {}])
    ]
    prompt = "a" * 60  # Two of these fill the cache and then need more, at either page size.
    alone = [llm.generate(prompt, one)[0].outputs for one in params]
    settings = {"async_scheduling": False, "kv_cache_tokens": 128, "accelerator": accelerator}
    with LLM(model, batch_invariant=True, **settings) as other:
        assert [result.outputs for result in other.generate([prompt] * 3, params)] == alone
        assert other.stats()["preemptions"]


def drive(llm, prompt, params):
    output, deltas = stream_to_the_end(llm, prompt, params)
    assert "".join(delta.reasoning or "" for delta in deltas) == output.reasoning
    return output


@pytest.mark.parametrize("async_scheduling", [True, False])
def test_the_constraint_starts_at_the_token_that_ends_the_reasoning(scripted, async_scheduling):
    folder = scripted(["hm", "</", "think>", END, "</think>", "[", "4", "]"])
    settings = {"async_scheduling": async_scheduling}
    with LLM(str(folder), plugins={"structured": {"engine": "outlines"}}, **settings) as llm:
        greedy = partial(SamplingParams, temperature=0, logit_bias=prefer("!", 1))
        output = drive(llm, THINKING, greedy(json_schema=INTEGERS))
        assert (output.reasoning, output.text) == ("hm</think>!", "[4]")
        assert output.finish_reason == "stop"

        call = '\n<tool_call>{"name":"f"}</tool_call>'
        assert drive(llm, THINKING, greedy(choice=[call])).text == call


class Compiled(ConstraintEngine):
    def compile(self, params):
        future = Future()
        future.set_result(support.compiled(regex=params.regex))
        return future


def follow(folder, prompt, pattern, **params):
    """Return the engine's side of a constraint, and the sequence that it follows."""
    params = SamplingParams(regex=pattern, **params)
    markup = Markup(Tokenizer.load(Path(folder)), Notation(("<t>", "|")))
    inputs = SimpleNamespace(
        markup=markup, no_markup=markup, end_tokens={support.END}, max_length=lambda *_: 99
    )
    request = RequestState(0, prompt, params, inputs, stream=False)
    constraints = Constraints(Compiled(), len(support.SPELLINGS))
    constraints.compile(request)
    assert list(constraints.compiled(idle=True)) == [(request, None)]
    return constraints, request.generations[0].sequence


@pytest.mark.parametrize("committed", range(10))
def test_a_draft_gets_the_masks_of_single_steps_and_is_rolled_back(model, committed):
    prompt, tokens = Prompt([0], reply=ReplyFormat("either")), [*b"<t>hm|\n12", support.END]
    constraints, sequence = follow(model, prompt, "<?[0-9]{1,2}", min_tokens=9)
    expected = []
    for token_id in tokens:
        expected += [*constraints.masks([sequence])]
        assert constraints.advance(sequence, token_id)
    assert len({mask.tobytes() for mask in expected}) == 7

    constraints, sequence = follow(model, prompt, "<?[0-9]{1,2}", min_tokens=9)
    for token_id in tokens[:committed]:
        assert constraints.advance(sequence, token_id)
    for _ in range(2):
        masks = constraints.masks([object(), sequence], [[7], tokens[committed:]])
        assert (masks[:2] == -1).all()
        assert np.array_equal(masks[2:-1], expected[committed:])


@pytest.mark.parametrize("illegal", [ord("z"), support.END, -1, 10**6])
def test_an_illegal_draft_token_is_no_error(model, illegal):
    constraints, sequence = follow(model, Prompt([0]), "[0-9]{6}")
    digits = constraints.masks([sequence])[0]
    for _ in range(5):
        masks = constraints.masks([sequence], [[ord("1"), illegal, ord("2")]])
        assert np.array_equal(masks[:2], [digits, digits])
        assert constraints.advance(sequence, ord("1"))
    assert not constraints.advance(sequence, support.END)
    assert constraints.advance(sequence, ord("1"))
    assert constraints.advance(sequence, support.END)


def test_without_the_plugin_the_refusal_says_how_to_install_it(model):
    with LLM(model, plugins={"enabled": []}) as llm:
        assert 'pip install ".[structured]"' in result_of(llm, regex="a").error


def test_an_unknown_engine_stops_start_up(model):
    with pytest.raises(SettingsError, match=r"plugins\.structured\.engine"):
        LLM(model, plugins={"structured": {"engine": "other"}})


def test_a_trained_model():
    model, tasks = from_the_hub(SMOLLM2), validity.TASKS[:4]
    patient = {"structured": {"compile_timeout": 600}}  # A real vocabulary, on a busy machine.
    with LLM(
        model, accelerator="cpu", dtype="float32", kv_cache_tokens=2048, plugins=patient
    ) as llm:
        counts = validity.run(llm, tasks, samples=2, max_tokens=32)
    assert counts["valid"] >= 4
    assert counts["valid"] + counts["cut short"] == 8
