"""A forked child gets a result or an error, and exits. Each case has a process of its own to fork."""

import subprocess
import sys

import matrix
import pytest

PRELUDE = """
import asyncio, gc, os, signal, sys, threading
import numpy as np
import nxgraph as nx

CONFIG = dict(model_type="gpt2", n_layer=1, n_embd=96, n_positions=4096, vocab_size=100, eos_token_id=None)

def in_a_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        function()
        sys.exit()
    assert (status := os.waitpid(child, 0)[1]) == 0, status

def refused(*attempts):
    for attempt in attempts:
        try:
            attempt()
        except nx.Error as error:
            assert "spawn" in str(error), error
        else:
            raise AssertionError(attempt)
"""
AFTER_USE = """
class Digits:
    bos_token = None
    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)

model, total, x = nx.from_config(CONFIG, tp=TP), nx.jit(lambda x: nx.shard(x, 0).sum(), tp=TP), np.ones(9999)
model.tokenizer = Digits()

def use():
    refused(
        lambda: model.generate([1]), lambda: model.logits([1]), lambda: next(model.stream([1])),
        model.cache_usage, lambda: total(x), lambda: total(x[1:]), lambda: nx.exp(x), lambda: nx.log(x),
        lambda: nx.jit(nx.sin, tp=4)(x), lambda: nx.from_config(CONFIG),
    )

def use_and_drop():
    global model, total
    use()
    del model, total
    gc.collect()

total(x), nx.exp(x)
in_a_child(use)
expected = model.generate([1], max_new_tokens=3)
in_a_child(use_and_drop)

def use_requests():
    refused(running.result, running.done, lambda: list(running), lambda: asyncio.run(running))
    refused(lambda: list(stream))
    use()
    running.cancel(), model.close()

running, stream = model.submit([2], max_new_tokens=4000), model.stream([3], max_new_tokens=4000)
next(stream)
in_a_child(use_requests)

def hold_locks():
    with model.engine._lock, running._output._lock, running.request.done._condition:
        held.set(), forked.wait()

held, forked = threading.Event(), threading.Event()
threading.Thread(target=hold_locks, daemon=True).start()
held.wait()
in_a_child(use_requests)
forked.set()
assert model.generate([1], max_new_tokens=3) == expected
"""


def run(code):
    done = subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


@matrix.parametrize([1], tp=[1, 2])
def test_a_child_is_refused_what_its_parent_started(tp):
    run(f"TP = {tp}" + AFTER_USE)


def test_a_child_runs_if_its_parent_has_run_nothing():
    run("f = nx.jit(nx.exp)\nin_a_child(lambda: (f(np.ones(2)), nx.from_config(CONFIG).logits([1])))")


@pytest.mark.matrix
def test_a_child_exits_cleanly_after_its_parent_has_only_loaded():
    run("model = nx.from_config(CONFIG | dict(n_embd=768, n_layer=2))\nin_a_child(lambda: None)")
