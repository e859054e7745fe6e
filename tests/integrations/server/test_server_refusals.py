"""Bad input gets a 4xx in OpenAI's shape."""

import json

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from serving import CHAT

from nxgraph.integrations.server.chat import ChatFields
from nxgraph.integrations.server.completions import CompletionFields

JSON = {"Content-Type": "application/json"}


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("kind", "theirs", "refused"),
    [
        (CompletionFields, completion_create_params, set()),
        (
            ChatFields,
            chat_create_params,
            {"audio", "function_call", "functions", "moderation", "web_search_options"},
        ),
    ],
)
def test_no_field_of_the_official_client_is_refused_by_oversight(kind, theirs, refused):
    fields = set(theirs.CompletionCreateParamsStreaming.__annotations__)
    assert fields - {*kind.model_fields, *kind.harmless, *kind.only} == refused


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (dict(prompt=None), "prompt"),
        *(
            (dict(prompt=bad), "prompt")
            for bad in ("", [], [[]], [True], [1.5], [-1], [10**30], CHAT, [CHAT])
        ),
        (dict(prompt=["a", ""]), "prompt"),
        *(({name: "x"}, name) for name in ("unknown", "suffix", "adapter", "steer", "logits_processor", "n")),
        (dict(best_of=2), "best_of"),
        (dict(n=0), "n"),
        (dict(n=10**30), "n"),
        (dict(n=65, prompt=["a", "b"]), "n"),
        (dict(logprobs=21), "logprobs"),
        (dict(n=128, logprobs=20, max_tokens=2000), "logprobs"),
        (dict(prompt=[[5] * 2000] * 2, n=32, logprobs=20, echo=True), "logprobs"),
        (dict(max_tokens=-1), "max_tokens"),
        (dict(min_tokens=17), "min_tokens"),
        (dict(temperature=True), "temperature"),
        (dict(top_p=2), "top_p"),
        (dict(seed=2**64), "seed"),
        (dict(stop=["a"] * 17), "stop"),
        (dict(stop="a" * 257), "stop[0]"),
        (dict(stop="a", regex="b"), "stop"),
        (dict(stop_token_ids=[9999]), "stop_token_ids"),
        (dict(logit_bias={"9999": 1}), "logit_bias"),
        (dict(logit_bias={"1": 101}), "logit_bias"),
        (dict(stream_options={"other": 1}), "stream_options.other"),
        (dict(regex="("), "regex"),
        (dict(regex="a", choices=["a"]), "choices"),
        (dict(choices=[]), "choices"),
        (dict(json_schema={"$ref": "other.json"}), "json_schema"),
        (dict(json_schema={"title": "a" * 100_000}), "json_schema"),
        (dict(response_format={"type": "json_schema"}), "response_format"),
        (
            dict(response_format={"type": "json_schema", "json_schema": {"schema": {"type": 1}}}),
            "response_format",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_completions_field_is_named(server, fields, param, stream):
    response = server.http.post("/v1/completions", json={"prompt": "a", "stream": stream} | fields)
    assert error_of(response)["param"] == param


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (dict(messages=[]), "messages"),
        (dict(messages=CHAT * 4097), "messages"),
        (dict(messages=["a"]), "messages[0]"),
        (dict(messages=[{"role": "user"}]), "messages"),
        (dict(messages=[{"role": "function", "content": "a"}]), "messages[0].role"),
        (dict(messages=[CHAT[0] | {"audio": {"id": "a"}}]), "messages[0].audio"),
        (said([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "messages[0].content"),
        (said([{"type": "text", "text": 1}]), "messages[0].content[0].text"),
        (dict(store=True), "store"),
        (dict(modalities=["audio"]), "modalities"),
        (dict(functions=[{"name": "f"}]), "functions"),
        (dict(chat_template="x"), "chat_template"),
        (dict(chat_template_kwargs={"chat_template": "x"}), "chat_template_kwargs"),
        (dict(reasoning_effort="high"), "reasoning_effort"),
        (dict(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}), "reasoning_effort"),
        (dict(max_tokens=1, max_completion_tokens=2), "max_tokens"),
        (dict(top_logprobs=1), "top_logprobs"),
        (dict(tools=[{"type": "custom"}]), "tools[0].type"),
        (dict(tools=[tool(name='a"')]), "tools[0].function.name"),
        (dict(tools=[tool(), tool()]), "tools"),
        (dict(tools=[tool(strict=True, parameters={"$ref": "other.json"})]), "tools"),
        (dict(tools=[tool()], response_format={"type": "json_object"}), "tools"),
        (dict(tools=[tool(parameters={"type": "string"})], tool_choice="required"), "tools"),
        (dict(tools=[tool(parameters={"properties": 1})], tool_choice="required"), "tool_choice"),
        (dict(tools=[tool()], tool_choice="required", regex="a"), "tool_choice"),
        (dict(tools=[tool()], tool_choice=tool(name="g")), "tool_choice"),
        (dict(tool_choice="required"), "tool_choice"),
        (dict(tool_choice="any"), "tool_choice"),
    ],
)
def test_a_chats_field_is_named(server, fields, param):
    assert (
        error_of(server.http.post("/v1/chat/completions", json={"messages": CHAT} | fields))["param"] == param
    )


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "\xff"}',
        rb'{"prompt": "\ud800"}',
        rb'{"prompt": "a", "\ud800": 1}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "json_schema": {"minimum": 1e999}}',
        pytest.param(b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", id="digits"),
        pytest.param(b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", id="deep"),
    ],
)
def test_a_body_that_is_not_plain_json(server, body):
    error_of(server.http.post("/v1/completions", content=body, headers=JSON))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_an_editor_saved_it(server, encoding):
    body = json.dumps(dict(prompt="é", echo=True, max_tokens=0), ensure_ascii=False).encode(encoding)
    assert server.http.post("/v1/completions", content=body, headers=JSON).json()["choices"][0]["text"] == "é"


def test_codes_that_clients_act_on(server):
    post = server.http.post
    for prompt in ("x" * 3000, "x" * 600_000, [5] * 2049, ["a", "x" * 3000]):
        error = error_of(post("/v1/completions", json={"prompt": prompt}))
        assert (error["param"], error["code"]) == ("prompt", "context_length_exceeded")
    assert error_of(post("/v1/chat/completions", json=said("x" * 3000)))["code"] == "context_length_exceeded"
    assert (
        error_of(post("/v1/completions", json={"prompt": "a", "model": "b"}), 404)["code"]
        == "model_not_found"
    )
    error_of(server.http.get("/v1/completions"), 405)
    for path in ("/docs", "/redoc", "/openapi.json", "/v1/models/other"):
        error_of(server.http.get(path), 404)


def test_a_large_body_is_refused_even_in_chunks(server):
    parts = [b" " * (1 << 20)] * 4 + [b"{}"]
    error_of(server.http.post("/v1/completions", content=b"".join(parts), headers=JSON), 413)
    error_of(server.http.post("/v1/completions", content=iter(parts), headers=JSON), 413)


def test_a_constraint_that_the_settings_make_impossible(server):
    response = server.http.post("/v1/completions", json=dict(prompt="a", choices=["xy"], stop_token_ids=[88]))
    assert error_of(response)["param"] == "choices"
