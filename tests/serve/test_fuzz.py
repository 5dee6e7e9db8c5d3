"""Whatever a body holds, the answer is a reply or a 4xx that names the cause."""

import json
from contextlib import suppress

import msgspec
import pytest
from fastapi import HTTPException
from hypothesis import example, given
from hypothesis import strategies as st

from deepinfer_core.api import RequestError, SamplingParams
from deepinfer_core.api.openai import RequestParser
from deepinfer_serve.wire import parse_object
from tests.deepseek_v41.test_chat import CHAT as CHAT_FORMAT
from tests.serve.servers import CHAT, CLUSTER_KEY, COMPLETIONS, MODEL, Server
from tests.serve.test_cluster import DATA_URL
from tests.serve.test_dialects import MESSAGES, RESPONSES, saying
from tests.support import bodies
from tests.support.fuzzing import damaged_bytes, damaged_data, fuzzed

STREAM = {"model": MODEL, "stream": True, "stream_options": {"include_usage": True}}
OPENAI = [
    (COMPLETIONS, bodies.COMPLETION),
    (COMPLETIONS, bodies.ECHO | {"prompt": ["a", "b"]}),
    (COMPLETIONS, {"prompt": "a", "max_tokens": 2, "echo": True, **STREAM}),
    (CHAT, bodies.CHAT),
    (CHAT, bodies.CHAT | STREAM),
]
RESUMED = {"index": 0, "token_ids": [5], "token_logprobs": [-1.0], "top_logprobs": [{5: -1.0}]}
JOB = {
    "url": COMPLETIONS,
    "body": b'{"prompt": "Hi", "max_tokens": 3, "seed": 1, "logprobs": 1}',
    "task": "decode",
    "stream": True,
    "resume": [RESUMED | {"text": "a", "finish_reason": None}],
    "entries": {"name": b"DIKV"},
}

SHARED = {"stream": True, "temperature": 0.5, "top_k": 3, "seed": 1, "metadata": {}}
IMAGE = {"type": "base64", "media_type": "image/png", "data": DATA_URL.partition(",")[2]}
DIALECTS = [
    (
        RESPONSES,
        {
            "instructions": "Be brief",
            "input": [
                {"role": "user", "content": [{"type": "input_image", "image_url": DATA_URL}]},
                {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "4"},
            ],
            "tools": [{"type": "function", **bodies.FUNCTION}],
            "tool_choice": "auto",
            "reasoning": {"effort": "high"},
            "text": {"format": {"type": "text"}},
            "max_output_tokens": 9,
            **SHARED,
        },
    ),
    (
        MESSAGES,
        {
            "system": [{"type": "text", "text": "Be brief"}],
            "messages": [
                {"role": "user", "content": [{"type": "image", "source": IMAGE}]},
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c", "name": "add", "input": {"n": 2}}],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "c", "content": "4"}],
                },
            ],
            "tools": [{"name": "add", "input_schema": {"type": "object"}}],
            "tool_choice": {"type": "auto"},
            "thinking": {"type": "enabled"},
            "stop_sequences": [";"],
            "max_tokens": 9,
            **SHARED,
        },
    ),
]


@pytest.fixture(scope="module")
def server(tiny_llama):
    with Server.engine(tiny_llama, "--max-model-len=64", "--set=plugins.enabled=serve") as server:
        yield server


def check(server, status, reply):
    assert status in (200, 400, 404), reply
    assert "could not be prepared" not in str(reply) and "event: error" not in str(reply)
    assert "Traceback" not in server.log


def translate(route, body):
    """The engine's part is only to make the prompt."""
    (script := saying("hm</think>a")).ask(route, body)
    for sent in script.bodies:
        options = sent.get("chat_template_kwargs")
        CHAT_FORMAT.encode(sent["messages"], tools=sent.get("tools"), options=options)


def test_the_samples_are_valid(server):
    assert [server.ask(url, body)[0] for url, body in OPENAI] == [200] * len(OPENAI)
    assert b"Done" in server.ask("/cluster/jobs", pack(JOB), key=CLUSTER_KEY)[1]
    for route, body in DIALECTS:
        translate(route, body)


@fuzzed(200)
@given(st.sampled_from(OPENAI), st.data())
def test_openai_bodies(server, sample, data):
    url, body = sample
    values = damaged_data(body).map(lambda value: json.dumps(value).encode())
    damaged = data.draw(values | damaged_bytes(json.dumps(body).encode()))
    check(server, *server.ask(url, damaged))


def pack(job):
    with suppress(OverflowError, UnicodeEncodeError):  # MessagePack cannot hold all that JSON can.
        return msgspec.msgpack.encode(job)


@fuzzed(100)
@given(damaged_data(JOB).map(pack).filter(bool) | damaged_bytes(pack(JOB)))
@example(pack(JOB | {"body": b"{"}))
def test_jobs_from_a_router(server, job):
    check(server, *server.ask("/cluster/jobs", job, key=CLUSTER_KEY))


@fuzzed(150)
@given(st.sampled_from(DIALECTS), st.data())
def test_responses_and_messages(sample, data):
    route, body = sample
    with suppress(RequestError, HTTPException):
        translate(route, data.draw(damaged_data(body)))


@fuzzed(100)
@given(damaged_data(bodies.CHAT | {"tool_choice": "auto"}))
def test_chats_in_deepseeks_format(body):
    with suppress(RequestError):
        request = RequestParser(SamplingParams()).parse(
            CHAT, parse_object(json.dumps(body).encode())
        )
        CHAT_FORMAT.encode(request.messages, tools=request.tools, options=request.template_options)
