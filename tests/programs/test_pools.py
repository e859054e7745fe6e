"""How pools are stored: the buffers that layers share, and `kv_dtype`."""

import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph import nn, registry
from nxgraph.backends import pjrt
from nxgraph.programs import pools


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def model_of(layers, *, parallel=False, **options):
    """A model of attention layers alone. `layers` has the keywords of each one's `cache.attend`."""

    @nx.architecture("attention-only")
    def function(cfg, w, ids, cache):
        x = first = nn.embedding(w["table"], ids, 101, 32)
        for n, keywords in enumerate(layers):
            q, k, v = (nn.linear(w[f"{name}{n}"], first if parallel else x, (2, 16)) for name in "qkv")
            out, cache = cache.attend(q, k, v, **keywords)
            x = x + out.flatten(1)
        return x, lambda x: nn.head(w["head"], x, 101), cache

    return nx.from_config({"model_type": "attention-only"}, max_length=256, **options)


def temporary_bytes(model, tokens):
    module = model.programs.step(model.programs.buckets.step(tokens, 1))
    return pjrt.devices("cpu", 1).compile(module.proto).get_compiled_memory_stats().temp_size_in_bytes


@pytest.mark.parametrize("parallel", [False, True])
def test_layers_with_one_policy_share_a_buffer_that_is_never_copied(parallel):
    layers, prompt = [{}, dict(window=40)] * 2, tiny.prompt(70)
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
