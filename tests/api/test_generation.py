"""Padding, lengths, buckets, stale pages and bad input, on a tiny Llama."""

import json
import shutil

import matrix
import numpy as np
import pytest
import tiny
import torch

import nxgraph as nx
from nxgraph.backends import pjrt
from nxgraph.backends.protocol import Bucketing, PoolMemory
from nxgraph.engine import core

BOUND = 1e-4  # ten times what float32 summation order costs on this model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny.save(folder, **tiny.LLAMA)


@pytest.fixture(scope="module", params=["kernels", "portable"])
def model(request, saved):
    with nx.load(saved[0], kernels=request.param == "kernels", buckets=[16, 32], max_length=64) as model:
        yield model


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32])
def test_decoding_equals_the_reference_through_every_bucket(model, saved, length):
    prompt = tiny.prompt(length)
    completion = model.generate(prompt, max_new_tokens=20, logprobs=101)
    assert completion.tokens == tiny.greedy(saved[1], prompt, 20)
    expected = torch.tensor(tiny.logits(saved[1], prompt + completion.tokens)).log_softmax(-1)[
        length - 1 : -1
    ]
    found = [[step[token] for token in range(101)] for step in completion.top_logprobs]
    np.testing.assert_allclose(found, expected, atol=BOUND)
    assert completion.logprobs == [max(step.values()) for step in completion.top_logprobs]


def test_logits_hidden_states_and_scores(model, saved):
    prompts = [tiny.prompt(64), tiny.prompt(1)]
    results = zip(
        prompts, model.logits(prompts), model.hidden_states(prompts), model.score(prompts), strict=True
    )
    for prompt, logits, hidden, score in results:
        expected = tiny.logits(saved[1], prompt)
        np.testing.assert_allclose(logits, expected, atol=BOUND)
        states = saved[1].model(torch.tensor([prompt])).last_hidden_state[0].detach()
        np.testing.assert_allclose(hidden, states, atol=BOUND)
        logprobs = torch.tensor(expected).log_softmax(-1).numpy()
        np.testing.assert_allclose(score, logprobs[np.arange(len(prompt) - 1), prompt[1:]], atol=BOUND)
        assert logits.dtype == hidden.dtype == score.dtype == np.float32


@pytest.mark.parametrize("kernels", [True, False])
def test_a_long_prompt_prefills_in_chunks(tmp_path, kernels):
    reference = tiny.save(tmp_path, **tiny.LLAMA | {"max_position_embeddings": 1024})
    prompt = tiny.prompt(700)
    with nx.load(tmp_path, kernels=kernels, buckets=[400]) as model:
        np.testing.assert_allclose(model.logits(prompt), tiny.logits(reference, prompt), atol=2 * BOUND)


@matrix.parametrize(
    [("float32", True), ("bfloat16", True), ("float32", False)],
    dtype=["float32", "bfloat16", "float16"],
    kernels=[True, False],
)
def test_a_row_does_not_depend_on_its_neighbours(saved, dtype, kernels):
    with nx.load(saved[0], dtype=dtype, kernels=kernels, max_length=128) as model:
        for lengths in [(64, 63), (64, 1)]:
            prompts = [tiny.prompt(length) for length in lengths]
            for prompt, together in zip(prompts, model.logits(prompts), strict=True):
                assert np.isfinite(together).all()
                np.testing.assert_array_equal(together, model.logits(prompt))


@pytest.mark.parametrize(("length", "new"), [(60, 4), (63, 1), (64, 0)])
def test_the_limit_ends_a_completion(model, saved, length, new):
    completion = model.generate(tiny.prompt(length), max_new_tokens=10)
    assert (completion.tokens, completion.finish_reason) == (
        tiny.greedy(saved[1], tiny.prompt(length), new),
        "length",
    )


def test_the_last_bucket_covers_a_limit_between_buckets(saved):
    with nx.load(saved[0], max_length=50, buckets=[16, 32, 64]) as model:
        assert model.generate(tiny.prompt(40)).tokens == tiny.greedy(saved[1], tiny.prompt(40), 10)


def test_nan_in_unused_pages_reaches_no_result(model, saved):
    kernels = model.programs.platform.bucketing is Bucketing.RAGGED
    with nx.load(saved[0], kernels=kernels, buckets=[16, 32], max_length=64) as fresh:
        runner = fresh.engine.core.runner
        stale = np.nan if kernels else 2.0**127  # Off the kernels, a page stores this mark in place of NaN.
        runner.pools = [runner.backend.put([np.full(pool.shape, stale, np.float32)]) for pool in runner.pools]
        prompts = [tiny.prompt(3), tiny.prompt(17), tiny.prompt(1)]
        assert fresh.generate(prompts, max_new_tokens=5) == model.generate(prompts, max_new_tokens=5)


def test_the_portable_cache_grows_without_losing_a_page(saved, monkeypatch):
    monkeypatch.setitem(core._FIRST_BYTES, PoolMemory.GROWING, 1)
    with nx.load(saved[0], kernels=False, max_length=64, max_batch=1) as model:
        before = model.engine.core.runner.pools[0].shape
        assert model.generate(tiny.prompt(9), max_new_tokens=20).tokens == tiny.greedy(
            saved[1], tiny.prompt(9), 20
        )
        assert model.engine.core.runner.pools[0].shape > before


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_step_does_not_copy_the_pool(saved, kernels, rows):
    with nx.load(saved[0], kernels=kernels, kv_tokens=2**16) as model:
        programs = model.programs
        module = programs.step(programs.buckets.step(rows, 1))
    temporaries = pjrt.devices("cpu", 1).compile(module.proto).get_compiled_memory_stats().temp_size_in_bytes
    assert temporaries < 2**16 * programs.pools.token_bytes / 10


