import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepinfer_core.api import Output, RequestError, Result, SamplingParams, Settings
from deepinfer_core.api.openai import CHAT, COMPLETIONS, RequestParser, Responder, requests
from tests.cli.parrot import Parrot

HELLO = [{"role": "user", "content": "é"}]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
SCHEMA = {"type": "array"}


def chat(defaults=None, **fields):
    parser = RequestParser(SamplingParams(**defaults or {}))
    return parser.parse(CHAT, {"messages": HELLO, **fields})


@pytest.fixture
def respond(batch, parrots):
    def run(url, **body):
        done = batch([{"custom_id": "a", "method": "POST", "url": url, "body": body}])
        assert done.status == 0, done.err
        return done.bodies["a"]

    return run


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"stop": "x", "logit_bias": {"7": -100}}, {"stop": ("x",), "logit_bias": {7: -100}}),
        ({"max_completion_tokens": 5.0, "top_k": 2.0}, {"max_tokens": 5, "top_k": 2}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": 2}, {"logprobs": 2}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"json_schema": SCHEMA},
        ),
        ({"stream": False, "seed": None, "user": "u", "best_of": 1, "metadata": {}}, {}),
    ],
)
def test_fields_become_sampling_parameters(fields, expected):
    assert chat(**fields).params == SamplingParams(**expected)


def test_a_body_can_replace_or_lift_a_default():
    defaults = {"regex": "a+", "logprobs": 2, "seed": 1}
    assert chat(defaults, top_k=1).params == SamplingParams(**defaults, top_k=1)
    assert chat(defaults, choice=["b"]).params == SamplingParams(choice=["b"], logprobs=2, seed=1)
    lifted = chat(defaults, response_format={"type": "text"}, logprobs=False)
    assert lifted.params == SamplingParams(seed=1)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"top_p": 1.01}, "top_p: "),
        ({"temperature": float("nan")}, "temperature: "),
        ({"stream": True}, "stream is not supported"),
        ({"best_of": 3}, "best_of is not supported"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"top_logprobs": 2}, "top_logprobs needs"),
        ({"echo": True}, "echo needs a prompt"),
        ({"prompt": "a"}, "prompt does not go with /v1/chat/completions"),
        ({"messages": "hi"}, "messages: Input should be a valid list"),
        ({"messages": []}, "messages is missing or empty"),
        ({"tools": [{"type": "web_search"}]}, "each of tools is"),
        ({"response_format": {"type": "json_schema"}}, "must be a JSON schema"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "only one of"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, expected):
    with pytest.raises(RequestError, match=expected):
        chat(**fields)


@pytest.mark.parametrize("prompt", [None, 7, ["a", "b"], [1, True], [1.0], [[1], [2]]])
def test_a_prompt_is_one_text_or_one_list_of_ids(prompt):
    with pytest.raises(RequestError, match="prompt"):
        RequestParser(SamplingParams()).parse(COMPLETIONS, {"prompt": prompt})


any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "text", "auto"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "function", "schema", "1"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=60)
@given(any_json)
@pytest.mark.parametrize("url", [CHAT, COMPLETIONS])
def test_any_value_in_any_field_is_taken_or_refused(url, value):
    parser = RequestParser(SamplingParams())
    valid = {"messages": HELLO} if url == CHAT else {"prompt": "a"}
    for field in sorted(requests._FIELDS[url]):
        try:
            request = parser.parse(url, valid | {field: value})
        except RequestError as error:
            assert field in str(error) or field == "max_completion_tokens"
        else:
            assert (request.messages is not None) == (url == CHAT)


def test_tools_and_template_options_reach_the_chat_format(respond, parrots):
    respond(CHAT, messages=HELLO, tools=[TOOL], chat_template_kwargs={"thinking": True})
    assert parrots[0].chat == (HELLO, [TOOL], {"thinking": True})


def test_a_chat_response(respond):
    body = respond(CHAT, messages=HELLO, n=2, seed=7, return_token_ids=True)
    ids = list("<é>".encode())
    message = {"role": "assistant", "content": "<é>"}
    assert body["choices"] == [
        {
            "index": i,
            "message": message,
            "logprobs": None,
            "finish_reason": "stop",
            "token_ids": ids,
        }
        for i in range(2)
    ]
    assert (body["object"], body["seed"], body["prompt_token_ids"]) == ("chat.completion", 7, ids)
    usage = body["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (4, 8, 12)


def test_reasoning_and_tool_calls_are_in_the_message():
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    output = Output(reasoning="hm", tool_calls=[call], finish_reason="tool_calls")
    [choice] = Responder("model", Parrot(Settings()).token_bytes).body(
        chat(), Result([1], [output]), "x"
    )["choices"]
    expected = {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [call]}
    assert (choice["message"], choice["finish_reason"]) == (expected, "tool_calls")


def test_chat_logprobs_keep_parts_of_characters_apart(respond):
    body = respond(CHAT, messages=HELLO, logprobs=True, top_logprobs=2)
    part = {"token": "bytes:\\xc3", "logprob": -0.5, "bytes": [0xC3]}
    impossible = {"token": "\x01", "logprob": -9999.0, "bytes": [1]}
    assert body["choices"][0]["logprobs"]["content"][1] == part | {
        "top_logprobs": [part, impossible]
    }


def test_echo_with_minus_infinity_is_strict_json(respond):
    [choice] = respond(COMPLETIONS, prompt="aéb", top_k=2, logprobs=5, echo=True)["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "aébaéb"
    assert logprobs["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b"] * 2
    assert logprobs["text_offset"] == [0, 1, 1, 2, 3, 4, 4, 5]
    assert logprobs["token_logprobs"] == [None, *[-9999.0] * 3, *[-0.5] * 4]
    assert logprobs["top_logprobs"][0] is None
    assert list(logprobs["top_logprobs"][-1].values()) == [-0.5, *[-9999.0] * 4]


def test_echo_without_output_scores_the_prompt(respond):
    body = respond(COMPLETIONS, prompt=[[97, 98]], max_tokens=0, logprobs=0, echo=True)
    [choice] = body["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["a", "b"])
    assert body["usage"]["completion_tokens"] == 0


def test_token_ids_go_in_and_come_out_unchanged(respond):
    body = respond(COMPLETIONS, prompt=[97, 98], prompt_logprobs=0, return_token_ids=True)
    [choice] = body["choices"]
    assert choice["prompt_token_ids"] == choice["token_ids"] == [97, 98]
    assert choice["prompt_logprobs"] == [None, {"98": {"logprob": -9999.0, "decoded_token": "b"}}]
