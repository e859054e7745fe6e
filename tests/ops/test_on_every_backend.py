"""Operations that are composed of others also run on Neuron, and inside a model."""

import matrix
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import nxgraph as nx
from nxgraph import nn


def composed(x, ids):
    """Work within each row of `x`, which is [rows, 16]."""
    square = x.reshape(-1, 4, 4)
    solved = nx.solve_triangular(square / 4 + 2 * nx.eye(4), square, lower=True).flatten(1)
    moved = nx.roll(x, 3, 1) + nx.tile(x[:, :8], 2) + x.clip(-1, 1).cumprod(1) + nx.round(x * nx.pi)
    smooth = nx.softplus(x) + nx.logaddexp(x, -nx.inf) + nx.logsumexp(nx.shard(x, 1), 1, keepdims=True)
    return solved + moved + smooth + nx.one_hot(((ids << 2) >> 1) & 15, 16)


def test_neuron_computes_what_the_cpu_does(neuron):
    x, ids = np.random.default_rng(0).normal(size=(5, 16)), np.arange(5)
    assert_allclose(nx.jit(composed, backend="neuron", tp=2)(x, ids), nx.jit(composed)(x, ids), atol=1e-5)


def test_a_right_shift_is_exact_on_neuron(neuron):
    x, shifts = (
        np.random.default_rng(0).integers(-(2**31), 2**31, (50, 1), "i4"),
        np.arange(-1, 34, dtype="i4"),
    )
    assert_array_equal(nx.jit(nx.right_shift, backend="neuron")(x, shifts), x >> shifts)


@nx.architecture("composed")
def model(cfg, w, ids, cache):
    x = nn.embedding(w["table"], ids, 20, 16)
    return composed(nx.tap("x", x), ids), lambda x: nn.head(w["head"], x, 20), cache


@matrix.parametrize([3], tp=[1, 3])
def test_a_model_may_use_them(tp):
    config, prompt = {"model_type": "composed", "vocab_size": 20}, [3, 19, 0, 7, 7]
    with nx.from_config(config, tp=tp, max_length=16) as loaded:
        expected = nx.jit(composed)(loaded.taps(prompt)["x"], np.array(prompt))
        assert_allclose(loaded.hidden_states(prompt), expected, atol=1e-5)
