"""The kernels for recurrent layers, against their portable definition on the same runs."""

import numpy as np
import pytest
from kernel_programs import assert_matches_portable, normal, run

from nxgraph.nn.recurrence.kinds import Convolution, LinearAttention
from nxgraph.nn.recurrence.slots import recurrent_op

# Each run is (tokens, source, destination): a new sequence, a step in place, a fork of a state that is
# also read by the run after it, and a chunk that leaves a snapshot on its way.
RUNS = [(5, 0, 1), (1, 2, 2), (2, 3, 4), (1, 3, 5), (1, 6, 7), (19, 7, 6)]
TOKENS, SLOTS = 32, 8


def integers():
    counts = [count for count, _, _ in RUNS]
    rows = np.repeat([(*each[1:], end) for each, end in zip(RUNS, np.cumsum(counts), strict=True)], counts, 0)
    return np.pad(rows, [(0, TOKENS - len(rows)), (0, 0)]).T.astype(np.int32, order="C")


def layer(kind):
    def function(w, pool, sources, destinations, ends, *operands):
        named = {f"operand{n}": x for n, x in enumerate(operands)}
        return recurrent_op(pool, sources, destinations, ends, kind, **named)

    return function


def attention_arrays(heads, key_heads, keys, values, decays):
    q, k = (normal(TOKENS, key_heads, keys, seed=seed) / keys**0.5 for seed in range(2))
    others = (
        normal(TOKENS, heads, values),
        -abs(normal(TOKENS, heads, decays)) / 8,
        abs(normal(TOKENS, heads)) / 4,
    )
    return normal(SLOTS, heads, keys, values), *integers(), q, k, *others


@pytest.mark.parametrize(
    ("delta", "sizes"), [(True, (4, 2, 33, 131, 1)), (True, (3, 3, 17, 5, 17)), (False, (6, 1, 1, 64, 1))]
)
def test_linear_attention(delta, sizes):
    assert_matches_portable(
        layer(LinearAttention(delta, delta, 0.7)), *attention_arrays(*sizes), work=["kernel:linear_attention"]
    )


@pytest.mark.parametrize(
    ("size", "channels", "activation"), [(4, 523, "silu"), (2, 1, None), (9, 16, "relu")]
)
def test_convolution(size, channels, activation):
    fixed = [normal(size, channels), *([normal(channels)] if activation else [])]
    arrays = normal(SLOTS, size - 1, channels), *integers(), normal(TOKENS, channels), *fixed
    assert_matches_portable(layer(Convolution(activation)), *arrays, work=["kernel:convolution"])


def large_results():
    """Of a layer that is divided among threads."""
    return run(layer(LinearAttention(True, True, 1.0)), *attention_arrays(4, 2, 33, 131, 1))
