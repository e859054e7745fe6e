"""Clients that leave, stall or crowd each other."""

import contextlib
import gc
import http.client
import json
import socket
import threading
import tracemalloc

import openai
import pytest
from serving import serving, wait_until

import nxgraph as nx
from nxgraph.integrations.server import Limits

LONG = dict(prompt="a", max_tokens=2000, ignore_eos=True)
FAILING_STREAM = dict(choices=["xy"], stop_token_ids=[88], stream=True, cache_salt="x" * 900_000, user=None)


def held_pages(model):
    return sum(usage.held for usage in model.cache_usage())


def post(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields)


def unfinished_body(server):
    client = socket.create_connection(("127.0.0.1", server.port))
    headers = "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: 9"
    client.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
    return client


@pytest.fixture
def submitted(model, monkeypatch):
    """Every generation from now on. They are kept, so they end only if the server cancels them."""
    generations, submit = [], model.submit
    monkeypatch.setattr(model, "submit", lambda *a, **k: generations.append(g := submit(*a, **k)) or g)
    return generations


@contextlib.contextmanager
def stopped_engine(model):
    """The engine waits before its next step until the block ends."""
    go = threading.Event()
    with model.engine.watching(lambda _: go.wait()):
        try:
            yield
        finally:
            go.set()


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_frees_running_and_waiting_choices(model, server, submitted, stream):
    with server.send(LONG | dict(n=6, stream=stream)):  # The batch has room for four.
        wait_until(lambda: len(submitted) == 6 and held_pages(model))
    wait_until(lambda: all(each.done() for each in submitted))
    assert [each.request.finish_reason for each in submitted] == [None] * 6
    assert held_pages(model) == server.metric("queue_choices") == 0


def test_slow_tokenising_holds_up_nobody_and_can_be_left(model, server, submitted, monkeypatch):
    entered, go, submit = [], threading.Event(), model.submit

    def slow(prompt, **settings):
        if len(prompt) > 1:
            entered.append(prompt)
            go.wait()
        return submit("a", **settings)

    monkeypatch.setattr(model, "submit", slow)
    try:
        with contextlib.ExitStack() as stack:
            for _ in range(50):
                stack.enter_context(server.send(LONG | dict(prompt="x" * 20_000)))
            wait_until(lambda: entered and server.metric("queue_choices") == 50)
            assert post(server).status_code == post(server, regex="a", stream=True).status_code == 200
        wait_until(lambda: server.metric("queue_choices") == 0)
    finally:
        go.set()
    wait_until(lambda: len(submitted) == 3 and submitted[-1].done())
    assert len(entered) == 1 and submitted[-1].request.finish_reason is None
    assert held_pages(model) == 0


def test_a_full_queue_refuses_at_once(model, submitted):
    with serving(model, limits=Limits(max_queue=3)) as server:
        with stopped_engine(model), server.send(LONG | dict(n=2)):
            wait_until(lambda: len(submitted) == 2)
            refused = post(server, n=2)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert post(server, n=4).status_code == 400
            assert server.http.get("/health").status_code == 200
        wait_until(lambda: server.metric("queue_choices") == 0)
        assert post(server, n=3).status_code == 200


def test_many_choices_take_turns_with_other_clients(model, server, submitted):
    with contextlib.ExitStack() as clients:
        with stopped_engine(model):
            clients.enter_context(server.send(LONG | dict(n=128, max_tokens=8)))
            wait_until(lambda: len(submitted) == 128)
            clients.enter_context(server.send(LONG | dict(max_tokens=1)))
            wait_until(lambda: len(submitted) == 129)
        *many, other = (each.request for each in submitted)
        wait_until(lambda: other.ended)
    assert sum(0 < (each.started_at or 0) < other.started_at for each in many) <= model.max_batch


def test_a_body_takes_a_place_in_the_queue_while_it_arrives(model):
    with serving(model, limits=Limits(max_queue=1)) as server:
        with unfinished_body(server):
            wait_until(lambda: server.metric("queue_choices") == 1)
            assert post(server).status_code == 429
        wait_until(lambda: server.metric("queue_choices") == 0)


def test_a_client_that_stops_reading_is_dropped(model, submitted, caplog):
    with (
        serving(model, limits=Limits(client_timeout=0.2)) as server,
        server.send(LONG | dict(stream=True, logprobs=20), receive_buffer=1024) as client,
    ):
        wait_until(lambda: submitted and submitted[0].request.ended)
        assert submitted[0].request.finish_reason is None
        wait_until(lambda: server.metric("queue_choices") == 0)
        assert held_pages(model) == 0
        response = http.client.HTTPResponse(client)
        response.begin()
        assert b"the client read nothing for 0.2 seconds" in response.read().splitlines()[-2]
    assert not caplog.text


def test_a_body_that_never_comes(model):
    with (
        serving(model, limits=Limits(client_timeout=0.05)) as server,
        unfinished_body(server) as client,
    ):
        assert client.recv(12) == b"HTTP/1.1 408"


def test_a_failure_during_a_stream_is_an_event(model, server, hook):
    def fail_late(tokens, logits):
        if len(tokens) > 5:
            raise nx.Error("it broke")
        return logits

    hook(fail_late)
    stream = server.client.completions.create(model="tiny", prompt="a", n=2, stream=True)
    with pytest.raises(openai.APIError, match="it broke"):
        list(stream)
    assert post(server, max_tokens=9).status_code == 500
    assert post(server).status_code == 200 and held_pages(model) == 0


def test_a_closed_model_is_unhealthy(checkpoint):
    with nx.load(checkpoint, draft=None) as model, serving(model) as server:
        model.close()
        assert server.http.get("/health").status_code == post(server).status_code == 503


@pytest.mark.parametrize(
    "fields", [{}, {"n": 0}, {"n": 999}, {"prompt": ""}, {"user": "x" * 2_000_000}, LONG, FAILING_STREAM]
)
def test_bodies_do_not_wait_for_the_garbage_collector(model, fields):
    """It counts objects and not bytes, so it could leave gigabytes of them."""
    body = {"prompt": "a", "max_tokens": 1, "user": "x" * 1_000_000} | fields

    def send():
        if fields is LONG:
            with server.send(body):
                wait_until(lambda: held_pages(model))
            wait_until(lambda: not held_pages(model))
        else:
            data = json.dumps(body).encode()
            client = http.client.HTTPConnection("127.0.0.1", server.port)
            client.request("POST", "/v1/completions", iter([data]), {"Content-Type": "application/json"})
            client.getresponse().read()
            client.close()

    with serving(model, limits=Limits(max_body_bytes=1_500_000)) as server:
        send()
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(10):
                send()
            assert tracemalloc.get_traced_memory()[0] < 6_000_000
        finally:
            tracemalloc.stop()
            gc.enable()
