import functools
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepinfer_core.api import RequestError, StartupError
from deepinfer_core.text import Encoder, Tokenizer, load_chat_format, messages
from deepinfer_models.plugin import deepinfer_chat_notation
from deepinfer_models.section_notation import DeepSeekV31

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


def find_notation(source):
    offers = [offer for offer in deepinfer_chat_notation(source) if not offer.unsupported]
    return max(offers, key=lambda offer: offer.priority).build() if offers else None


def said(role, content="", **fields):
    return {"role": role, "content": content, **fields}


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory, byte_tokenizer):
    def load(template, tokenizer=byte_tokenizer):
        folder = tmp_path_factory.mktemp("template")
        (folder / "chat_template.jinja").write_text(template)
        return load_chat_format(folder, tokenizer, find_notation)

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


def each_message(body, condition="true", end=""):
    loop = "{% for m in messages %}{% if " + condition + " %}[{{ m.role }}:"
    return loop + body + "]{% endif %}{% endfor %}" + end


CONTENT = "{{ m.content }}"
PLAIN = each_message(CONTENT)
KNOWN_ROLES = each_message(CONTENT, "m.role != 'system' or loop.first")
CALLS = "{% for c in m.tool_calls %}"
CALL = CALLS + "{% set f = c.function %}{{ f.name }}"
SWITCH = each_message(CONTENT, end="{{ '</think>' if enable_thinking is false }}")
ALWAYS_THINKS = each_message(CONTENT, end="<think>\n")
ADD = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
LOOP = [*user("Q"), said("assistant", tool_calls=[ADD]), said("tool", "R", tool_call_id="call_1")]
THOUGHT = [*user("Q"), said("assistant", "A", reasoning="hm"), said("tool", "R")]


@pytest.mark.parametrize(
    ("template", "conversation", "expected"),
    [
        (KNOWN_ROLES, [said("developer", "D"), *user("Q")], "[system:D][user:Q]"),
        (PLAIN + "{{ '' if 'developer' }}", [said("developer", "D")], "[developer:D]"),
        (
            KNOWN_ROLES,
            [said("system", "S"), said("developer", "D"), *user("Q")],
            "[system:S\n\nD][user:Q]",
        ),
        (
            each_message(CONTENT, "m.role != 'system'"),
            [said("system", "S"), *user("Q")],
            "[user:S\n\nQ]",
        ),
        (each_message("{{ m.content[0].text }}"), user("Q"), "[user:Q]"),
        (each_message("{{ m.name }}" + CONTENT), [said("user", "Q", name="N")], "[user:NQ]"),
        (PLAIN, [said("user", "Q", name="Ada")], "[user:Ada: Q]"),
        (
            PLAIN,
            [said("user", "Q", name="user"), said("assistant", "A", name="agent", weight=1)],
            "[user:Q][assistant:A]",
        ),
        (
            PLAIN,
            [said("assistant", "A", name="writer"), said("assistant", "B", name="critic")],
            "[assistant:writer: A][assistant:critic: B]",
        ),
        (PLAIN, [said("assistant", None, refusal="No")], "[assistant:No]"),
        (PLAIN, [said("assistant", [{"type": "refusal", "refusal": "No"}])], "[assistant:No]"),
        (
            PLAIN,
            [said("tool", [{"type": "text", "text": "R", "cache_control": {"a": 1}}], name="add")],
            "[tool:R]",
        ),
        (PLAIN, [said("assistant", "A", id="1", tool_calls=[], audio=None)], "[assistant:A]"),
        *(
            (
                each_message("{{ m." + key + " }}" + CONTENT),
                THOUGHT,
                "[user:Q][assistant:hmA][tool:R]",
            )
            for key in ("reasoning", "reasoning_content", "thinking")
        ),
        (
            each_message("{{ m.reasoning }}" + CONTENT),
            [said("assistant", reasoning_content="hm")],
            "[assistant:hm]",
        ),
        (
            each_message(
                "{{ m.content if not m.tool_calls }}"
                + CALLS
                + "[TOOL_CALLS]{{ c.function.name }}{{ c.function.arguments.x }}{% endfor %}"
            ),
            [*user("Q"), said("assistant", "So.", tool_calls=[ADD, ADD])],
            "[user:Q][assistant:So.[TOOL_CALLS]add1[TOOL_CALLS]add1]",
        ),
        (
            "{{ '' if 'thinking' }}{# [THINK] #}" + PLAIN,
            THOUGHT,
            "[user:Q][assistant:[THINK]\nhm\n[/THINK]\n\nA][tool:R]",
        ),
        (SWITCH, THOUGHT, "[user:Q][assistant:<think>\nhm\n</think>\n\nA][tool:R]"),
        (PLAIN, THOUGHT[:2] + user("R"), "[user:Q][assistant:A][user:R]"),
        (
            each_message(
                CONTENT + CALLS + "{{ c.function.name + c.function.arguments }}{% endfor %}"
            ),
            LOOP,
            '[user:Q][assistant:add{"x": 1}][tool:R]',
        ),
        (
            each_message(CONTENT + CALL + "{{ f.arguments if f.arguments is string }}{% endfor %}"),
            LOOP,
            '[user:Q][assistant:add{"x": 1}][tool:R]',
        ),
        (
            "{# <|tool_call|> #}" + PLAIN,
            LOOP,
            '[user:Q][assistant:<|tool_call|>[{"name": "add", "arguments": {"x": 1}}]][tool:R]',
        ),
    ],
)
def test_all_of_a_message_reaches_the_prompt(chat_of, shown, template, conversation, expected):
    chat = chat_of(template)
    assert shown(chat.encode(conversation)) == shown(chat.encode(conversation)) == expected


