"""Agent frameworks, each through a tool loop of two turns to a typed result.

Their telemetry is off, and their HTTP clients know only the test's server.
"""

import asyncio

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.serve.agent import ARGUMENTS, RESULT
from tests.serve.servers import API_KEY, MODEL


class Total(BaseModel):
    total: int


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def add():
    calls = []

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        calls.append({"a": a, "b": b})
        return a + b

    yield add
    assert calls == [ARGUMENTS]


def connect(library, server):
    kind, path = (
        (openai.AsyncOpenAI, "/v1") if library is openai else (anthropic.AsyncAnthropic, "")
    )
    direct = library.DefaultAsyncHttpxClient(trust_env=False)
    return kind(base_url=server.url + path, api_key=API_KEY, max_retries=0, http_client=direct)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_pydantic_ai(agent, add, api, stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    async def run():
        async with connect(anthropic if api == "messages" else openai, agent) as client:
            if api == "messages":
                model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
            else:
                kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
                model = kind(MODEL, provider=OpenAIProvider(openai_client=client))
            adder = Agent(model, tools=[add], output_type=Total, instructions="Be brief")
            if not stream:
                return (await adder.run("Add")).output
            async with adder.run_stream("Add") as result:
                return await result.get_output()

    assert asyncio.run(run()) == Total(**RESULT)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_openais_agents_sdk(agent, add, api, stream):
    import agents

    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])

    async def run():
        async with connect(openai, agent) as client:
            model, tools = getattr(agents, api)(MODEL, client), [agents.function_tool(add)]
            adder = agents.Agent(
                name="Adder", instructions="Be brief", model=model, tools=tools, output_type=Total
            )
            if not stream:
                return (await agents.Runner.run(adder, "Add")).final_output
            result = agents.Runner.run_streamed(adder, "Add")
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert asyncio.run(run()) == Total(**RESULT)


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(agent, add, responses):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    with openai.DefaultHttpxClient(trust_env=False) as direct:
        model = ChatOpenAI(
            model=MODEL,
            base_url=f"{agent.url}/v1",
            api_key=API_KEY,
            max_retries=0,
            http_client=direct,
            use_responses_api=responses,
            streaming=True,
        )
        messages = [("user", "Add")]
        messages.append(called := model.bind_tools([add], strict=True).invoke(messages))
        messages += map(tool(add).invoke, called.tool_calls)
        assert model.with_structured_output(Total).invoke(messages) == Total(**RESULT)
