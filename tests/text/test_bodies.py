"""OpenAI's bodies: every field of its client's request types, offsets, and the size of a reply."""

import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import chat, completion_create_params

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Output, RequestError, Result
from deepinfer_core.api.openai import CHAT, COMPLETIONS, RequestParser, Responder, TextOffsets
from deepinfer_core.engine import input_processor
from deepinfer_core.text import Encoder, load_chat_format

PARSER = RequestParser(SamplingParams())
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {CHAT: {"messages": [{"role": "user", "content": "a"}]}, COMPLETIONS: {"prompt": "a"}}

HONOURED = {
    "messages": [{"role": "user", "content": "b"}],
    "prompt": "b",
    "echo": True,
    "logit_bias": {"1": 1},
    "logprobs": True,
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "response_format": {"type": "json_object"},
    "stop": "a",
    "tool_choice": "required",
    "tools": [TOOL],
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "temperature", "top_p"], 0.5),
    **dict.fromkeys(["max_completion_tokens", "max_tokens", "n", "seed"], 2),
}
NO_BEARING = {
    "metadata": {"a": "b"},
    "prediction": {"type": "content", "content": "a"},
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "service_tier": "flex",
    **dict.fromkeys(["model", "prompt_cache_key", "safety_identifier", "user"], "a"),
}
# The server takes the two about streams out of a body, and `top_logprobs` needs `logprobs`.
REFUSED = {
    "audio": {"voice": "a"},
    "best_of": 2,
    "function_call": "auto",
    "functions": [{"name": "f"}],
    "modalities": ["audio"],
    "moderation": {"model": "a"},
    "store": True,
    "stream": True,
    "stream_options": {"include_usage": True},
    "suffix": "a",
    "top_logprobs": 2,
    "verbosity": "low",
    "web_search_options": {},
}
FIELDS = [
    (url, field)
    for url, module in [
        (CHAT, chat.completion_create_params),
        (COMPLETIONS, completion_create_params),
    ]
    for field in module.CompletionCreateParamsStreaming.__annotations__
]


@pytest.mark.parametrize(("url", "field"), FIELDS)
def test_each_field_is_honoured_or_has_no_bearing_or_is_refused_by_name(url, field):
    plain, body = PARSER.parse(url, BODIES[url]), BODIES[url]
    if field in HONOURED:
        assert PARSER.parse(url, body | {field: HONOURED[field]}) != plain
    elif field in NO_BEARING:
        assert PARSER.parse(url, body | {field: NO_BEARING[field]}) == plain
    else:
        with pytest.raises(RequestError, match=rf"^{field} (is not supported|needs)"):
            PARSER.parse(url, body | {field: REFUSED[field]})


MESSAGE_FIELDS = {
    "content": "traced",
    "name": "traced",
    "refusal": "traced",
    "audio": {"id": "traced"},
    "function_call": {"name": "traced", "arguments": "{}"},
    "tool_calls": [CALL | {"function": {"name": "traced"}}],
    "tool_call_id": "traced",
}


@pytest.mark.parametrize("kind", typing.get_args(chat.ChatCompletionMessageParam))
def test_each_field_of_a_message_reaches_the_prompt_or_is_refused_by_name(
    kind, tmp_path, byte_tokenizer
):
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}{% endfor %}"
    chat_format = load_chat_format(tmp_path, byte_tokenizer, template=template)
    hints = typing.get_type_hints(kind)
    [role] = typing.get_args(hints.pop("role"))[:1]
    role = role if isinstance(role, str) else typing.get_args(role)[0]
    for field in hints:
        try:
            message = {"role": role, "content": "", field: MESSAGE_FIELDS[field]}
            prompt = chat_format.encode([message, {"role": "assistant", "name": "another"}])
        except RequestError as error:
            assert f"messages[0].{field}" in str(error) or "the role 'function'" in str(error)
        else:
            assert "traced" in byte_tokenizer.backend.decode(prompt.token_ids)


def test_caching_hints_change_nothing(tmp_path, byte_tokenizer):
    chat_format = load_chat_format(tmp_path, byte_tokenizer, template="{{ messages }}{{ tools }}")
    encoder = Encoder(byte_tokenizer, chat_format, 999)

    def prompt(**hints):
        part = {"type": "text", "text": "a", **hints}
        body = {"messages": [{"role": "user", "content": [part], **hints}], "tools": [TOOL | hints]}
        return PARSER.parse(CHAT, body).encode(encoder)

    hint = {"type": "ephemeral"}
    assert prompt(cache_control=hint, prompt_cache_breakpoint=hint) == prompt()


