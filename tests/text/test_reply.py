import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepinfer_core.text.reply import TaggedReplyParser

CALL = '<tool_call>\n{"name": "add", "arguments": {"é": 1}}\n</tool_call>'


def parse(*pieces, may_think=True, thinking=False, may_call=True):
    parser = TaggedReplyParser(may_think=may_think, thinking=thinking, may_call=may_call, salt=b"")
    replies = [parser.feed(piece, last=i == len(pieces)) for i, piece in enumerate(pieces, 1)]
    return (
        "".join(reply.reasoning for reply in replies),
        "".join(reply.text for reply in replies),
        [call for reply in replies for call in reply.tool_calls],
    )


@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "answer"),
    [
        ("<think>\nhm\n\nso\n</think>\n\nFour.\n", False, "hm\n\nso", "Four.\n"),
        ("hm\n</think>\n\nFour.", True, "hm", "Four."),
        ("<think>\ncut sho</thi", False, "cut sho</thi", ""),
        ("\nWrite <think> first.</think>", False, "", "\nWrite <think> first.</think>"),
        (f"<think>{CALL}</think>", False, CALL, ""),
        ("<thi", False, "", "<thi"),
    ],
)
def test_reasoning_is_split_from_the_answer(text, thinking, reasoning, answer):
    assert parse(text, thinking=thinking) == (reasoning, answer, [])


def test_calls_get_distinct_and_repeatable_ids():
    reply = f"Adding.\n\n{CALL}\n{CALL}"
    _, text, calls = parse(reply)
    assert text == "Adding."
    assert [call["function"]["name"] for call in calls] == ["add", "add"]
    assert json.loads(calls[0]["function"]["arguments"]) == {"é": 1}
    assert calls[0]["id"] != calls[1]["id"]
    assert parse(reply)[2] == calls
    assert parse(reply, may_call=False) == ("", reply, [])


@pytest.mark.parametrize(
    "call",
    [
        CALL[:-3],
        "<tool_call>{</tool_call>\n",
        "<tool_call>[]</tool_call>",
        '<tool_call>{"name": 1}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
        '<tool_call>{"name": "\\ud800"}</tool_call>',
        pytest.param("<tool_call>" + "[" * 100_000 + "</tool_call>", id="deep"),
    ],
)
def test_a_malformed_call_stays_text(call):
    assert parse("So:\n" + call) == ("", "So:\n" + call, [])


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", "\n", "a", " ", "<"]


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    st.lists(st.integers(0, 100)),
    st.fixed_dictionaries(dict.fromkeys(["may_think", "thinking", "may_call"], st.booleans())),
)
def test_the_parts_do_not_depend_on_where_the_text_was_cut(text, cuts, mode):
    cuts.sort()
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(*pieces, **mode) == parse(*text, "", **mode) == parse(text, **mode)
