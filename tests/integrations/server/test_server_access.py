"""Who is answered, and what stays private."""

import asyncio
import logging
import socket

import httpx2
import openai
import pytest
from serving import serving

import nxgraph as nx
from nxgraph.integrations.server import create_app


def status(app, headers=(), client="127.0.0.1", path="/v1/models"):
    """Call the app in this process, as a request from `client` would."""

    async def get():
        transport = httpx2.ASGITransport(app, client=(client, 1))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost:8000") as http:
            return (await http.get(path, headers=dict(headers))).status_code

    return asyncio.run(get())


@pytest.mark.parametrize(
    ("headers", "client", "default", "listed", "opted_out"),
    [
        ({}, "127.0.0.1", 200, 200, 200),
        ({"Host": "[::1]:8000"}, "::ffff:127.0.0.1", 200, 200, 200),
        ({"Origin": "http://localhost:8000"}, "::1", 200, 200, 200),
        ({"Origin": "http://localhost:3000"}, "127.0.0.1", 403, 403, 403),
        ({"Origin": "null"}, "127.0.0.1", 403, 403, 403),
        ({"Host": "LLM.example:80"}, "127.0.0.1", 403, 200, 200),
        ({"Host": "localhost.example"}, "127.0.0.1", 403, 403, 200),
        ({"Host": "page.example", "Origin": "http://page.example"}, "127.0.0.1", 403, 403, 403),
        ({}, "192.0.2.1", 403, 403, 200),
    ],
)
def test_without_keys(model, headers, client, default, listed, opted_out):
    options = [{}, {"allowed_hosts": ["llm.example"]}, {"allow_unauthenticated": True}]
    apps = [create_app(model, keys=(), **each) for each in options]
    assert [status(app, headers, client) for app in apps] == [default, listed, opted_out]
    assert status(apps[0], headers, client, "/health") == 200


def test_a_form_cannot_post(server):
    for headers in ({}, {"Content-Type": "text/plain"}):
        assert (
            server.http.post("/v1/completions", content='{"prompt": "a"}', headers=headers).status_code == 415
        )


def test_keys_come_from_the_environment(model, monkeypatch):
    monkeypatch.setenv("NXGRAPH_API_KEY", "one, two\r\n")
    app = create_app(model, allow_unauthenticated=True)
    for path in ("/v1/models", "/v1/models/tiny", "/metrics"):
        for given in ("", "Bearer", "Bearer o", "Bearer one,two", "Basic one", "one"):
            assert status(app, {"Authorization": given}, path=path) == 401
        assert status(app, {"Authorization": "bearer two", "Host": "a.example"}, "192.0.2.1", path) == 200
    assert status(app, path="/health") == 200


@pytest.mark.parametrize("keys", ["", " , ", [""], ["a b"], ["é"], [None]])
def test_bad_keys_are_refused(model, keys):
    with pytest.raises(nx.Error, match=r"no key|printable"):
        create_app(model, keys=keys)


def test_the_key_is_checked_before_the_body_is_read(model):
    with serving(model, keys=["k"]) as server, socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n")
        assert client.recv(12) == b"HTTP/1.1 401"


def test_only_the_same_key_and_salt_share_a_prefix(model):
    with serving(model, keys=["a", "ab"]) as server:

        def is_cached(key, salt):
            response = server.client.with_options(api_key=key).completions.create(
                model="tiny", prompt=[11] * 100, max_tokens=1, extra_body={"cache_salt": salt}
            )
            return response.usage.prompt_tokens_details.cached_tokens > 0

        callers = [("a", None), ("ab", None), ("a", "b"), ("ab", "b"), ("a", "")]
        assert [is_cached(*each) for each in callers * 2] == [False] * 5 + [True] * 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_keeps_the_prompt_out_of_the_log(server, monkeypatch, caplog, stream):
    def fail(self, completion):
        raise ValueError(self.prompts)

    monkeypatch.setattr("nxgraph.integrations.server.chat.ChatJob._answer", fail)
    caplog.set_level(logging.DEBUG, "uvicorn")
    messages = [{"role": "user", "content": "confidential"}]
    with pytest.raises(openai.APIError, match="the server failed") as raised:
        list(
            server.client.chat.completions.create(
                model="tiny", messages=messages, max_tokens=2, stream=stream
            )
        )
    assert "ValueError" in caplog.text and "in fail" in caplog.text
    assert "confidential" not in caplog.text + str(raised.value)


def test_the_models_folder_stays_private(model, server, checkpoint, monkeypatch):
    def fail(*_, **__):
        raise nx.Error(f"cannot read {checkpoint}/config.json")

    assert model.name == str(checkpoint) and "private" not in server.http.get("/v1/models").text
    monkeypatch.setattr(model, "submit", fail)
    error = server.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]
    assert error["message"] == "cannot read tiny/config.json"


def test_the_model_cannot_have_an_adapters_name(model):
    with pytest.raises(nx.Error, match="both named 'lora'"):
        create_app(model, name="lora", keys=())
