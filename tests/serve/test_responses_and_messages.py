"""The official clients, against a model that reasons and calls a tool."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from deepinfer_core.api import Output, RequestError, Result
from deepinfer_serve import wire
from deepinfer_serve.apis.messages_request import MessagesRequest
from deepinfer_serve.apis.responses import read_responses
from deepinfer_serve.apis.responses_request import ResponsesRequest
from deepinfer_serve.served import ServedModel
from tests.serve.agent import ARGUMENTS, GREETING, REASONING, RESULT
from tests.serve.servers import CHAT, MESSAGES, MODEL, RESPONSES, events

USER = {"role": "user", "content": "Add"}
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": NUMBERS, "required": ["a", "b"]}
SCHEMA["additionalProperties"] = False
ADD = {"name": "add", "parameters": SCHEMA}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"n":2}'}}
DATA_URL = "data:image/png;base64,AAAA"


class Total(BaseModel):
    total: int


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_tool_loop_and_a_typed_result_through_chat_completions(agent, stream):
    def ask(messages, **more):
        tools = [{"type": "function", "function": ADD | {"strict": True}}]
        ask = {"model": MODEL, "messages": messages, "tools": tools, **more}
        if not stream:
            return client.chat.completions.parse(**ask)
        with client.chat.completions.stream(
            **ask, stream_options={"include_usage": True}
        ) as chunks:
            return chunks.get_final_completion()

    with agent.client() as client:
        first = ask([USER], tool_choice="required")
        [choice] = first.choices
        [call] = choice.message.tool_calls
        assert (choice.message.reasoning, choice.finish_reason) == (REASONING, "tool_calls")
        assert (call.function.name, call.function.parsed_arguments) == ("add", ARGUMENTS)
        assert first.usage.completion_tokens_details.reasoning_tokens == 4
        result = {"role": "tool", "tool_call_id": call.id, "content": "5"}
        second = ask([USER, choice.message, result], response_format=Total)
    assert second.choices[0].message.parsed == Total(**RESULT)


@both_ways
def test_a_tool_loop_and_a_typed_result_through_responses(agent, stream):
    def ask(items, **more):
        tools = [{"type": "function", "strict": True, **ADD}]
        ask = {"model": MODEL, "input": items, "tools": tools, **more}
        if not stream:
            return client.responses.parse(**ask)
        with client.responses.stream(**ask) as received:
            return received.get_final_response()

    with agent.client() as client:
        first = ask([USER], tool_choice={"type": "function", "name": "add"})
        reasoning, call = first.output
        assert (reasoning.content[0].text, first.status) == (REASONING, "completed")
        assert (call.name, json.loads(call.arguments)) == ("add", ARGUMENTS)
        assert first.usage.output_tokens_details.reasoning_tokens == 4
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "5"}
        second = ask([USER, *first.output, result], text_format=Total)
    assert second.output_parsed == Total(**RESULT)
    assert 0 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens


@both_ways
def test_a_tool_loop_and_a_typed_result_through_messages(agent, stream):
    def ask(messages, **more):
        tools = [{"name": "add", "input_schema": SCHEMA, "strict": True}]
        ask = {"model": MODEL, "messages": messages, "tools": tools, **more}
        tokens = client.messages.count_tokens(**ask).input_tokens
        if stream:
            with client.messages.stream(**ask, max_tokens=99) as received:
                reply = received.get_final_message()
        else:
            reply = client.messages.parse(**ask, max_tokens=99)
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == tokens
        return reply

    with agent.anthropic() as client:
        first = ask([USER], tool_choice={"type": "any"})
        thinking, call = first.content
        assert (thinking.thinking, first.stop_reason) == (REASONING, "tool_use")
        assert (call.name, call.input) == ("add", ARGUMENTS)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "5"}
        history = [USER, {"role": "assistant", "content": first.content}]
        second = ask([*history, {"role": "user", "content": [result]}], output_format=Total)
    assert (second.parsed_output, second.stop_reason) == (Total(**RESULT), "end_turn")
    assert second.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("tools", [[], [{"type": "function", "strict": False, **ADD}]])
@pytest.mark.parametrize("limit", [2, 99])
def test_each_response_and_event_is_valid_under_openais_types(agent, tools, limit):
    body = {"input": "Add", "tools": tools, "max_output_tokens": limit}
    whole = Response.model_validate(agent.ask(RESPONSES, body)[1])
    assert whole.status == ("incomplete" if limit == 2 else "completed")
    received = list(events(agent.ask(RESPONSES, body | {"stream": True})[1].splitlines()))
    *_, last = map(TypeAdapter(ResponseStreamEvent).validate_python, received)
    assert [event["sequence_number"] for event in received] == list(range(len(received)))
    assert last.type == f"response.{whole.status}"
    same = {"exclude": {"id"}}
    assert [each.model_dump(**same) for each in last.response.output] == [
        each.model_dump(**same) for each in whole.output
    ]


@both_ways
def test_a_message_says_why_it_ended(agent, stream):
    def ask(messages=(USER,), **more):
        ask = {"model": MODEL, "messages": messages, "max_tokens": 9} | more
        if stream:
            with client.messages.stream(**ask) as received:
                reply = received.get_final_message()
        else:
            reply = anthropic.types.Message.model_validate(agent.ask(MESSAGES, ask)[1])
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    with agent.anthropic() as client:
        assert ask() == (GREETING, "end_turn", None)
        assert ask(max_tokens=1) == ("Hé", "max_tokens", None)
        assert ask(stop_sequences=["x", "; t"]) == ("Hé", "stop_sequence", "; t")
        # The model goes on from this cue, which only a continued message puts last.
        assert ask([USER, {"role": "assistant", "content": "2"}])[0] == json.dumps(RESULT)


@pytest.mark.parametrize(("strict", "count"), [(False, 1), (True, 2)])
def test_a_strict_calls_arguments_stream_as_they_are_written(agent, strict, count):
    body = {"messages": [USER], "max_tokens": 99, "stream": True}
    body["tools"] = [{"name": "add", "input_schema": SCHEMA, "strict": strict}]

    def deltas(kind, **more):
        received = events(agent.ask(MESSAGES, body | more)[1].splitlines())
        return [each["delta"] for each in received if each.get("delta", {}).get("type") == kind]

    pieces = [each["partial_json"] for each in deltas("input_json_delta")]
    assert (len(pieces), json.loads("".join(pieces))) == (count, ARGUMENTS)
    # Cut short, it is either a call's beginning or text.
    cut = [deltas(kind, max_tokens=6) for kind in ("input_json_delta", "text_delta")]
    assert [*map(bool, cut)] == [strict, not strict]


def test_a_thinking_budget_takes_effect(agent):
    body = {
        "messages": [USER],
        "max_tokens": 99,
        "tools": [{"name": "add", "input_schema": SCHEMA}],
    }
    _, reply = agent.ask(MESSAGES, body | {"thinking": {"type": "enabled", "budget_tokens": 1}})
    thinking, call = reply["content"]
    assert (thinking["thinking"], call["input"]) == ("I ", ARGUMENTS)


def test_a_function_in_a_namespace_comes_back_in_it():
    tools = [{"type": "namespace", "name": "maths", "tools": [{"type": "function", **ADD}]}]
    model = ServedModel(MODEL, 9, [])
    call = read_responses(model, {"input": "Add", "tools": tools})
    [tool] = json.loads(call.jobs[0].body)["tools"]
    made = CALL | {"function": CALL["function"] | {"name": tool["function"]["name"]}}
    done = wire.Done.of(Result(outputs=[Output(tool_calls=[made])]))
    [item] = call.whole(model, call.jobs, [done])["output"]
    assert (item["namespace"], item["name"]) == ("maths", "add")
    assert ResponsesRequest.read({"input": [item]}).chat()["messages"][0]["tool_calls"] == [made]


def test_a_custom_tool_gets_free_text():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"}
    patch, text = {"type": "custom", "name": "apply_patch", "format": grammar}, '+ "é"\n'
    model = ServedModel(MODEL, 9, [])
    call = read_responses(model, {"input": "Mend it", "tools": [patch], "stream": True})
    [tool] = json.loads(call.jobs[0].body)["tools"]
    assert "start: hunk+" in tool["function"]["parameters"]["properties"]["input"]["description"]

    arguments = json.dumps({"input": text}, ensure_ascii=False)
    made = CALL | {"function": {"name": "apply_patch", "arguments": arguments}}
    done = wire.Done.of(Result(outputs=[Output(tool_calls=[made])]))
    [item] = call.whole(model, call.jobs, [done])["output"]
    assert (item["type"], item["input"]) == ("custom_tool_call", text)
    stream = call.stream(model)
    pieces = [made | {"function": {"name": "apply_patch", "arguments": arguments[:14]}}]
    pieces += [{"function": {"arguments": arguments[14:]}}]
    sent = stream.add(Output(tool_calls=[made], tool_call_deltas=pieces)) + stream.end(done.usage)
    lines = sent.splitlines()
    check = TypeAdapter(ResponseStreamEvent).validate_json
    events = [check(line[6:]) for line in lines if line.startswith(b"data: ")]
    deltas = [each.delta for each in events if each.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == text == events[-1].response.output[0].input

    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "Done"}
    turn, answer = ResponsesRequest.read({"input": [item, result]}).chat()["messages"]
    assert turn["tool_calls"] == [made] and answer["content"] == "Done"
    with pytest.raises(RequestError, match="grammar of the tool 'sql'"):
        read_responses(model, {"input": "Ask", "tools": [patch | {"name": "sql"}]})


def test_a_history_becomes_the_same_chat_in_either_api():
    def image(**more):
        return {"type": "image_url", "image_url": {"url": DATA_URL, **more}}

    text = {"type": "text", "text": "And?"}
    chat = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [image(), text]},
        {"role": "assistant", "content": "So", "reasoning": "hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Error: 4"},
        USER,
    ]
    picture = {"type": "input_image", "image_url": DATA_URL}
    items = [
        {"role": "user", "content": [picture, text | {"type": "input_text"}]},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
        {"type": "function_call", "call_id": "c", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "Error: 4"},
        USER,
    ]
    body = {"instructions": "Be brief", "input": items}
    assert ResponsesRequest.read(body).chat()["messages"] == chat

    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    used = {"type": "tool_use", "id": "c", "name": "add", "input": {"n": 2}}
    said = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "So"}, used]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "4", "is_error": True}
    messages = [
        {"role": "user", "content": [{"type": "image", "source": source}, text]},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [result, {"type": "text", "text": "Add"}]},
    ]
    body = {"system": "Be brief", "messages": messages, "max_tokens": 9}
    assert MessagesRequest.read(body).chat()["messages"] == chat


def test_each_apis_switch_for_reasoning_reaches_the_template(agent):
    def prompt_tokens(path, body):
        status, reply = agent.ask(path, body | {"cache_salt": json.dumps(body)})
        assert status == 200, reply
        return reply["usage"]["prompt_tokens" if path == CHAT else "input_tokens"]

    chat = {"messages": [USER], "max_tokens": 1}
    assert {
        prompt_tokens(CHAT, chat | {"reasoning_effort": "none"}),
        prompt_tokens(RESPONSES, {"input": "Add", "reasoning": {"effort": "none"}}),
        prompt_tokens(MESSAGES, chat | {"thinking": {"type": "disabled"}}),
    } == {prompt_tokens(MESSAGES, chat | {"thinking": {"type": "adaptive"}}) + len("briefly ")}


def test_tokens_go_both_ways(agent):
    assert agent.ask("/tokenize", {"prompt": "é<|end|>"})[1] == {
        "count": 3,
        "max_model_len": 1 << 16,
        "tokens": [*"é".encode(), 256],
    }
    tokens = agent.ask("/tokenize", {"messages": [USER]})[1]["tokens"]
    body = {"messages": [USER], "return_token_ids": True}
    assert tokens == agent.ask(CHAT, body)[1]["prompt_token_ids"]
    text = "<|turn|>user\nAdd<|end|><|turn|>assistant\n4"
    assert agent.ask("/detokenize", {"tokens": tokens}) == (200, {"prompt": text})
    for path, body, cause in [
        ("/detokenize", {"tokens": [-1]}, "token id -1"),
        ("/detokenize", {"tokens": [2**40]}, "token id"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
        ("/tokenize", {"prompt": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("/tokenize", {"prompt": "a", "messages": [USER]}, "prompt"),
        ("/tokenize", {}, "prompt"),
    ]:
        status, reply = agent.ask(path, body)
        assert status == 400 and cause in reply["error"]["message"], reply


def test_each_client_reads_a_refusal(agent):
    with agent.client() as client, pytest.raises(openai.BadRequestError, match="'mcp'"):
        client.responses.create(model=MODEL, input="a", tools=[{"type": "mcp"}])
    with agent.anthropic() as client, pytest.raises(anthropic.NotFoundError, match=MODEL):
        client.messages.create(model="other", messages=[USER], max_tokens=1)
