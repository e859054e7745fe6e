"""Batches that are counted as they finish, and that are interrupted."""

import contextlib
import signal
import threading
from unittest import mock

import pytest
from folders import CONFIG

import nxgraph as nx
from nxgraph.api import running
from nxgraph.engine.request import Request, SamplingParams


@pytest.fixture(scope="module")
def model():
    with nx.from_config(CONFIG | {"eos_token_id": None}) as model:
        yield model


def test_requests_are_counted_as_they_finish(model, monkeypatch):
    requests, seen = [Request([1], SamplingParams(count)) for count in (9, 1, 5)], []
    bar = mock.Mock(update=lambda: seen.append([request.ended for request in requests]))
    monkeypatch.setattr(running, "progress_bar", lambda *_, **__: contextlib.nullcontext(bar))
    running.run_all(model.engine, requests, lambda n: requests[n].join())
    assert seen == [[False, True, False], [False, True, True], [True, True, True]]


def test_an_error_keeps_its_place(model):
    requests = [nx.Error("refused"), Request([1], SamplingParams(2))]
    assert running.run_all(model.engine, requests, lambda n: requests[n].join() or n) == [requests[0], 1]


def test_an_interrupted_batch_keeps_its_finished_results(model):
    prompts, counts, steps = [[1], [2], [3], [4]], [2, 30, 1, 30], []
    expected, caught = model.generate(prompts, max_new_tokens=counts), threading.Event()
    waiting, join = threading.Event(), Request.join

    def join_and_tell(request):
        if request.tokens[0] == 2:
            waiting.set()
        join(request)

    def interrupt_the_tenth(batch):
        steps.append(batch)
        if len(steps) == 10 and waiting.wait(60):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            caught.wait(60)

    with model.engine.watching(interrupt_the_tenth), mock.patch.object(Request, "join", join_and_tell):
        with pytest.raises(KeyboardInterrupt, match=r"2 of 4 prompts had finished.*\.results") as raised:
            model.generate(prompts, max_new_tokens=counts)
        caught.set()
    assert raised.type is KeyboardInterrupt
    assert raised.value.results == [expected[0], None, expected[2], None]
    assert model.cache_usage()[0].held == 0
