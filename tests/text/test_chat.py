"""A chat through the engine: each thing that the model writes lands in its own field."""

import json

import pytest

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import RequestError
from deepinfer_core.api.openai import CHAT, RequestParser, Responder
from deepinfer_core.text import ReplyParser, StopStrings
from tests.support.chatting import QUESTION, add_chat, tool
from tests.support.checkpoints import TURN
from tests.support.driving import stream_to_the_end

CALL = ["<tool_call>", '\n{"name": "f", ', '"arguments": {"a": "Question:"}}', "\n", "</tool_call>"]


@pytest.fixture(params=["ordinary", "special"])
def say(request, scripted):
    """Return a function that gives a scripted model's reply, having checked its stream."""

    def say(script, tools=None, **params):
        folder = add_chat(scripted(script, prompt_length=3), tags=request.param)
        params = SamplingParams(temperature=0, **params)
        with LLM(folder, accelerator="cpu", kv_cache_tokens=256) as llm:
            [output] = llm.chat(QUESTION, params, tools=tools)[0].outputs
            prompt = llm.engine.encode_chat(QUESTION, tools=tools)
            streamed, deltas = stream_to_the_end(llm, prompt, params)
        assert streamed == output
        assert "".join(delta.reasoning or "" for delta in deltas) == (output.reasoning or "")
        assert [call for delta in deltas for call in delta.tool_calls] == output.tool_calls
        assert sum(delta.num_reasoning_tokens for delta in deltas) == output.num_reasoning_tokens
        return output

    return say


def test_stop_strings_apply_to_the_answer_alone(say):
    script = ["<think>", "Question:", "\n\n", "hm", "</think>", "\n\n", "Four.", "\n\n", "More"]
    output = say(script, stop=["Question:", "\n\n"])
    assert (output.reasoning, output.text) == ("Question:\n\nhm", "Four.")
    assert (output.finish_reason, output.stop_reason) == ("stop", "\n\n")
    assert (len(output.token_ids), output.num_reasoning_tokens) == (8, 5)


def test_a_stop_string_does_not_cut_a_call(say):
    output = say(["<think>", "hm", "</think>", "So.", "\n", *CALL], [tool()], stop=["\n", "Quest"])
    assert (output.reasoning, output.text, output.finish_reason) == ("hm", "So.", "tool_calls")
    assert json.loads(output.tool_calls[0]["function"]["arguments"]) == {"a": "Question:"}


def test_a_stop_string_is_found_in_text_that_was_held_back(say):
    output = say(["So.", "\n\n", "More"], [tool()], stop="\n\n", max_tokens=2)
    assert (output.text, output.finish_reason) == ("So.", "stop")


@pytest.mark.parametrize(
    ("stop", "text"), [("<|turn|>", "a\n"), ("\n<|turn|>b", "a"), ("<|turn|>c", "a\nb")]
)
def test_a_stop_string_may_spell_a_special_token(say, stop, text):
    output = say(["<think>", "h", "</think>", "a", "\n", TURN, "b"], stop=stop)
    assert (output.text, output.stop_reason) == (text, None if "c" in stop else stop)


TWO_CALLS = ["<think>", "hm", "\n", "</think>", "\n\n", "So.", "\n", *CALL, "\n", *CALL]


@pytest.mark.parametrize(
    ("stop", "drawn", "parts"),
    [
        ("<think>", 1, (None, "", 0)),
        ("</think>", 4, ("hm", "", 0)),
        ("\n</think>\n\n", 4, ("hm", "", 0)),
        ("<tool_call>", 8, ("hm", "So.", 0)),
        ("</tool_call>", 12, ("hm", "So.", 1)),
    ],
)
def test_a_stop_string_may_be_a_tag(say, stop, drawn, parts):
    output = say(TWO_CALLS, [tool()], stop=[stop, ".!"])
    assert (output.reasoning, output.text, len(output.tool_calls)) == parts
    assert (len(output.token_ids), output.stop_reason) == (drawn, stop)
    assert output.finish_reason == ("tool_calls" if output.tool_calls else "stop")


def test_a_tag_that_is_spelled_stops_within_its_token_but_not_before_min_tokens(say):
    output = say(["<thi", "nk>hm</", "think>Four", "."], stop="</think>")
    assert (output.reasoning, output.text, len(output.token_ids)) == ("hm", "", 3)
    assert len(say(TWO_CALLS, [tool()], stop="</tool_call>", min_tokens=13).tool_calls) == 2