def test_the_cache_keeps_within_the_machines_memory(saved, monkeypatch):
    monkeypatch.setattr("nxgraph.util.host.available_memory", lambda: 2**30)
    config = tiny.LLAMA | {"model_type": "llama", "max_position_embeddings": 2**22}
    with nx.from_config(config) as model:
        assert 0.85 * 2**30 < model.max_length * model.programs.pools.token_bytes <= 0.9 * 2**30
        assert model.cache_usage()[0].capacity * 16 == model.max_length
        with pytest.raises(nx.Error, match=f"memory has room for the KV cache of {model.max_length}"):
            model.generate([1] * (model.max_length + 1))


def test_each_prompt_has_its_own_settings(model):
    prompts = [tiny.prompt(n) for n in (5, 9, 2)]
    settings = dict(max_new_tokens=[3, 0, 7], temperature=[0, 1, 0.7], top_k=[0, 3, None], seed=[1, 2, 3])
    alone = [
        model.generate(p, **{name: values[n] for name, values in settings.items()})
        for n, p in enumerate(prompts)
    ]
    assert model.generate(prompts, **settings) == alone
    assert [len(completion.tokens) for completion in alone] == [3, 0, 7]


def test_prompts_may_be_arrays(model):
    expected = model.generate([[4, 5], [6, 7]], max_new_tokens=2)
    assert model.generate(np.array([[4, 5], [6, 7]]), max_new_tokens=2) == expected
    assert model.generate([np.array([4, 5]), torch.tensor([6, 7])], max_new_tokens=2) == expected
    assert model.generate(np.array([4, 5]), max_new_tokens=np.int64(2)) == expected[0]


def test_the_generation_config_gives_the_defaults(saved, tmp_path):
    greedy = tiny.greedy(saved[1], [1, 2], 8)
    assert greedy[2] not in greedy[:2]
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    defaults = dict(eos_token_id=[2, greedy[2]], do_sample=True, top_k=1, max_new_tokens=6)
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    with nx.load(tmp_path) as model:
        stopped = model.generate([1, 2])
        assert (stopped.tokens, stopped.finish_reason) == (greedy[:3], "stop")
        assert model.generate([1, 2], top_k=0, temperature=5, seed=0).tokens != greedy[:3]
        longer = model.generate([1, 2], min_new_tokens=6).tokens
        assert len(longer) == 6
        assert longer[:2] == greedy[:2]
        assert not {2, greedy[2]} & set(longer)


@pytest.mark.parametrize(
    ("given", "defaults", "temperature"),
    [
        ({}, dict(temperature=0.6), 0),
        ({}, dict(temperature=0, do_sample=True), 0),
        (dict(top_k=5), dict(temperature=0.6), 0.6),
        (dict(top_k=5), dict(temperature=0), 1),
        (dict(top_k=5, temperature=0), dict(temperature=0.6, do_sample=True), 0),
    ],
)
def test_what_makes_a_request_sample(given, defaults, temperature):
    assert nx.api.settings.for_prompts([given], defaults, [9])[0].temperature == temperature


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ([[1], []], {}, "prompt 1: the prompt is empty"),
        (None, {}, "a prompt is"),
        ("text", {}, "no tokenizer"),
        ([1, 101], {}, "101 is not a token id.* 0 to 100"),
        ([-1], {}, "-1 is not a token id"),
        ([1.5], {}, "1.5 is not a token id"),
        ([1] * 65, {}, "65 tokens.*limit of 64"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"top_k": 2.5}, "top_k"),
        ([1], {"min_p": "a"}, "min_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens=3"),
        ([[1], [2]], {"seed": [1]}, "1 values for 2 prompts"),
        ([1], {"stop": [""]}, "stop"),
        ([1], {"max_tokens": 3}, "did you mean max_new_tokens"),
    ],
)
def test_bad_input_is_refused_before_any_work(model, monkeypatch, prompt, settings, message):
    with monkeypatch.context() as patch, pytest.raises(nx.Error, match=message):
        patch.setattr(model.engine, "submit", lambda _: pytest.fail("work was started"))
        model.generate(prompt, **settings)
    assert len(model.generate([1], max_new_tokens=2).tokens) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 257}, "limit of 256"),
        ({"max_length": 64, "kv_tokens": 32}, "cannot hold"),
        ({"kv_tokens": 2**40}, "kv_tokens"),
        ({"max_batch": 0}, "max_batch"),
        ({"buckets": [0]}, "bucket"),
        ({"dtype": "int8"}, "dtype"),
        ({"quantize": "int3"}, "quantize"),
        ({"tp": 0}, "tp"),
        ({"backend": "tpu"}, "backend"),
    ],
)
def test_bad_load_options_are_refused(saved, options, message):
    with pytest.raises(nx.Error, match=message):
        nx.load(saved[0], **options)


def test_a_closed_model_says_so(saved):
    with nx.load(saved[0]) as model:
        pass
    model.close()
    with pytest.raises(nx.Error, match="closed"):
        model.generate([1])
