"""The official client, against a real server."""

import io
import json
import wave

import numpy as np
import openai
import pytest

CHAT = [{"role": "user", "content": "Héllo"}]
GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 12}


@pytest.fixture
def client(server):
    return server.client()


def test_the_models_are_named_by_their_stems(client):
    assert [x.id for x in client.models.list()] == ["chat", "counter", "embed", "rank", "speech"]
    with pytest.raises(openai.NotFoundError, match="Did you mean"):
        client.models.retrieve("chats")


@pytest.mark.parametrize("stop", [None, [], "", "letter"])
def test_a_chat_whole_and_streamed(client, modules, stop):
    if stop == "letter":
        stop = [x for x in modules["chat"].generate(CHAT, 12).text if x.isascii()][-1]
    expected = modules["chat"].generate(CHAT, 12, stop=stop or None)
    whole = client.chat.completions.create(messages=CHAT, stop=stop, **GREEDY)
    (choice,), usage = whole.choices, whole.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        expected.prompt_tokens,
        len(expected.tokens),
    )
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=CHAT, stop=stop, **GREEDY, **streaming)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(x.choices[0].delta.content for x in chunks) == expected.text
    assert [x.choices[0].finish_reason for x in chunks[-2:]] == [None, choice.finish_reason]
    assert (last.choices, last.usage) == ([], usage)


def test_an_empty_stop_keeps_the_models_own(client):
    (choice,) = client.completions.create(
        prompt="a", stop=[], logit_bias={2: 100}, **GREEDY
    ).choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_the_protocols_defaults_and_several_choices(client, modules):
    found = client.completions.create(model="chat", prompt=["One", "Two"], n=2, seed=7)
    replies = [
        modules["chat"].generate(x, 16, 1, 0, seed=n) for x in ("One", "Two") for n in (7, 8)
    ]
    assert [(x.index, x.text) for x in found.choices] == list(enumerate(x.text for x in replies))
    assert found.usage.prompt_tokens == 6
    endless = {"model": "chat", "messages": CHAT, "logit_bias": {2: -100}}
    assert client.chat.completions.create(**endless).usage.total_tokens == 700


def test_penalties_and_logprobs(client, modules):
    expected = modules["chat"].generate(CHAT, 12, logprobs=2)
    (choice,) = client.chat.completions.create(
        messages=CHAT, logprobs=True, top_logprobs=2, **GREEDY
    ).choices
    content = choice.logprobs.content
    assert [x.logprob for x in content] == pytest.approx([x["logprob"] for x in expected.logprobs])
    assert {len(x.top_logprobs) for x in content} == {2}
    assert (
        b"".join(bytes(x.bytes) for x in content if x.token != "<s>").decode(errors="replace")
        == expected.text
    )
    options = GREEDY | {"prompt": [5, 9], "logprobs": 0, "max_tokens": 60}
    counts = [
        len(
            set(
                client.completions.create(frequency_penalty=x, **options).choices[0].logprobs.tokens
            )
        )
        for x in (-2, 0, 2)
    ]
    assert counts[0] < counts[1] < counts[2]


def test_a_schema_and_a_call_of_a_tool(client):
    schema = {"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"]}
    schema |= {"additionalProperties": False, "$defs": {"n": {"enum": [3, 14]}}}
    asked = {"type": "json_schema", "json_schema": {"name": "count", "schema": schema}}
    reply = client.chat.completions.create(model="chat", messages=CHAT, response_format=asked)
    assert json.loads(reply.choices[0].message.content)["n"] in (3, 14)
    tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
    options = {
        "model": "chat",
        "messages": CHAT,
        "tools": tools,
        "tool_choice": "required",
        "seed": 1,
    }
    (choice,) = client.chat.completions.create(**options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "add",
    )
    assert json.loads(call.function.arguments)["n"] in (3, 14)
    *_, last = client.chat.completions.create(**options, stream=True)
    assert last.choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
    answered = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "7"}]
    assert client.chat.completions.create(messages=answered, tools=tools, **GREEDY).choices


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reasoning_effort": "low"}, "does not support `reasoning_effort`"),
        ({"temperature": 3}, "temperature"),
        ({"store": True}, "store must be false"),
        ({"max_tokens": 700}, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "a" * 999}]}, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"logit_bias": {999: 1}}, "ids below 259"),
        ({"tool_choice": "required"}, "needs a tool"),
        ({"model": "embed"}, "does not write"),
    ],
)
def test_what_cannot_be_honoured(client, fields, message):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**GREEDY | {"messages": CHAT} | fields, stream=True)
    assert message in f"{caught.value.code}: {caught.value.message}"


def test_embeddings(client, modules):
    texts = [f"Text {'x' * (n % 70)}" for n in range(300)]
    for encoding in ({}, {"encoding_format": "float"}):
        found = client.embeddings.create(model="embed", input=texts, **encoding)
        rows = [x.embedding for x in found.data]
        np.testing.assert_allclose(rows, modules["embed"].embed(texts), atol=1e-5)
    assert client.embeddings.create(model="embed", input="a b").usage.prompt_tokens == 4
    for fields in ({"input": [[5]]}, {"input": ""}, {"dimensions": 8}, {"model": "rank"}):
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(**{"model": "embed", "input": "a"} | fields)


def test_a_transcription(client, modules):
    samples = np.random.default_rng(0).integers(-9999, 9999, 16000, np.int16)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    expected, given = (
        modules["speech"].generate(samples / 32768).text.strip(),
        ("a.wav", file.getvalue()),
    )
    transcribe = client.audio.transcriptions.create
    assert transcribe(model="speech", file=given).text == expected != ""
    assert transcribe(model="speech", file=given, response_format="text") == f"{expected}\n"
    for fields in (
        {"file": ("a.wav", b"noise")},
        {"prompt": "Hi"},
        {"response_format": "srt"},
        {"language": "de"},
    ):
        with pytest.raises(openai.BadRequestError):
            transcribe(**{"model": "speech", "file": given} | fields)