def echoed_offsets(tokenizer, text):
    request = PARSER.parse(COMPLETIONS, {"prompt": text, "echo": True, "logprobs": 0})
    prompt = request.encode(Encoder(tokenizer, None, 99))
    scores = [None, *({token: 0.0} for token in prompt.token_ids[1:])]
    result = Result(prompt.token_ids, prompt_logprobs=scores, prompt_offsets=prompt.offsets)
    choice = Responder("m", tokenizer.token_bytes).choice(request, result, Output())
    return choice["logprobs"]["text_offset"]


def test_an_echos_offsets_count_what_the_prompt_spells(byte_tokenizer, piece_tokenizer):
    assert echoed_offsets(byte_tokenizer, "a<|end|>é go") == [0, 1, 8, 8, 9, 10]
    assert echoed_offsets(piece_tokenizer, "ab ab</s>b") == [0, 0, 2, 5, 9]


def offsets_of(tokens, texts):
    """`texts` has what each token added to a stream. The whole output must agree."""
    request = PARSER.parse(COMPLETIONS, {"prompt": "a", "logprobs": 0})
    responder, ids, state = Responder("m", tokens.__getitem__), range(len(tokens)), TextOffsets()

    def offsets(text, ids, reason, *state):
        output = Output(0, text, None, [], list(ids), [0.0] * len(ids), finish_reason=reason)
        return responder.choice(request, Result(), output, *state)["logprobs"]["text_offset"]

    streamed = [
        offset
        for i, text in zip(ids, texts, strict=True)
        for offset in offsets(text, [i], "stop" if i == ids[-1] else None, state)
    ]
    assert streamed == offsets("".join(texts), ids, "stop")
    return streamed


@pytest.mark.parametrize(
    ("tokens", "texts", "expected"),
    [
        ([b"go", b" EN", b"D", b"?"], ["go", " ", "", "END?"], [0, 2, 5, 6]),
        ([b"go", b" EN", b"D", b"!"], ["go", " ", "", ""], [0, 2, 3, 3]),
        ([b" ab", b" ab", b""], ["ab", " ab", ""], [0, 2, 5]),
        ([b"\xe7", b"a", b"b"], ["", "\ufffda", "b"], [0, 1, 2]),
    ],
)
def test_an_outputs_offsets_are_right_streamed_or_whole(tokens, texts, expected):
    assert offsets_of(tokens, texts) == expected


@settings(max_examples=100)
@given(st.lists(st.sampled_from([b"a", b"bc", b"\xe7", b"\xb5", b"\x82", b"\xff"]), min_size=1))
def test_each_whole_token_stands_at_its_offset(tokens):
    text = b"".join(tokens).decode(errors="replace")
    offsets = offsets_of(tokens, [""] * (len(tokens) - 1) + [text])
    for token, offset in zip(tokens, offsets, strict=True):
        assert not token.isascii() or text.startswith(token.decode(), offset)


def test_a_reply_that_repeats_the_prompts_scores_is_limited():
    body = {"prompt": [1] * 500, "echo": True, "logprobs": 100, "max_tokens": 1}
    encoder = Encoder(None, None, 999)
    PARSER.parse(COMPLETIONS, body | {"n": 16}).encode(encoder)
    with pytest.raises(RequestError, match=r"160 choices.* 5,000,000 values"):
        PARSER.parse(COMPLETIONS, body | {"n": 160}).encode(encoder)
    with pytest.raises(RequestError, match="at most 20,000,000"):
        PARSER.parse(COMPLETIONS, {"prompt": [1] * 2000, "echo": True, "n": 16_000}).encode(encoder)


def test_log_probabilities_are_limited_before_anything_runs(tiny_llama, monkeypatch):
    def result(**params):
        return llm.generate("a", SamplingParams(ignore_eos=True, **params))[0]

    with LLM(tiny_llama, accelerator="cpu") as llm:
        assert "limit is 5,000,000" in result(logprobs=-1, n=100, max_tokens=200).error
        assert "limit is 5,000,000" in result(logprobs=-1, n=100).error
        assert llm.stats()["steps"] == 0
        monkeypatch.setattr(input_processor, "MAX_LOGPROBS", 50)
        monkeypatch.setattr(input_processor, "MIN_SCORED_TOKENS", 10)
        [output] = result(logprobs=5).outputs
        assert (len(output.token_ids), output.finish_reason) == (10, "length")