def test_kimi_gets_calls_and_results_under_its_own_ids(chat_of, shown):
    ids = CALLS + "{{ c.id }},{{ c.function.arguments }}{% endfor %}{{ m.tool_call_id }}"
    chat = chat_of("{# <|tool_calls_section_begin|> #}" + each_message(CONTENT + ids))
    both = said("assistant", tool_calls=[ADD, ADD | {"id": "b"}])
    results = [said("tool", tool_call_id=each) for each in ("b", "call_1")]
    prompt = shown(chat.encode([*LOOP, both, *results]))
    assert re.findall(r"functions\.add:(\d)", prompt) == list("001221")
    assert "call_1" not in prompt


def test_deepseek_gets_its_tools_in_the_system_message_and_calls_with_null_content(chat_of, shown):
    calls = CALLS + "{{ opener + c.function.name + c.function.arguments }}{% endfor %}"
    opener = DeepSeekV31.call_openers[0]
    body = f"{{% if m.content is none %}}{calls}{{% else %}}{CONTENT}{{% endif %}}"
    chat = chat_of(f"{{% set opener = '{opener}' %}}" + each_message(body))
    tools = [{"type": "function", "function": {"name": "add", "description": "<|end|>"}}]
    conversation = [said("system", "S"), *user("Q"), said("assistant", "A", tool_calls=[ADD])]
    prompt = shown(chat.encode(conversation, tools=tools))
    assert "S\n\n## Tools\n" in prompt and "### add\nDescription: <|end|>\n" in prompt
    assert f'A{opener}add{{"x": 1}}' in prompt
    assert "### add" in shown(chat.encode(user("Q"), tools=tools))


def test_our_call_ids_are_shortened_for_a_template_that_insists(chat_of, shown):
    check = "{{ raise_exception('no') if c.id | length != 9 else c.id }}"
    body = CONTENT + CALL + "{{ f.arguments.x }}" + check + "{% endfor %}{{ m.tool_call_id }}"
    text = shown(chat_of(each_message(body)).encode(LOOP))
    assert text == f"[user:Q][assistant:add1{text[-10:-1]}][tool:R{text[-10:-1]}]"


def test_a_template_that_writes_only_names_serves_only_calls_without_arguments(chat_of):
    chat = chat_of(each_message(CONTENT + CALL + "{% endfor %}"))
    chat.encode(calling("{}"))
    with pytest.raises(RequestError, match=r"the arguments of messages\[0\].tool_calls\[0\]"):
        chat.encode(calling('{"x": 1}'))


@pytest.mark.parametrize(
    ("template", "request_", "cause"),
    [
        (KNOWN_ROLES, {"messages": [*user("Q"), said("system", "S")]}, r"\[1\] \(role system"),
        (each_message(CONTENT, "m.role != 'tool'"), {"messages": LOOP[::2]}, "role tool"),
        (PLAIN, {"messages": LOOP}, r"messages\[1\].tool_calls\[0\]"),
        (PLAIN, {"messages": THOUGHT}, r"messages\[1\].reasoning"),
        (PLAIN, {"messages": [said("user", "Q", name=["Ada"])]}, r"messages\[0\].name"),
        (PLAIN, {"messages": [said("assistant", audio={"id": "1"})]}, r"messages\[0\].audio"),
        (PLAIN, {"messages": [said("user", "Q", reasoning="hm")]}, "only an assistant"),
        (PLAIN, {"messages": user([{"type": "text", "text": "Q", "lang": "x"}])}, "'lang'"),
        ("{# tools #}" + PLAIN, {"tools": TOOLS}, "no place for tools"),
        ("{{ tools if messages[0].role == 'system' }}" + PLAIN, {"tools": TOOLS}, "for tools"),
        (SWITCH, {"options": {"enable_thinkng": False}}, "did you mean 'enable_thinking'"),
        (PLAIN, {"options": {"enable_thinking": True}}, "has no reasoning"),
        (ALWAYS_THINKS, {"options": {"enable_thinking": False}}, "cannot turn reasoning off"),
        (ALWAYS_THINKS, {"options": {"reasoning_effort": "none"}}, "cannot turn reasoning off"),
        (PLAIN, {"options": {"continue_final_message": True}}, "needs an assistant"),
    ],
)
def test_what_a_template_would_drop_is_refused_by_name(chat_of, template, request_, cause):
    chat = chat_of(template)
    chat.encode(user("Q"))
    for _ in range(2):
        with pytest.raises(RequestError, match=cause):
            chat.encode(**{"messages": user("Q")} | request_)


