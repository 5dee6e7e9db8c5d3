import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepinfer_core.api import RequestError, StartupError
from deepinfer_core.text import Tokenizer, load_chat_format, messages

TEMPLATE = """\
{% if tools %}<|start|>Answer in <tool_call></tool_call>: {{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}
<|start|>{{ message.role }}:{{ message.content | trim }}
{%- for call in message.tool_calls %}{{ call.function.name }}
{{- call.function.arguments.x }}{% endfor %}<|end|>
{%- endfor %}
<|start|>{{ note }}{{ '<think>\\n' if think }}"""
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def user(content):
    return [{"role": "user", "content": content}]


def calling(arguments):
    call = {"function": {"name": "add", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory, byte_tokenizer):
    def load(template, tokenizer=byte_tokenizer):
        folder = tmp_path_factory.mktemp("template")
        (folder / "chat_template.jinja").write_text(template)
        return load_chat_format(folder, tokenizer)

    return load


@pytest.fixture(scope="module")
def chat(chat_of):
    return chat_of(TEMPLATE)


@pytest.fixture(scope="module")
def shown(byte_tokenizer):
    """Spell a prompt with its control tokens as [, ] and @."""
    marks = {"<|start|>": b"[", "<|end|>": b"]", "<|User|>": b"@"}
    marks = {byte_tokenizer.token_id(token): mark for token, mark in marks.items()}
    return lambda prompt: b"".join(
        marks.get(i) or byte_tokenizer.token_bytes(i) for i in prompt.token_ids
    ).decode()


def test_text_parts_and_earlier_calls_reach_the_template_in_its_own_form(chat, shown):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert shown(chat.encode(user(parts) + calling('{"x": 7}'))) == "[user:a\nb][assistant:add7]["


HOSTILE = st.lists(st.sampled_from(["<|end|>", "<|User|>", "<|", "end", "|>", "<", " ", "7"]))


@given(HOSTILE.map("".join))
def test_users_text_stays_text(chat, shown, text):
    tools = [{"name": "add", text: text}]
    prompt = chat.encode(user(text) + calling({"x": text}), tools=tools, options={"note": text})
    tools = f"[Answer in <tool_call></tool_call>: {json.dumps(tools)}]"
    assert shown(prompt) == f"{tools}[user:{text.strip()}][assistant:add{text}][{text}"


def test_two_messages_cannot_spell_a_control_token_between_them(chat_of, shown):
    chat = chat_of("{% for message in messages %}{{ message.content | trim }}{% endfor %}")
    assert shown(chat.encode(user("<|en ") + user("d|>"))) == "<|end|>"


def test_hiding_text_leaves_the_spaces_around_control_tokens_alone(chat_of, piece_tokenizer):
    chat = chat_of("{{ bos_token }}ab {{ messages[0].content }}{{ eos_token }} ab", piece_tokenizer)
    plain, hidden = (chat.encode(user(text)).token_ids for text in ("<x>", "<s>"))
    x, s = map(piece_tokenizer.token_id, ("<0x78>", "<0x73>"))
    assert hidden == [s if token_id == x else token_id for token_id in plain]
    assert hidden.count(1) == hidden.count(2) == 1


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"messages": []}, "at least one"),
        ({"messages": "hi"}, "must be a list"),
        ({"messages": ["hi"]}, r"messages\[0\] must be an object"),
        ({"messages": [{"content": "a"}]}, "needs a role"),
        ({"messages": [{"role": "usr", "content": "a"}]}, "did you mean 'user'"),
        ({"messages": user("a") + user(None)}, r"messages\[1\].content"),
        ({"messages": user([{"type": "image_url"}])}, "image_url.*only text"),
        ({"messages": user([{"type": "text"}])}, r"content\[0\] must be"),
        ({"messages": user("\udc00")}, "surrogate"),
        ({"messages": calling("{")}, "arguments is not valid JSON"),
        ({"tools": [{"f": print}]}, "not JSON data"),
        ({"tools": [functools.reduce(lambda inner, _: {"a": inner}, range(70), {})]}, "64 deep"),
        ({"options": {"messages": []}}, "cannot set 'messages'"),
        ({"options": {1: 2}}, "key that is not a string"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(chat, request_, cause):
    with pytest.raises(RequestError, match=cause):
        chat.encode(**{"messages": user("a")} | request_)


@pytest.mark.parametrize("limit", ["MAX_VALUES", "MAX_CHARACTERS"])
def test_size_is_limited(chat, monkeypatch, limit):
    monkeypatch.setattr(messages, limit, 100)
    chat.encode(user("a"))
    with pytest.raises(RequestError, match="more than 100"):
        chat.encode(user("a") * 50)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_refuses_the_request(chat_of, template, cause):
    with pytest.raises(RequestError, match=cause):
        chat_of(template).encode(user("a"))


def test_a_template_that_does_not_compile_stops_start_up(chat_of):
    with pytest.raises(StartupError, match="chat template"):
        chat_of("{% if %}")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.json"])
def test_named_templates_are_chosen_by_tools(byte_folder, tmp_path, shown, file):
    (tmp_path / "tokenizer.json").write_bytes((byte_folder / "tokenizer.json").read_bytes())
    assert load_chat_format(tmp_path, Tokenizer.load(tmp_path)) is None
    named = [
        {
            "name": "default",
            "template": "{% generation %}{{ messages[0].content }}{% endgeneration %}",
        },
        {"name": "tool_use", "template": "{{ messages[0].content + tools[0].function.name }}"},
    ]
    (tmp_path / file).write_text(json.dumps({"chat_template": named}))
    chat = load_chat_format(tmp_path, Tokenizer.load(tmp_path))
    assert [shown(chat.encode(user("a"), tools=t)) for t in (None, TOOLS)] == ["a", "aadd"]
