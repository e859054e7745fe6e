"""How pools are stored: the buffers that layers share, and `kv_dtype`."""

import harness
import matrix
import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph import nn, registry
from nxgraph.backends import pjrt
from nxgraph.backends.protocol import PoolMemory
from nxgraph.engine import core
from nxgraph.programs import pools
from nxgraph.programs.batch import PageCopy


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def model_of(layers, *, parallel=False, **options):
    """A model of attention layers alone. `layers` has the keywords of each one's `cache.attend`."""

    @nx.architecture("attention-only")
    def function(cfg, w, ids, cache):
        x = first = nn.embedding(w["table"], ids, 101, 32)
        heads, _ = nx.heads(2, 2)
        for n, keywords in enumerate(layers):
            q, k, v = (nn.linear(w[f"{name}{n}"], first if parallel else x, (heads, 16)) for name in "qkv")
            out, cache = cache.attend(q, k, v, **keywords)
            x = x + nx.replicate(out).flatten(1)
        return x, lambda x: nn.head(w["head"], x, 101), cache

    return nx.from_config({"model_type": "attention-only"}, max_length=256, **options)


def fading(scores, head, q_pos, k_pos):
    return scores - 0.1 * (head + 1) * (q_pos - k_pos)


def temporary_bytes(model, tokens):
    module = model.programs.step(model.programs.buckets.step(tokens, 1))
    return pjrt.devices("cpu", 1).compile(module.proto).get_compiled_memory_stats().temp_size_in_bytes


@pytest.mark.parametrize("parallel", [False, True])
def test_layers_with_one_policy_share_a_buffer_that_is_never_copied(parallel):
    layers, prompt = [{}, dict(window=40), dict(score=fading), dict(window=40)], tiny.prompt(70)
    with (
        model_of(layers, parallel=parallel, kv_tokens=2**14) as model,
        model_of(layers, parallel=parallel, kernels=False) as portable,
    ):
        np.testing.assert_allclose(model.logits(prompt), portable.logits(prompt), atol=1e-4)
        buffers = model.engine.core.runner.pools
        assert [buffer.shape[1] for buffer in buffers] == [4, 4]
        assert max(temporary_bytes(model, n) for n in (1, 8)) < min(np.prod(x.shape) for x in buffers)


def test_a_shared_buffer_has_a_largest_size(monkeypatch):
    with model_of([{}] * 3) as model:
        expected, (spec,) = (
            model.logits(tiny.prompt(20)),
            model.programs.pools.specs(model.programs.pool_sizes),
        )
    monkeypatch.setattr(pools, "_MAX_SHARED_BYTES", spec.nbytes - 1)
    with model_of([{}] * 3) as model:
        np.testing.assert_array_equal(model.logits(tiny.prompt(20)), expected)
        assert [buffer.shape[1] for buffer in model.engine.core.runner.pools] == [4, 2]


def test_a_score_function_keeps_mixed_steps_and_its_results_in_them():
    prompts = [tiny.prompt(n) for n in (5, 200, 30)]
    with model_of([dict(score=fading), {}], prefix_reuse=False) as model:
        alone, batches = [model.logits(prompt) for prompt in prompts], harness.record_batches(model)
        for found, expected in zip(model.logits(prompts), alone, strict=True):
            np.testing.assert_array_equal(found, expected)
        assert max(len(batch.chunks) for batch in batches) > 1


@matrix.parametrize(
    [("bfloat16", True), ("int8", True), ("int8", False)],
    kv_dtype=["bfloat16", "float16", "int8"],
    kernels=[True, False],
)
def test_kv_dtype(kv_dtype, kernels):
    head_bytes, error = {"bfloat16": (64, 0.03), "float16": (64, 0.004), "int8": (34, 0.06)}[kv_dtype]
    options = dict(tp=2) if kernels else dict(kernels=False)
    layers, prompt = [{}, dict(score=fading)], tiny.prompt(40)
    with model_of(layers) as model:
        expected = model.logits(prompt)
    with model_of(layers, kv_dtype=kv_dtype, kv_tokens=2**15, **options) as model:
        assert 0 < np.abs(model.logits(prompt) - expected).max() < error * np.abs(expected).max()
        specs = model.programs.pools.specs(model.programs.pool_sizes)
        stored = model.tp * sum(spec.nbytes for spec in specs)
        assert (model.kv_dtype, stored) == (kv_dtype, (2**15 + 16) * 4 * head_bytes)
        assert temporary_bytes(model, 1) < stored / 10


@pytest.mark.parametrize("kernels", [True, False])
def test_a_narrow_pool_is_grown_and_its_pages_are_copied(kernels, monkeypatch):
    monkeypatch.setitem(core._FIRST_BYTES, PoolMemory.GROWING, 1)
    with model_of([{}], kv_dtype="bfloat16", kernels=kernels) as model:
        batches = harness.record_batches(model)
        first, second = (model.generate(tiny.prompt(112), max_new_tokens=40).tokens for _ in range(2))
        assert first == second
        assert kernels or batches[0].pool_sizes != batches[-1].pool_sizes
        runner, (policy,) = model.engine.core.runner, model.programs.pools.policies
        runner._copy_page(PageCopy(policy, 1, 0))
        pool = runner.backend.get(runner.pools[0])
        np.testing.assert_array_equal(pool[0], pool[1])


def test_kv_dtype_is_checked_and_follows_the_compute_type():
    with model_of([{}], dtype="float16") as model:
        assert model.kv_dtype == "float16"
    with pytest.raises(nx.Error, match='kv_dtype is "float32", "bfloat16", "float16" or "int8", not'):
        model_of([{}], kv_dtype="int4")