def test_a_stop_string_that_runs_past_a_tag_is_refused(scripted):
    with LLM(add_chat(scripted(["a"])), accelerator="cpu") as llm:
        [result] = llm.chat(QUESTION, SamplingParams(stop="</think>Answer"))
    assert "holds the tag </think>" in result.error


def test_a_special_token_that_is_a_stop_string_ends_any_part(say):
    output = say(["<think>", "hm", TURN, "user"], stop="<|turn|>")
    assert (output.reasoning, output.stop_reason, len(output.token_ids)) == ("hm", "<|turn|>", 3)


def test_the_outputs_of_a_request_prepare_their_stop_strings_once(scripted, monkeypatch):
    made, make = [], StopStrings.__init__
    monkeypatch.setattr(StopStrings, "__init__", lambda *args: made.append(1) or make(*args))
    with LLM(scripted("abcd"), accelerator="cpu") as llm:
        [result] = llm.generate("?", SamplingParams(n=3, stop=["bc", "abd"]))
    assert [output.text for output in result.outputs] == ["a"] * 3 and len(made) == 1


def test_a_stop_token_still_closes_its_part(scripted):
    folder = add_chat(scripted(TWO_CALLS, prompt_length=3))
    with LLM(folder, accelerator="cpu") as llm:

        def stopped_by(tag, **more):
            params = SamplingParams(stop_token_ids=llm.get_tokenizer().encode(tag), **more)
            return llm.chat(QUESTION, params, tools=[tool()])[0]

        [output] = stopped_by("</tool_call>").outputs
        assert (output.text, len(output.tool_calls)) == ("So.", 1)
        [output] = stopped_by("</think>").outputs
        assert (output.reasoning, output.num_reasoning_tokens) == ("hm", 4)
        assert "must pass </think>" in stopped_by("</think>", choice=["a"]).error


def test_without_tools_a_call_is_text(say):
    assert say(CALL).text == "".join(CALL)


def test_a_raw_continuation_is_all_text(scripted):
    with LLM(add_chat(scripted(["<think>", "a", "</think>", "b"])), accelerator="cpu") as llm:
        [output] = llm.generate("?")[0].outputs
    assert (output.text, output.reasoning) == ("<think>a</think>b", None)


def test_an_output_that_nobody_watches_is_read_once(scripted, monkeypatch):
    fed, feed = [], ReplyParser.feed
    monkeypatch.setattr(ReplyParser, "feed", lambda *args: fed.append(1) or feed(*args))
    folder = add_chat(scripted(["<think>", "hm", "</think>", *"answer"], prompt_length=3))
    request = RequestParser(SamplingParams()).parse(CHAT, {"messages": QUESTION})
    with LLM(folder, accelerator="cpu") as llm:
        [result] = llm.chat(QUESTION)
        body = Responder("m", llm.engine.token_bytes).body(request, result, "")
    assert body["choices"][0]["message"]["content"] == "answer" and len(fed) == 1
    assert body["usage"]["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_a_forced_call_is_refused_where_it_cannot_be_enforced(scripted):
    with LLM(add_chat(scripted("a")), accelerator="cpu", plugins={"enabled": ["scripted"]}) as llm:
        [result] = llm.chat(QUESTION, tools=[tool(strict=True)])
        assert 'pip install ".[structured]"' in result.error
    with LLM(add_chat(scripted("a"), "think"), accelerator="cpu") as llm:
        assert llm.chat(QUESTION, tools=[tool()])[0].error is None
        with pytest.raises(RequestError, match="how this model writes its tool calls"):
            llm.engine.encode_chat(QUESTION, tools=[tool()], tool_choice="required")


def test_a_plugin_can_bring_a_notation(scripted, install_plugin):
    source = """
from deepinfer_core.api import Call, Notation, Offer, hookimpl

class Shout(Notation):
    call_openers, call_closer = ("!!",), "."

    def read_calls(self, pieces, tools):
        return [Call("".join(pieces).strip("!."), {})]

@hookimpl
def deepinfer_chat_notation(template):
    yield Offer("shout", lambda: Shout(("(", ")")), priority=2)
"""
    install_plugin("shout", "shout_notation", source)
    with LLM(add_chat(scripted("(hm)So!!f.", prompt_length=3)), accelerator="cpu") as llm:
        [output] = llm.chat(QUESTION, tools=[tool()])[0].outputs
    assert (output.reasoning, output.text) == ("hm", "So")
    assert output.tool_calls[0]["function"] == {"name": "f", "arguments": "{}"}
