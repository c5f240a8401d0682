"""The libraries by which people reach a model, unchanged, on a real one.

The model is small, so the forms of its answers are tested, and little of what they say.
"""

import asyncio
import os
import shutil
import socket
from typing import Literal

import anthropic
import numpy as np
import openai
import pydantic
import pytest

from tests.docs.manual import BLOCKS
from tests.support.http_client import openai_client
from tests.support.pooling import add_pooling
from tests.support.processes import Server

MODEL, KEY = "smol", "sesame"
QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]
WEATHER = "What is the weather in Paris?"


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


@pytest.fixture(scope="module")
def server(real_model):
    flags = ["--served-model-name", MODEL, "--api-key", KEY, "--max-model-len", 1024]
    with Server(real_model, *flags, "--threads", 1, "--seed", 1) as server:
        yield server.ready()


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    """Points the libraries at the server, and keeps them from reporting to anybody."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(
            ("OPENAI_", "ANTHROPIC_", "LANGCHAIN_")
        ):
            monkeypatch.delenv(name)
    for name, value in {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": KEY,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "PYDANTIC_AI_NO_BANNER": "1",
        "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    }.items():
        monkeypatch.setenv(name, value)
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a library wants to reach {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture
def client():
    with openai.OpenAI(max_retries=0) as client:
        yield client


@pytest.fixture
def claude():
    with anthropic.Anthropic(max_retries=0) as client:
        yield client


GREEDY = {"model": MODEL, "temperature": 0}


def test_openai_chat_parse_and_its_stream_helper(client):
    request = GREEDY | {"messages": ASK, "response_format": Capital}
    whole = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        [parsed] = [event.parsed for event in stream if event.type == "content.done"]
    assert whole == parsed
    assert parsed.city == "Paris"


def test_openai_chat_with_a_strict_tool(client):
    tools = [openai.pydantic_function_tool(Capital)]
    request = GREEDY | {"tools": tools, "parallel_tool_calls": False}
    with client.chat.completions.stream(**request, messages=ASK, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Capital)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Right."}
    answer = client.chat.completions.create(
        **request, messages=[*ASK, message, result], max_tokens=4
    )
    assert answer.usage.completion_tokens > 0


def test_openai_responses_remember(client):
    first = client.responses.create(**GREEDY, input=QUESTION)
    assert "Paris" in first.output_text
    second = client.responses.create(
        **GREEDY, input="And of Italy?", previous_response_id=first.id, max_output_tokens=12
    )
    assert "Rome" in second.output_text
    assert client.responses.retrieve(first.id) == first
    count = client.responses.input_tokens.count(model=MODEL, input=QUESTION)
    assert count.input_tokens == first.usage.input_tokens
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_openai_responses_parse_and_their_stream_helper(client):
    request = GREEDY | {"input": QUESTION, "text_format": Capital}
    whole = client.responses.parse(**request)
    with client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == whole.output_text
    assert whole.output_parsed == streamed.output_parsed
    assert whole.output_parsed.city == "Paris"


def test_openai_responses_with_a_tool(client):
    request = GREEDY | {"tools": [openai.pydantic_function_tool(Capital)]}
    choice = {"type": "function", "name": "Capital"}
    with client.responses.stream(**request, input=ASK, tool_choice=choice) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert isinstance(call.parsed_arguments, Capital)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Right."}
    resent = client.responses.parse(**request, input=[*ASK, call, result], tool_choice=choice)
    recalled = client.responses.parse(
        **request, input=[result], previous_response_id=first.id, tool_choice=choice
    )
    assert resent.usage.input_tokens == recalled.usage.input_tokens > first.usage.total_tokens


def test_openai_embeddings(real_model, tmp_path):
    folder = shutil.copytree(real_model, tmp_path / "model", copy_function=os.symlink)
    add_pooling(folder, "mean_tokens")
    texts = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."]
    with (
        Server(folder, "--max-model-len", 64, "--threads", 1) as server,
        openai_client(server.ready()) as client,
    ):
        whole, short = (
            np.array([e.embedding for e in client.embeddings.create(**request).data])
            for extra in [{}, {"dimensions": 64}]
            for request in [{"model": "default", "input": texts, **extra}]
        )
    assert (whole.shape, short.shape) == ((3, 576), (3, 64))
    assert whole[0] @ whole[1] > whole[0] @ whole[2]
    cut = whole[:, :64]
    np.testing.assert_allclose(short, cut / np.linalg.norm(cut, axis=1, keepdims=True), atol=1e-6)


# The package has no argument for the temperature.
CLAUDE = {"model": MODEL, "max_tokens": 4096, "extra_body": {"temperature": 0}}


def test_anthropic_messages_and_their_stream_helper(claude):
    whole = claude.messages.create(**CLAUDE, messages=ASK)
    with claude.messages.stream(**CLAUDE, messages=ASK) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
    assert ("Paris" in whole.content[0].text, whole.stop_reason) == (True, "end_turn")
    count = claude.messages.count_tokens(model=MODEL, messages=ASK).input_tokens
    assert count == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(**CLAUDE, messages=ASK)


def test_anthropic_parse(claude):
    message = claude.messages.parse(**CLAUDE, messages=ASK, output_format=Capital)
    assert message.parsed_output.city == "Paris"


def test_anthropic_with_a_tool(claude):
    tools = [{"name": "capital", "input_schema": Capital.model_json_schema()}]
    request = CLAUDE | {"tools": tools, "tool_choice": {"type": "tool", "name": "capital"}}
    with claude.messages.stream(**request, messages=ASK) as stream:
        first = stream.get_final_message()
    [use] = first.content
    Capital.model_validate(use.input)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Right."}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = claude.messages.create(**request, messages=ASK + turns)
    assert first.stop_reason == second.stop_reason == "tool_use"


def first_by_default(first, *others):
    return [first, *(pytest.param(other, marks=pytest.mark.full) for other in others)]


def langchain_model(api):
    if api == "messages":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(model=MODEL, temperature=0)
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=MODEL, temperature=0, use_responses_api=api == "responses")


@pytest.mark.parametrize("api", first_by_default("chat", "responses", "messages"))
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(api, method):
    model = langchain_model(api).with_structured_output(Capital, method=method)
    assert isinstance(model.invoke(QUESTION), Capital)


@pytest.mark.parametrize("api", first_by_default("chat", "responses"))
def test_langchain_json_mode(api):
    model = langchain_model(api).with_structured_output(Capital, method="json_mode")
    prompt = 'Repeat this JSON: {"city": "Paris", "is_large": true}'
    assert model.invoke(prompt) == Capital(city="Paris", is_large=True)


@pytest.mark.parametrize("api", first_by_default("chat", "responses", "messages"))
def test_langchain_stream(api):
    assert "Paris" in "".join(chunk.text for chunk in langchain_model(api).stream(QUESTION))


@pytest.mark.parametrize(
    "provider", first_by_default("openai-responses", "openai-chat", "anthropic")
)
def test_pydantic_ai(provider):
    from pydantic_ai import Agent

    settings = {"parallel_tool_calls": False}
    agent = Agent(f"{provider}:{MODEL}", output_type=Capital, model_settings=settings)

    async def both():
        whole = await agent.run(QUESTION)
        async with agent.run_stream(QUESTION, message_history=whole.all_messages()) as stream:
            return whole.output, await stream.get_output()

    assert [type(output) for output in asyncio.run(both())] == [Capital, Capital]


def test_pydantic_ai_native_output():
    from pydantic_ai import Agent, NativeOutput

    agent = Agent(f"openai-chat:{MODEL}", output_type=NativeOutput(Capital))
    assert agent.run_sync(QUESTION, model_settings={"temperature": 0}).output.city == "Paris"


def run_agent(question, streamed, **fields):
    import agents

    async def run():
        async with openai.AsyncOpenAI() as client:
            agent = agents.Agent(name="Assistant", model=MODEL, **fields)
            config = agents.RunConfig(
                model_provider=agents.OpenAIProvider(openai_client=client),
                model_settings=agents.ModelSettings(temperature=0),
            )
            if not streamed:
                return await agents.Runner.run(agent, question, run_config=config)
            result = agents.Runner.run_streamed(agent, question, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    return asyncio.run(run()).final_output


@pytest.mark.parametrize("streamed", first_by_default(True, False))
def test_openai_agents_run_a_tool(streamed):
    import agents

    asked = []

    @agents.function_tool
    def get_weather(city: Literal["Paris", "Rome"]) -> str:
        """Tells the weather in a city."""
        asked.append(city)
        return "sunny"

    settings = agents.ModelSettings(tool_choice="get_weather")
    answer = run_agent(WEATHER, streamed, tools=[get_weather], model_settings=settings)
    assert (asked, "sunny" in answer) == (["Paris"], True)


@pytest.mark.parametrize("streamed", first_by_default(False, True))
def test_openai_agents_output_type(streamed):
    assert run_agent(QUESTION, streamed, output_type=Capital).city == "Paris"


EXAMPLES = [block.text for block in BLOCKS if block.page == "clients.md"]


@pytest.mark.full
@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manuals_examples(example, capsys):
    exec(example, {"MODEL": MODEL, "Capital": Capital})
    assert capsys.readouterr().out.strip()
