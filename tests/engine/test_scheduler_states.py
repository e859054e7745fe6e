"""Arrivals, cancellations, evictions, forks and rollbacks in any order, against a small pool."""

import functools
from collections import Counter

import numpy as np
import pytest
import tiny
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import nxgraph as nx
from nxgraph.engine.cache.pages import SCRATCH
from nxgraph.engine.request import Request, Settings
from nxgraph.engine.scheduler import Scheduler

LIMIT = 80
LONGROPE = dict(
    rope_type="longrope",
    rope_theta=100.0,
    factor=2.0,
    original_max_position_embeddings=40,
    short_factor=[1.0] * 5,
    long_factor=[3.0] * 5,
)
CONFIGS = {
    "plain": {"model_type": "llama"},
    "two-windows": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
    },
    "longrope": {"model_type": "llama", "rope_parameters": LONGROPE},
}
STEMS = [tiny.prompt(60, seed) for seed in range(2)]


def pick(items, which):
    return items[which % len(items)]


class Oracle:
    """Drafts that are right up to a point, so that steps both keep and roll back."""

    def __init__(self, alone):
        self.alone, self.wrong_at = alone, 0

    def propose(self, room):
        drafts = {}
        for request, most in room.items():
            truth = self.alone(tuple(request.tokens[: request.prompt_length]), request.settings)[0]
            ahead = truth[len(request.new_tokens) :][:most]
            drafts[request] = [(token + (n == self.wrong_at)) % 101 for n, token in enumerate(ahead)]
        return drafts

    def forget(self, request):
        pass


class Machine(RuleBasedStateMachine):
    def __init__(self, runner, alone, seen):
        super().__init__()
        self.alone, self.seen, self.requests, self.cancelled = alone, seen, [], set()
        self.scheduler = Scheduler(runner, Oracle(alone))
        runner.step = functools.partial(self.checked_step, runner)

    def checked_step(self, runner, bucket, pieces, taps):
        for row, ids, _ in pieces:
            self.seen["borrowed"] += row.borrowed
            for window, pool in self.scheduler.cache.pools.items():
                for position in range(row.computed, row.computed + len(ids)):
                    page = row.tables[window][position // 16]
                    assert pool.holders[page] == 1, "a shared page is written"
                    assert page not in pool._prefix, "a page on offer is written"
        return type(runner).step(runner, bucket, pieces, taps)

    def add(self, tokens, new, seed, **options):
        new = min(new, LIMIT - len(tokens))
        request = Request(tokens, Settings(new, temperature=seed / 2, key=seed, logprobs=0), **options)
        self.requests.append(request)
        self.scheduler.add(request, caller=seed)

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.integers(1, 60),
        new=st.sampled_from([1, 6, 30]),
        seed=st.integers(0, 2),
        keep=st.booleans(),
    )
    def arrive(self, stem, length, new, seed, keep):
        self.add(stem[:length], new, seed, keep=keep)

    @precondition(lambda self: self.scheduler.busy)
    @rule(which=st.integers(0, 99))
    def stop_reading(self, which):
        pick([*self.scheduler.running, *self.scheduler.waiting], which).unread = True

    @precondition(lambda self: self.scheduler.paused)
    @rule(which=st.integers(0, 99))
    def read_again(self, which):
        request = pick([request for request in self.requests if request in self.scheduler.paused], which)
        self.seen["resumed"] += 1
        request.unread = False
        self.scheduler.resume(request)

    @precondition(lambda self: self.scheduler.kept)
    @rule(which=st.integers(0, 99), back=st.integers(0, 20), token=st.integers(0, 3), keep=st.booleans())
    def fork(self, which, back, token, keep):
        parent = pick(list(self.scheduler.kept), which)
        tokens = [*parent.tokens[: min(LIMIT - 2, max(0, len(parent.tokens) - back))], token]
        self.seen["forks"] += 1
        self.add(tokens, 6, 0, parent=parent, keep=keep)

    @precondition(lambda self: self.requests)
    @rule(which=st.integers(0, 99))
    def cancel(self, which):
        request = pick(self.requests, which)
        if not request.done.done():
            self.cancelled.add(request)
        self.scheduler.cancel(request)

    @precondition(lambda self: self.scheduler.busy)
    @rule(steps=st.integers(1, 6), wrong_at=st.integers(0, 7))
    def step(self, steps, wrong_at):
        self.scheduler.drafter.wrong_at = wrong_at
        for _ in range(steps):
            self.scheduler.step()
            self.seen["preempted"] += any(request.new_tokens for request in self.scheduler.waiting)
            self.every_page_is_accounted_for()

    @invariant()
    def every_page_is_accounted_for(self):
        rows = [request.row for request in self.requests if request.row]
        for window, pool in self.scheduler.cache.pools.items():
            assert pool.holders == Counter(
                page for row in rows for page in row.tables[window] if page != SCRATCH
            )
            assert sorted([*pool.holders, *pool.idle, *pool._free]) == list(range(1, pool._untouched))
            assert pool._untouched <= pool.limit

    def teardown(self):
        for request in self.requests:
            request.unread = False
            self.scheduler.resume(request)
        while self.scheduler.busy:
            self.scheduler.step()
        for request in self.requests:
            if request not in self.cancelled:
                request.done.result(0)
                tokens, logprobs = self.alone(
                    tuple(request.tokens[: request.prompt_length]), request.settings
                )
                assert request.new_tokens == tokens
                np.testing.assert_array_equal(request.logprobs, logprobs)
            self.scheduler.cancel(request)
        assert not any(usage.held for usage in self.scheduler.cache.usage())


@pytest.mark.parametrize("name", CONFIGS)
def test_any_order_of_events_gives_solo_results(name):
    config, seen = tiny.LLAMA | CONFIGS[name], Counter()
    with (
        nx.from_config(config, max_length=LIMIT, kv_tokens=112, max_batch=4) as model,
        nx.from_config(config, max_length=LIMIT, prefix_reuse=False) as solo,
    ):

        @functools.cache
        def alone(prompt, request_settings):
            solo.engine.submit([request := Request(list(prompt), request_settings)])
            request.done.result()
            return request.new_tokens, request.logprobs

        runner = model.engine.scheduler.runner
        run_state_machine_as_test(
            lambda: Machine(runner, alone, seen),
            settings=settings(max_examples=40, stateful_step_count=40, phases=[Phase.generate]),
        )
    assert min(seen["borrowed"], seen["forks"], seen["preempted"], seen["resumed"]) > 0