@pytest.mark.parametrize(
    ("template", "options", "start"),
    [
        (PLAIN, {"enable_thinking": False, "reasoning_effort": "high"}, "answer"),
        (SWITCH, {}, "either"),
        (SWITCH, {"reasoning_effort": "low"}, "either"),
        (SWITCH, {"reasoning_effort": "none"}, "answer"),
        (SWITCH, {"thinking": False}, "answer"),
        (ALWAYS_THINKS, {"enable_thinking": True}, "reasoning"),
    ],
)
def test_the_prompt_says_where_its_reply_starts(chat_of, template, options, start):
    assert chat_of(template).encode(user("<think>"), options=options).reply.start == start


@pytest.mark.parametrize(("begun", "start"), [("It is ", "answer"), ("<think>So", "reasoning")])
def test_a_final_message_can_be_continued(chat_of, shown, begun, start):
    chat = chat_of(each_message("{{ m.content | trim }}", end="{# <think> #}[assistant:"))
    conversation = [*user("Q"), said("assistant", begun)]
    prompt = chat.encode(conversation, options={"continue_final_message": True})
    assert shown(prompt) == f"[user:Q][assistant:{begun}"
    assert (prompt.reply.start, prompt.reply.continues) == (start, True)


@pytest.fixture(scope="module")
def encoder(chat, byte_tokenizer):
    return Encoder(byte_tokenizer, chat, 200_000)


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named, names)]}}


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, ("ab", False, False, True)),
        ({"tool_choice": "none"}, ("", False, False, True)),
        ({"tool_choice": "required"}, ("ab", True, True, True)),
        ({"tool_choice": named("b")}, ("b", True, True, False)),
        ({"tool_choice": allowed("auto", "a")}, ("a", True, False, True)),
        ({"tool_choice": allowed("required", "b", "a")}, ("ab", True, True, True)),
        ({"parallel_tool_calls": False}, ("ab", True, False, False)),
        ({"tools": [{"name": "c", "strict": True}]}, ("c", True, False, True)),
        ({"tools": [], "parallel_tool_calls": False}, ("", False, False, True)),
    ],
)
def test_the_prompt_says_what_its_reply_may_call(encoder, shown, how, expected):
    prompt = encoder.encode_chat(user("Q"), **{"tools": [named("a"), named("b")]} | how)
    reply, names = prompt.reply, "".join(tool.name for tool in prompt.reply.tools)
    assert (names, reply.enforced, reply.required, reply.parallel) == expected
    assert ("Answer in" in shown(prompt)) == bool(names)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ({"tools": ["add"]}, "tools must be"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "'custom'"),
        ({"tools": [{"name": "a", "parameters": "{}"}]}, "parameters must be"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": named("ad")}, "did you mean 'add'"),
        ({"tool_choice": "required", "tools": None}, "no tools"),
    ],
)
def test_bad_tools_are_refused(encoder, how, cause):
    with pytest.raises(RequestError, match=cause):
        encoder.encode_chat(user("Q"), **{"tools": TOOLS} | how)


def test_text_that_cannot_fit_is_refused_before_it_is_tokenised_whole(encoder, monkeypatch):
    from deepinfer_core.text import encoder as module

    lengths, encode = [], module.encode_with
    monkeypatch.setattr(Tokenizer, "encode", None)
    monkeypatch.setattr(
        module,
        "encode_with",
        lambda *args, **how: lengths.append(len(args[1])) or encode(*args, **how),
    )
    for call, given_ in [
        (encoder.encode, "x" * 30_000_000),
        (encoder.encode, "x " * 1_000_000),
        (encoder.encode_chat, user("x" * 30_000_000)),
        (encoder.encode_chat, user("x " * 10_000) * 100),
        (encoder.encode_chat, user("") * 200_001),
    ]:
        lengths.clear()
        with pytest.raises(RequestError, match="cannot fit in max_model_len"):
            call(given_)
        assert sum(lengths) < 300_000


def test_long_text_that_just_fits_is_not_refused(byte_tokenizer):
    assert len(Encoder(byte_tokenizer, None, 70_000).encode("go" * 69_999).token_ids) == 69_999


def test_threads_and_other_processes_get_the_same_prompts(encoder):
    def encode(number, encoder=encoder):
        return encoder.encode_chat(user("<|end|>") * number, tools=TOOLS)

    copied = pickle.loads(pickle.dumps(encoder))
    with ThreadPoolExecutor(4) as threads:
        prompts = list(threads.map(encode, range(1, 40), [copied] * 40))
    assert pickle.loads(pickle.dumps(prompts)) == list(map(encode, range(1, 40)))
