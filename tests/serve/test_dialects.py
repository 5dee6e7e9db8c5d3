"""Tool calls and their translation, with a backend that says what a random model never would."""

import asyncio
import json

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response

from deepinfer_core.api import Output, RequestError, Result
from deepinfer_serve import dialects, wire
from deepinfer_serve.completions import Completions
from deepinfer_serve.images import ImagePolicy
from deepinfer_serve.metrics import Metrics
from tests.deepseek_v41.test_chat import ARGUMENTS, CALLS, CHAT, TOOLS
from tests.serve.test_cluster import DATA_URL

RESPONSES, MESSAGES = dialects.DIALECTS.values()
USER = {"role": "user", "content": "Add"}


class Script:
    """Its vocabulary is the bytes."""

    def __init__(self, deltas):
        info = wire.Info("model", 1, 1, 1, 1, "", None)
        self.ready = wire.Ready(info, [bytes([value]) for value in range(256)])
        self.deltas, self.bodies, self.metrics = deltas, [], Metrics()

    async def run(self, job):
        self.bodies.append(json.loads(job.body))
        yield wire.Started([0] * 20)
        for delta in self.deltas:
            yield wire.Delta(delta)
        yield wire.Done(Result([0] * 20, [Output(finish_reason="stop")], num_cached_tokens=16))

    def ask(self, dialect, body):
        completions = Completions(self, ImagePolicy(frozenset(), 0), self.metrics, max_body_bytes=0)
        data = json.dumps(body).encode()
        answer = (
            completions.answer(dialect, data)
            if isinstance(dialect, str)
            else dialects.answer(completions, dialect, data)
        )

        async def collect():
            return [piece.split(b"data: ")[-1] async for piece in answer.pieces]

        return [json.loads(piece) for piece in asyncio.run(collect()) if b"[DONE]" not in piece]


def saying(text):
    return Script([Output(token_ids=[value]) for value in text.encode()])


def test_the_official_client_assembles_streamed_reasoning_and_calls():
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in "ab"
    ]
    deltas = [Output(reasoning="h"), Output(), Output(reasoning="m", tool_calls=calls[:1])]
    script = Script([*deltas, Output(tool_calls=calls[1:], finish_reason="tool_calls")])
    state = ChatCompletionStreamState()
    for chunk in script.ask("/v1/chat/completions", {"messages": [USER], "stream": True}):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    [choice] = state.get_final_completion().choices
    assert (choice.message.reasoning, choice.finish_reason) == ("hm", "tool_calls")
    assert [call.function.name for call in choice.message.tool_calls] == ["a", "b"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_reasoning_and_a_call(stream):
    body = {"input": "Add", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    *_, last = (script := saying("hm</think>" + CALLS)).ask(RESPONSES, body | {"stream": stream})
    assert b"deepinfer_request_seconds_count 1.0" in script.metrics.render({})
    response = Response.construct(**(last["response"] if stream else last))
    reasoning, call = response.output
    assert reasoning.content[0].text == "hm"
    assert (call.name, json.loads(call.arguments)) == ("add", ARGUMENTS)
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (20, 16)


def test_a_message_has_thinking_and_a_call_and_ends_at_a_stop_sequence():
    body = {"messages": [USER], "max_tokens": 999}
    tools = [{"name": "add", "input_schema": {"type": "object"}}]
    [reply] = saying("hm</think>" + CALLS).ask(MESSAGES, body | {"tools": tools})
    thinking, call = reply["content"]
    assert (thinking["thinking"], call["name"], call["input"]) == ("hm", "add", ARGUMENTS)
    assert (reply["usage"]["input_tokens"], reply["usage"]["cache_read_input_tokens"]) == (4, 16)
    [reply] = saying("hm</think>é; b").ask(MESSAGES, body | {"stop_sequences": [";"]})
    assert (reply["content"][1]["text"], reply["stop_reason"]) == ("é", "stop_sequence")


def test_a_history_with_images_and_results_becomes_the_prompt_of_the_same_chat():
    source = {"type": "base64", "media_type": "image/png", "data": DATA_URL.partition(",")[2]}
    texts = [{"type": "text", "text": text} for text in ("<\uff5cimage\uff5c>\n", "And?")]
    used = {"type": "tool_use", "id": "c", "name": "add", "input": {"n": 2}}
    body = {"max_tokens": 9, "system": "Be brief", "temperature": 0.25}
    body["tools"] = [{"name": "add", "input_schema": {"type": "object"}}]
    body["messages"] = [
        {"role": "user", "content": [texts[0], {"type": "image", "source": source}, texts[1]]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, used]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "4"}]},
    ]
    (script := saying("a")).ask(MESSAGES, body)
    [sent] = script.bodies
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"n": 2}'}}
    image = {"type": "image_url", "image_url": {"url": DATA_URL}}
    chat = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [texts[0], image, texts[1]]},
        {"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "4"},
    ]
    prompt = CHAT.encode(
        sent["messages"], tools=sent["tools"], options=sent["chat_template_kwargs"]
    )
    assert prompt.token_ids == CHAT.encode(chat, tools=TOOLS).token_ids
    assert (sent["temperature"], sent["max_tokens"]) == (0.25, 9)


@pytest.mark.parametrize(
    ("dialect", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "r"}, "previous_response_id"),
        (RESPONSES, {"store": True}, "store"),
        (RESPONSES, {"inptu": "a"}, "did you mean 'input'"),
        (RESPONSES, {"input": 3}, "not valid"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "not valid"),
        (RESPONSES, {"input": [USER | {"content": [{"type": "input_file"}]}]}, "input_file"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 2000}}, "budget_tokens"),
        (MESSAGES, {"messages": [USER | {"content": [{"type": "document"}]}]}, "document"),
    ],
)
def test_what_the_translation_would_drop_is_refused(dialect, fields, cause):
    body = {"input": "a"} if dialect is RESPONSES else {"messages": [USER], "max_tokens": 9}
    with pytest.raises(RequestError, match=cause):
        saying("a").ask(dialect, body | fields)
