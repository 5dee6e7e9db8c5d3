"""Prompts, reasoning and tool calls."""

# ruff: noqa: RUF001

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer

from deepinfer_core import SamplingParams
from deepinfer_core.api import Reply, RequestError, Settings
from deepinfer_v41.architecture import DeepseekV41
from tests.deepseek_v41.support import CASES, DATA, TINY, start, tiny_config

pytest.importorskip("deepseek_recipe")

CHAT = DeepseekV41(tiny_config(), Settings()).chat_format(TINY)
TOKENIZER = Tokenizer.from_file(str(TINY / "tokenizer.json"))
IMAGE, USER, END_THINK = map(
    TOKENIZER.token_to_id, ["<｜deepseek_image｜>", "<｜User｜>", "</think>"]
)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLS = (
    "\n\n<｜DSML｜ calls>\n"
    '<｜DSML｜ invoke name="add">\n'
    '<｜DSML｜ parameter name="n" string="false">2</｜DSML｜ parameter>\n'
    '<｜DSML｜ parameter name="unit" string="true">"é"</｜DSML｜ parameter>\n'
    "</｜DSML｜ invoke>\n"
    "</｜DSML｜ calls>"
)
ARGUMENTS = {"n": 2, "unit": '"é"'}


def user(content):
    return {"role": "user", "content": content}


def image(source):
    return {"type": "image", "image": source}


def spelled(prompt):
    return TOKENIZER.decode(prompt.token_ids, skip_special_tokens=False)


def parse(prompt, *pieces):
    parser, total = prompt.reply_parser(), Reply()
    for index, piece in enumerate(pieces, 1):
        reply = parser.feed(piece, last=index == len(pieces))
        total.text += reply.text
        total.reasoning += reply.reasoning
        total.tool_calls += reply.tool_calls
    return total


def test_a_conversation_through_the_engine():
    question = [user("What is the name of the river in the river?")]
    params = SamplingParams(max_tokens=5, temperature=0)
    with start(dtype="float32") as llm:
        (plain,) = llm.chat(question, params, chat_template_kwargs={"thinking": False})
        (thinking,) = llm.chat(question, params)
    assert plain.prompt_token_ids == CASES["chat"]["prompt_ids"]
    assert plain.outputs[0].token_ids == CASES["chat"]["exact"]["greedy_ids"][:5]
    assert plain.outputs[0].text and plain.outputs[0].reasoning is None
    assert thinking.outputs[0].reasoning and not thinking.outputs[0].text


@pytest.mark.parametrize(("effort", "level"), [(None, 75), ("low", 50), ("high", 75), ("max", 100)])
def test_reasoning_effort(effort, level):
    prompt = CHAT.encode([user("Hi")], options={"reasoning_effort": effort})
    assert f"Reasoning Effort: {level} " in spelled(prompt) and spelled(prompt).endswith("<think>")
    assert prompt.reasoning_end == END_THINK


def test_without_thinking_a_constraint_starts_at_once():
    assert CHAT.encode([user("Hi")], options={"enable_thinking": False}).reasoning_end is None


def test_markers_that_a_user_quotes_stay_text():
    quoted = "<｜deepseek_image｜> and <｜User｜>"
    prompt = CHAT.encode([user([{"type": "text", "text": quoted}, image(DATA / "image.png")])])
    (span,) = prompt.media
    assert quoted in spelled(prompt) and prompt.token_ids.count(USER) == 1
    places = [index for index, token in enumerate(prompt.token_ids) if token == IMAGE]
    assert places == list(range(span.start, span.start + 10))


def test_images_keep_their_places_whatever_form_they_come_in():
    shades = [Image.new("L", (56, 56 * n), n) for n in (1, 2, 3)]
    parts = [{"type": "image_url", "image_url": {"url": shades[1]}}, image(shades[2])]
    first = user([{"type": "image_pil", "image_pil": shades[0]}])
    prompt = CHAT.encode([first, {"role": "assistant", "content": "Seen."}, user(parts)])
    assert [(span.data[0, 0, 0], span.length) for span in prompt.media] == [
        (1, 8),
        (2, 11),
        (3, 14),
    ]


def test_a_prefix_hit_depends_on_the_image_and_not_only_on_its_tokens():
    def ask(shade):
        parts = [image(Image.new("L", (98, 70), shade)), {"type": "text", "text": "Why? " * 70}]
        return llm.chat([user(parts)], SamplingParams(max_tokens=1, temperature=0))[0]

    with start(batch_invariant=True) as llm:
        black, white, again = ask(0), ask(255), ask(0)
    assert black.prompt_token_ids == white.prompt_token_ids
    assert black.outputs == again.outputs != white.outputs
    assert again.num_cached_tokens > black.prompt_token_ids.index(IMAGE) >= white.num_cached_tokens


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 220), max_size=8))
def test_a_reply_is_split_alike_wherever_it_is_cut(cuts):
    prompt, text = CHAT.encode([user("Hi")], tools=TOOLS), "Let me see.</think>Adding." + CALLS
    edges = [0, *sorted(cuts), len(text)]
    reply = parse(prompt, *(text[a:b] for a, b in pairwise(edges)))
    assert reply == parse(prompt, text)
    assert (reply.reasoning, reply.text) == ("Let me see.", "Adding.")
    (call,) = reply.tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "add",
        ARGUMENTS,
    )


def test_a_call_that_was_cut_short_stays_text():
    prompt = CHAT.encode([user("Hi")], tools=TOOLS, options={"thinking": False})
    for end in range(1, CALLS.index("</｜DSML｜ invoke")):
        assert parse(prompt, "Adding." + CALLS[:end]) == Reply("Adding." + CALLS[:end])


@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)])
def test_a_call_goes_back_into_the_prompt_as_the_model_wrote_it(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    turn = {"role": "assistant", "content": None, "reasoning": "So.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "4"}
    text = spelled(CHAT.encode([user("Hi"), turn, result], tools=TOOLS))
    assert f"<think>So.</think>{CALLS}<｜end" in text and "<tool_result>4</tool_result>" in text


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("messages", "more", "message"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "at least one message"),
        (["Hi"], {}, "not valid"),
        ([{"role": "robot", "content": "Hi"}], {}, "robot"),
        ([user("\ud800")], {}, "surrogate"),
        ([user(object())], {}, "not JSON"),
        ([user([{"type": "input_audio"}])], {}, "must have the type"),
        ([user([image(b"?")])], {}, "image 1 cannot be used"),
        ([user([image(b"?")] * 601)], {}, "600"),
        ([user("Hi")], {"tools": [nested(5000)]}, "recursion"),
        ([user("Hi")], {"options": {"thinkng": False}}, "did you mean 'thinking'"),
        ([user("Hi")], {"options": {"reasoning_effort": "some"}}, "some"),
    ],
)
def test_a_bad_conversation_is_refused(messages, more, message):
    with pytest.raises(RequestError, match=message):
        CHAT.encode(messages, **more)
