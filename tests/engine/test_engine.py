"""Batching, prefix reuse, speculation and faults. None may change a result or lose a page."""

import _thread
import asyncio
import gc
import itertools
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import matrix
import numpy as np
import pytest
import safetensors.numpy
import tiny

import nxgraph as nx
from nxgraph.engine import engine as worker
from nxgraph.engine.request import Request, SamplingParams

WINDOWED = tiny.LLAMA | {"sliding_window": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.save(folder, **tiny.LLAMA)
    return folder


@pytest.fixture(scope="module")
def solo(folder):
    with nx.load(folder, prefix_reuse=False) as model:
        yield model


@pytest.fixture
def model(folder):
    with nx.load(folder) as model:
        yield model
        assert [usage.held for usage in model.cache_usage()] == [0]


def record_steps(model):
    """Each step from now on, as the number of tokens that each of its requests has in it."""
    steps = []
    model.engine.core.on_step = lambda batch: steps.append([len(chunk.token_ids) for chunk in batch.chunks])
    return steps


def pause(model):
    """Hold the engine until the event is set."""
    go = threading.Event()
    model.engine.call(lambda: go.wait(60))
    return go


def test_a_request_joins_between_steps(model, solo):
    scheduler = model.engine.core.scheduler
    first, second = Request(tiny.prompt(5), SamplingParams(10)), Request([7], SamplingParams(4))
    steps = record_steps(model)
    scheduler.add(first)
    for _ in range(3):
        model.engine.core.step()
    scheduler.add(second)
    while scheduler.busy:
        model.engine.core.step()
    assert first.new_tokens == solo.generate(tiny.prompt(5), max_new_tokens=10).tokens
    assert second.new_tokens == solo.generate([7], max_new_tokens=4).tokens
    assert steps == [[5], [1], [1], *[[1, 1]] * 4, *[[1]] * 3]


def test_a_long_prompt_prefills_between_the_others_tokens():
    with nx.from_config(tiny.LLAMA | {"model_type": "llama", "max_position_embeddings": 2048}) as model:
        steps = record_steps(model)
        model.generate([[1], tiny.prompt(1100)], max_new_tokens=[5, 1])
        assert steps == [[1, 511], [1, 511], [1, 78], [1], [1]]


def test_threads_share_batches(model, solo):
    prompts, steps, go = [tiny.prompt(n) for n in (3, 4, 5, 4)], record_steps(model), pause(model)
    with ThreadPoolExecutor(4) as threads:
        generations = list(threads.map(lambda prompt: model.submit(prompt, max_new_tokens=6), prompts))
        go.set()
        assert list(threads.map(nx.Generation.result, generations)) == solo.generate(
            prompts, max_new_tokens=6
        )
    assert steps[1:] == [[1] * 4] * 5


@pytest.mark.parametrize(
    "options", [dict(), dict(kernels=False), dict(tp=2)], ids=["kernels", "portable", "tp2"]
)
def test_requests_that_outgrow_the_pool_are_recomputed(folder, solo, options):
    prompts = [tiny.prompt(10, seed) for seed in range(4)]
    settings = dict(max_new_tokens=40, temperature=1, seed=3)
    with nx.load(folder, kv_tokens=80, max_length=64, **options) as model:
        steps = record_steps(model)
        assert model.generate(prompts, **settings) == solo.generate(prompts, **settings)
        assert sum(map(sum, steps)) > 4 * 49


def test_a_thousand_prompts_keep_their_order(model, solo):
    prompts = [tiny.prompt(1 + n % 7, n % 10) for n in range(1000)]
    expected = [solo.generate(prompt, max_new_tokens=3) for prompt in prompts[:70]]
    assert model.generate(prompts, max_new_tokens=3) == (expected * 15)[:1000]


def test_the_hosts_work_in_a_step_does_not_grow_with_the_queue(folder):
    def lines_run(waiting):
        with nx.load(folder, max_batch=2) as model:
            scheduler, lines, outer = model.engine.core.scheduler, [], sys.gettrace()
            for _ in range(waiting):
                scheduler.add(Request([1], SamplingParams(2)))

            def trace(frame, *_):
                lines.append(
                    frame.f_globals.get("__name__", "").startswith(("nxgraph.engine", "nxgraph.runner"))
                )
                return trace

            for tracer in (outer, trace):  # the first round compiles
                sys.settrace(tracer)
                model.engine.core.step(), model.engine.core.step()
            sys.settrace(outer)
            return sum(lines)

    assert lines_run(1000) == lines_run(10) > 0


def test_a_prompt_that_does_not_fit_is_not_hashed_every_step(folder, monkeypatch):
    with nx.load(folder, kv_tokens=256) as model:
        cache, opened = model.engine.core.scheduler.cache, []
        open_row = cache.open
        monkeypatch.setattr(
            cache, "open", lambda *args, **named: opened.append(len(args[0])) or open_row(*args, **named)
        )
        model.generate([tiny.prompt(60), tiny.prompt(220)], max_new_tokens=[100, 1])
        assert opened == [60, 220, 220, 220]  # beside the first one's prefill, after it, and once it fits


def test_a_blocked_prompt_starts_once_it_can_share_pages(folder):
    with nx.load(folder, kv_tokens=256) as model:
        steps = record_steps(model)
        model.generate([tiny.prompt(190)] * 2, max_new_tokens=3)
        assert steps == [[190], [1, 14], [1, 1], [1]]


@pytest.mark.parametrize("options", [dict(), dict(kernels=False)], ids=["kernels", "portable"])
@pytest.mark.parametrize("reuse", [True, False])
def test_a_long_prompt_waits_until_every_pool_has_room(reuse, options):
    windows = dict(model_type="qwen2", use_sliding_window=True, max_window_layers=1)
    config = WINDOWED | windows | {"max_position_embeddings": 2048}
    with nx.from_config(config, kv_tokens=2048, buckets=[2048], prefix_reuse=reuse, **options) as model:
        steps = record_steps(model)
        model.generate([tiny.prompt(512), tiny.prompt(1792)], max_new_tokens=[40, 2])
        assert sum(map(sum, steps)) == 512 + 39 + 1792 + 1


def test_threads_take_turns_and_each_keeps_its_order(folder):
    with nx.load(folder, max_batch=1) as model:
        order, go = [], pause(model)
        requests = [Request([1], SamplingParams(1), watch=lambda _, n=n: order.append(n)) for n in range(50)]
        model.engine.submit(requests[:40])
        for request in requests[40:48]:
            model.engine.submit([request])
        with ThreadPoolExecutor(1) as other:
            other.submit(model.engine.submit, requests[48:]).result()
        go.set()
        requests[47].done.result()
        assert order == [0, 48, 1, 49, *range(2, 48)]


def test_steps_go_on_while_many_cancelled_requests_end(model, monkeypatch):
    monkeypatch.setattr(worker, "_ENDED_AT_ONCE", 10)
    steps, go, ended_after = record_steps(model), pause(model), []
    many = [
        Request([2], SamplingParams(9), on_end=lambda: ended_after.append(len(steps))) for _ in range(100)
    ]
    spared = model.submit([1], max_new_tokens=20)
    model.engine.submit(many)
    model.engine.cancel(many)
    go.set()
    spared.result()
    assert steps == [[1]] * 20
    assert len(ended_after) == 100
    assert max(map(ended_after.count, ended_after)) <= 20


def test_a_shared_prefix_and_earlier_turns_are_not_computed_again(model, solo):
    system, steps = tiny.prompt(64), record_steps(model)
    answer = model.generate([*system, 1, 2], max_new_tokens=15).tokens
    for prompt, computed in [([*system, 3], 1), ([*system, 1, 2, *answer, 4, 5], 3), (system, 16)]:
        steps.clear()
        assert model.generate(prompt, max_new_tokens=3, logprobs=2) == solo.generate(
            prompt, max_new_tokens=3, logprobs=2
        )
        assert steps[0] == [computed]


def test_the_oldest_idle_pages_go_first(folder):
    with nx.load(folder, kv_tokens=80, max_length=48) as model:
        prompts, steps = [tiny.prompt(33, seed) for seed in range(3)], record_steps(model)
        for n in (0, 1, 0, 2, 0, 1):
            model.generate(prompts[n], max_new_tokens=1)
        assert steps == [[33], [33], [1], [33], [1], [33]]


def test_a_window_frees_its_pages():
    with nx.from_config(WINDOWED | {"model_type": "mistral"}) as model:
        scheduler, held = model.engine.core.scheduler, []
        scheduler.add(Request([1], SamplingParams(200)))
        while scheduler.busy:
            model.engine.core.step()
            held.append(scheduler.cache.usage()[0].held)
        assert max(held) == 2


@matrix.parametrize(
    [("lookup", {}), ("itself", {}), ("unrelated", {})],
    draft=["lookup", "itself", "unrelated"],
    options=[{}, dict(kernels=False, tp=2)],
)
def test_speculation_changes_no_token(tmp_path, draft, options):
    vocabulary = 3 if draft == "lookup" else 101  # with few ids, phrases recur
    tiny.save(tmp_path / "itself", "mistral", **WINDOWED | {"vocab_size": vocabulary})
    tiny.save(tmp_path / "unrelated", "mistral", seed=1, **WINDOWED)
    prompts = [tiny.prompt(5, 0, vocabulary) * 3, tiny.prompt(3, 0, vocabulary) * 5]
    settings = dict(
        max_new_tokens=17, temperature=[0, 0.8], repetition_penalty=[0.2, 1.1], seed=1, logprobs=0
    )
    with nx.load(tmp_path / "itself", max_length=64, **options) as plain:
        expected = plain.generate(prompts, **settings)
    source = draft if draft == "lookup" else tmp_path / draft
    with nx.load(tmp_path / "itself", max_length=64, draft=source, **options) as model:
        steps = record_steps(model)
        found = model.generate(prompts, **settings)
        assert [usage.held for usage in model.cache_usage()] == [0]
    assert [completion.tokens for completion in found] == [completion.tokens for completion in expected]
    np.testing.assert_allclose(
        [c.logprobs for c in found], [c.logprobs for c in expected], atol=1e-4 if options else 0
    )
    assert any(1 < count < 15 for step in steps for count in step)  # guesses, as a prompt has 15 tokens
    assert draft != "itself" or len(steps) < 9


def test_a_draft_model_keeps_no_prefixes_when_told_not_to(folder):
    with nx.load(folder, draft=folder, prefix_reuse=False, kv_tokens=256) as model:
        model.generate(tiny.prompt(40), max_new_tokens=4)
        (usage,) = model.engine.core.scheduler.drafter.core.scheduler.cache.usage()
        assert (usage.held, usage.idle, usage.capacity) == (0, 0, 256 // usage.page_size)


@pytest.mark.parametrize("fault", ["raises", "not finite"])
def test_a_draft_model_that_fails_is_dropped_with_one_warning(folder, solo, tmp_path, fault):
    tiny.save(tmp_path, **tiny.LLAMA)
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    weights["model.norm.weight"][:] = np.nan
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    with nx.load(folder, draft=tmp_path) as model:
        draft = model.engine.core.scheduler.drafter
        if fault == "raises":
            draft.core.on_step = lambda *_: 1 / 0
        add, asked = draft.core.scheduler.add, []
        draft.core.scheduler.add = lambda guess: asked.append(guess) or add(guess)
        with pytest.warns(UserWarning, match="draft model failed") as warnings:
            found = [model.generate([1, 2], max_new_tokens=9) for _ in range(2)]
    assert found == [solo.generate([1, 2], max_new_tokens=9)] * 2
    assert len(warnings) == len(asked) == 1


def test_a_draft_model_needs_the_same_vocabulary(folder, tmp_path):
    tiny.save(tmp_path, **tiny.LLAMA | {"vocab_size": 90})
    with pytest.raises(nx.Error, match=r"90.*101"):
        nx.load(folder, draft=tmp_path)


class Digits:
    bos_token = None

    def decode(self, tokens, **_):
        return "".join(f"{token} " for token in tokens)


def hold_after_first_token(model):
    """Keep requests from finishing until the event is set."""
    core, go = model.engine.core, threading.Event()
    step = core.step
    core.step = lambda: go.wait(0.01) if core.scheduler.running and not go.is_set() else step()
    return go


def test_an_abandoned_stream_frees_its_pages(model):
    model.tokenizer, go = Digits(), hold_after_first_token(model)
    for _ in model.stream([1, 2]):
        assert model.cache_usage()[0].held == 1
        break
    assert model.cache_usage()[0].held == 0
    go.set()
    assert len(model.generate([1], max_new_tokens=2).tokens) == 2


def test_cancelling_frees_pages_and_spares_the_others(model, solo):
    go = hold_after_first_token(model)
    cancelled, timed_out, spared = (model.submit([n], max_new_tokens=9) for n in (1, 2, 3))
    cancelled.cancel()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(timed_out, 0.01))
    for generation in (cancelled, timed_out):
        with pytest.raises(nx.Error, match="cancelled"):
            generation.result()
    go.set()
    assert spared.result() == solo.generate([3], max_new_tokens=9)


def settle(model):
    """Wait until the engine has nothing to do."""
    model.cache_usage()
    while thread := model.engine._thread:
        thread.join()


async def past_deadline(generation):
    await asyncio.wait_for(generation, 0)


async def cancelled_before_it_starts(generation):
    task = asyncio.ensure_future(generation)
    task.cancel()
    await task


async def gathered_and_cancelled(generation):
    gathered = asyncio.gather(generation)
    gathered.cancel()
    await gathered


@pytest.mark.parametrize("wait", [past_deadline, cancelled_before_it_starts, gathered_and_cancelled])
def test_a_wait_that_never_starts_ends_the_request(model, wait):
    hold_after_first_token(model)
    generation = model.submit([1])
    with pytest.raises((TimeoutError, asyncio.CancelledError)):
        asyncio.run(wait(generation))
    assert "cancelled" in str(generation.request.done.exception(60))


def test_tasks_give_a_generations_result_or_its_error(model, solo):
    async def main():
        go, generation = pause(model), model.submit([1], max_new_tokens=3)
        failing = model.submit([2])
        tasks = [asyncio.create_task(each) for each in (generation, generation, failing)]
        await asyncio.sleep(0)
        failing.cancel()
        go.set()
        return *await asyncio.gather(*tasks, return_exceptions=True), await generation

    first, second, error, late = asyncio.run(main())
    assert first == second == late == solo.generate([1], max_new_tokens=3)
    assert isinstance(error, nx.Error)


def test_a_dropped_generation_ends_its_request(model):
    hold_after_first_token(model)
    request = model.submit([1]).request
    assert "cancelled" in str(request.done.exception(60))


@pytest.mark.parametrize(
    "options", [dict(max_batch=1), dict(kv_tokens=256), dict(prefix_reuse=False)], ids=str
)
def test_an_unread_stream_pauses_and_holds_nobody_up(folder, solo, options):
    settings = dict(max_new_tokens=250, temperature=1, seed=0)
    expected = solo.generate([1], **settings).tokens
    with nx.load(folder, **options) as model:
        model.tokenizer, steps, go = Digits(), record_steps(model), hold_after_first_token(model)
        stream = model.stream([1], **settings)
        first = next(stream)
        go.set()
        settle(model)
        assert len(steps) == 1 + 64
        assert model.generate([1], **settings).tokens == expected
        assert first + "".join(stream) == Digits().decode(expected)
        assert model.cache_usage()[0].held == 0


def polled(generation):
    while not generation.done():
        pass
    return generation.result()


async def awaited(generation):
    return await generation


@pytest.mark.parametrize(
    "finish",
    [nx.Generation.result, polled, asyncio.run, lambda generation: asyncio.run(awaited(generation))],
    ids=["result", "done", "task", "await"],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_generation_runs_to_its_end_for_whoever_waits(model, finish, streamed):
    model.tokenizer, go = Digits(), hold_after_first_token(model)
    generation = model.submit([1], max_new_tokens=200)
    if streamed:
        next(pieces := iter(generation))
    go.set()
    settle(model)
    assert generation.request.ended != streamed
    completion = finish(generation)
    assert len(completion.tokens) == 200
    assert not streamed or completion.text.endswith("".join(pieces))


def test_an_unread_async_stream_pauses(model):
    async def main():
        pieces = aiter(generation)
        first = await anext(pieces)
        go.set()
        settle(model)
        assert len(generation.request.new_tokens) == 1 + 64
        return first + "".join([piece async for piece in pieces])

    model.tokenizer, go = Digits(), hold_after_first_token(model)
    generation = model.submit([1], max_new_tokens=200)
    assert asyncio.run(main()) == generation.result().text


def test_closing_ends_a_paused_stream(folder):
    with nx.load(folder) as model:
        model.tokenizer, go = Digits(), hold_after_first_token(model)
        next(stream := model.stream([1]))
        go.set()
        settle(model)
    with pytest.raises(nx.Error, match="closed"):
        list(stream)


@pytest.mark.parametrize("call", ["generate", "submit", "stream"])
def test_ctrl_c_at_any_call_ends_the_request(model, call):
    """Interrupts each call that nxgraph makes in turn, until the caller would wait."""
    model.tokenizer, kept = Digits(), []
    hold_after_first_token(model)
    start = {
        "generate": model.generate,
        "submit": model.submit,
        "stream": lambda ids: next(model.stream(ids)),
    }
    for moment in itertools.count():
        calls, reached = itertools.count(), []

        def interrupt(frame, event, _, moment=moment, calls=calls, reached=reached):
            is_ours = event == "call" and frame.f_back.f_globals["__name__"].startswith("nxgraph.")
            # Python drops an interrupt that lands in a finaliser, and these may run as one.
            if is_ours and frame.f_code.co_name not in ("<genexpr>", "__del__"):
                name = frame.f_code.co_qualname
                if name == "Output.add_waiter" or next(calls) == moment:
                    reached.append(name)
                    signal.raise_signal(signal.SIGINT)

        try:
            gc.disable()  # Any library's callback for a collection would drop the interrupt too.
            sys.setprofile(interrupt)
            kept.append(start[call]([1]))
        except KeyboardInterrupt as error:
            kept.append(error)  # as a shell does, which keeps every frame alive
        finally:
            sys.setprofile(None)
            gc.enable()
        if not reached:
            return kept.pop().cancel()
        assert not model.engine.call(lambda: model.engine.core.scheduler.busy).result(), reached
        if reached == ["Output.add_waiter"]:
            return


def test_ctrl_c_frees_pages(model, solo, monkeypatch):
    go = hold_after_first_token(model)

    def interrupted(request):
        while not model.engine.core.scheduler.running:
            go.wait(0.01)
        _thread.interrupt_main()
        go.wait(1)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Request, "join", interrupted)
        model.generate([[1], [2]])
    assert model.cache_usage()[0].held == 0
    go.set()
    assert model.generate([1], max_new_tokens=3) == solo.generate([1], max_new_tokens=3)


def test_an_exception_in_a_callback_fails_its_request_alone(model, solo):
    failing, other = (
        Request([1], SamplingParams(5), watch=lambda token: 1 / 0),
        Request([2], SamplingParams(5)),
    )
    model.engine.submit([failing, other])
    assert isinstance(failing.done.exception(), ZeroDivisionError)
    other.done.result()
    assert other.new_tokens == solo.generate([2], max_new_tokens=5).tokens


@pytest.mark.parametrize("read", [list, nx.Generation.result])
def test_a_tokenizer_that_fails_on_the_last_text_fails_its_request_alone(model, solo, read):
    go, model.tokenizer = pause(model), Digits()
    other = model.submit([2], max_new_tokens=5)
    model.tokenizer = object()
    failing = model.submit([1], max_new_tokens=0)
    go.set()
    assert other.result().tokens == solo.generate([2], max_new_tokens=5).tokens
    with pytest.raises(AttributeError, match="decode"):
        read(failing)


def test_there_is_no_text_to_stream_without_a_tokenizer(model):
    for start in (model.stream, model.submit):
        with pytest.raises(nx.Error, match="no tokenizer"):
            list(start([1]))


class Panic(BaseException):
    pass


@pytest.mark.parametrize("error", [ZeroDivisionError, Panic])
def test_a_failed_step_leaves_the_model_usable(model, solo, monkeypatch, error):
    def fail(*_):
        raise error

    prompt = tiny.prompt(40)
    model.generate(prompt, max_new_tokens=1)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(model.engine.core, "on_step", fail)
        model.generate(prompt)
    assert model.generate(prompt, max_new_tokens=3) == solo.generate(prompt, max_new_tokens=3)


def test_bad_input_can_fail_its_request_alone(model, solo):
    bad, good = model.generate([[999], [1]], max_new_tokens=3, return_errors=True)
    assert isinstance(bad, nx.Error)
    assert good == solo.generate([1], max_new_tokens=3)


@pytest.mark.parametrize("kernels", [True, False])
def test_non_finite_logits_fail_their_request_alone(tmp_path, kernels):
    """The two prompts share pages that were computed in one chunk with the NaN."""
    reference = tiny.save(tmp_path, **tiny.LLAMA | {"max_position_embeddings": 1024})
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][100] = np.nan
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    sound = tiny.prompt(40, vocabulary=100)
    with nx.load(tmp_path, kernels=kernels, buckets=[1024]) as model:
        with pytest.raises(nx.BatchError, match=r"prompt 0: .*not finite") as failure:
            model.generate([sound + [100] * 480, sound], max_new_tokens=1)
        assert failure.value.results[1].tokens == tiny.greedy(reference, sound, 1)
        assert model.generate(sound, max_new_tokens=1).tokens == tiny.greedy(reference, sound, 1)
        for read in (model.logits, model.hidden_states):
            with pytest.raises(nx.Error, match="not finite"):
                read([1, 100])


def test_closing_ends_the_requests_under_way(folder):
    model = nx.load(folder)
    hold_after_first_token(model)
    generation = model.submit([1])
    model.close()
    with pytest.raises(nx.Error, match="closed"):
        generation.result()


def test_a_dropped_model_is_freed_without_the_garbage_collector(folder):
    gc.disable()
    try:
        model = nx.load(folder)
        model.tokenizer = Digits()
        list(model.stream([1], max_new_tokens=2))
        runner = weakref.ref(model.engine.core.runner)
        del model
        for thread in threading.enumerate():
            if thread.name == "nxgraph":
                thread.join()
        assert runner() is None
    finally:
        gc.enable()
