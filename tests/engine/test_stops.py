"""Where an output ends, and what its text is, streamed and whole."""

import json

import pytest

from deepinfer_core import SamplingParams
from tests.support.checkpoints import END, SECOND_END


@pytest.fixture
def say(scripted, start, runs_ahead):
    """Return a function that gives a scripted model's output, having checked its stream."""

    def say(script, **params):
        llm = start(scripted(script), async_scheduling=runs_ahead)
        params = SamplingParams(temperature=0, **params)
        [output] = llm.generate("?", params)[0].outputs
        deltas = list(llm.stream("?", params))
        assert "".join(delta.text for delta in deltas) == output.text
        assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
        assert [d.finish_reason for d in deltas] == [None] * (len(deltas) - 1) + [
            output.finish_reason
        ]
        assert len(output.token_logprobs) == len(output.token_ids)
        return output.text, len(output.token_ids), output.finish_reason

    return say


@pytest.mark.parametrize(
    ("script", "params", "expected"),
    [
        ("ab", {}, ("ab", 3, "stop")),
        ("ab", {"max_tokens": 1}, ("a", 1, "length")),
        ("ab", {"max_tokens": 3}, ("ab", 3, "stop")),
        (["a", END, "b"], {"ignore_eos": True, "max_tokens": 3}, ("ab", 3, "length")),
        ("abc", {"stop_token_ids": [ord("b")]}, ("a", 2, "stop")),
        ("abc", {"stop_token_ids": [ord("b")], "ignore_eos": True}, ("a", 2, "stop")),
        (["go", " EN", "D", "!"], {"stop": "END!"}, ("go ", 4, "stop")),
        (["go", " EN", "D", "!"], {"stop": "END!", "max_tokens": 3}, ("go END", 3, "length")),
        (["go", " EN", "D"], {"stop": "END!"}, ("go END", 4, "stop")),
        (["a;b", "c"], {"stop": ";", "max_tokens": 1}, ("a", 1, "stop")),
        (["abcd"], {"stop": ["cd", "bc"]}, ("a", 1, "stop")),
        ("aaab", {"stop": "aab"}, ("a", 4, "stop")),
        ("ab", {"stop": "?a"}, ("ab", 3, "stop")),
        ("a;b;c", {"stop": ";", "min_tokens": 3}, ("a;b", 4, "stop")),
        ("a終b".encode(), {"stop": "終"}, ("a", 4, "stop")),
        ("눈🦊é".encode(), {}, ("눈🦊é", 10, "stop")),
        ("a🦊".encode(), {"max_tokens": 3}, ("a\ufffd", 3, "length")),
    ],
)
def test_an_output_ends_where_it_should(say, script, params, expected):
    assert say(script, **params) == expected


def test_min_tokens_holds_back_every_end_token(scripted, start, runs_ahead, accelerator):
    model = scripted(logits={END: 3, ord("."): 2, ord("a"): 1})
    llm = start(model, accelerator=accelerator, async_scheduling=runs_ahead)
    params = [SamplingParams(temperature=0, min_tokens=m, stop_token_ids=[46]) for m in (0, 1, 3)]
    outputs = [result.outputs[0].token_ids for result in llm.generate(["?"] * 3, params)]
    assert outputs == [[END], [97, END], [97, 97, 97, END]]


def test_the_generation_config_supplies_end_tokens_and_nothing_else(scripted, start):
    model = scripted(["a", "b", SECOND_END, "c"])
    config = {"eos_token_id": [END, SECOND_END], "max_new_tokens": 1, "suppress_tokens": [97]}
    (model / "generation_config.json").write_text(json.dumps(config))
    assert start(model).generate("?")[0].outputs[0].token_ids == [97, 98, SECOND_END]


@pytest.mark.parametrize("params", [{}, {"max_tokens": 10**30, "min_tokens": 10**30}])
def test_an_output_ends_at_the_context_limit(scripted, start, runs_ahead, params):
    llm = start(scripted("a" * 40), max_model_len=17, async_scheduling=runs_ahead)
    for result in llm.generate(["?", "?" * 16], SamplingParams(**params)):
        assert len(result.prompt_token_ids + result.outputs[0].token_ids) == 17
        assert result.outputs[0].finish_reason == "length"
