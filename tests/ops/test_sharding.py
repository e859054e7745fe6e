"""How splits propagate, and what they cost. test_ops.py and test_nn.py run each operation on them."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from splitting import Poisoned, collectives

import nxgraph as nx
from nxgraph.graph.sharding import Sharding, reshaped

X = np.arange(40, dtype=np.float32).reshape(4, 10)


def printed(function, tp=3):
    seen = []
    nx.jit(lambda x: seen.append(repr(function(x))), tp=tp).lower(X)
    return seen[0]


@pytest.mark.parametrize(
    "function, text",
    [
        (lambda x: x, "float32[4, 10], replicated"),
        (lambda x: nx.shard(x, 1), "float32[4, 10], axis 1 split 3 x 4"),
        (lambda x: (nx.exp(nx.shard(x, 1)) + x[0]).T[None], "float32[1, 10, 4], axis 1 split 3 x 4"),
        (lambda x: nx.shard(x, 1).sum(0), "float32[10], axis 0 split 3 x 4"),
        (lambda x: nx.shard(x, 1) @ x.T, "float32[4, 4], partial sum"),
        (lambda x: x.T @ nx.shard(x, 1), "float32[10, 10], axis 1 split 3 x 4"),
        (lambda x: nx.shard(x, 0).flatten(), "float32[40], axis 0 split 3 x 20"),
        (lambda x: nx.zeros_like(nx.shard(x, 0)), "float32[4, 10], axis 0 split 3 x 2"),
        (lambda x: nx.replicate(nx.shard(x, 0)), "float32[4, 10], replicated"),
    ],
)
def test_a_tensor_prints_its_sharding(function, text):
    assert printed(function) == f"Tensor({text})"


def test_one_device_has_no_sharding():
    assert printed(lambda x: nx.shard(x, 1), tp=1) == "Tensor(float32[4, 10])"
    assert not collectives(nx.jit(lambda x: nx.shard(x, 1).sum()).lower(X))


@given(kv_heads=st.integers(1, 12), group=st.integers(1, 9), tp=st.integers(1, 64))
def test_each_query_head_is_held_once_and_beside_its_kv_head(kv_heads, group, tp):
    queries, keys = (split.partition(tp).index for split in nx.heads(kv_heads * group, kv_heads))
    assert sorted(queries[queries >= 0]) == list(range(kv_heads * group))
    beside = keys.repeat(queries.shape[1] // keys.shape[1], 1)
    assert (beside == queries // group)[queries >= 0].all()


@pytest.mark.parametrize(
    "heads, tp, queries, keys",
    [
        ((4, 2), 2, [[0, 1], [2, 3]], [[0], [1]]),
        ((6, 3), 2, [[0, 1, 2, 3], [4, 5, -1, -1]], [[0, 1], [2, -1]]),
        ((6, 2), 4, [[0, 1], [2, -1], [3, 4], [5, -1]], [[0], [0], [1], [1]]),
        ((2, 2), 3, [[0], [1], [-1]], [[0], [1], [-1]]),
    ],
)
def test_heads_pad_by_group_and_copy_kv_heads(heads, tp, queries, keys):
    assert [split.partition(tp).index.tolist() for split in nx.heads(*heads)] == [queries, keys]


@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(2, 5))
def test_a_reshape_that_is_allowed_moves_nothing_between_devices(data, factors, tp):
    def grouped():
        cuts = data.draw(st.lists(st.integers(0, len(factors)), max_size=3))
        return tuple(int(part.prod()) for part in np.split(np.array(factors), sorted(cuts)))

    def held(shape, sharding):
        whole = np.arange(np.prod(shape)).reshape(shape)
        padded = np.concatenate([whole, np.full_like(whole.take([0], sharding.axis), -1)], sharding.axis)
        return [padded.take(index, sharding.axis).ravel().tolist() for index in sharding.partition.index]

    old, new = grouped(), grouped()
    axis = data.draw(st.integers(0, len(old) - 1))
    split = data.draw(st.sampled_from([nx.split(old[axis]), nx.heads(3 * old[axis], old[axis])[1]]))
    before = Sharding(axis, split.partition(tp))
    assert reshaped(before, old, (int(np.prod(old)),))
    if after := reshaped(before, old, new):
        assert held(new, after) == held(old, before)


def test_work_along_whole_axes_needs_no_collective():
    def work(x):
        y = nx.shard(x.reshape(4, 5, 2), 1)
        y = nx.concatenate([y, nx.flip(y, 0)], 2).reshape(4, 20).reshape(2, 2, 5, 4).cumsum(3)
        y = nx.pad(y[1, :, :, ::2], [(1, 0), (0, 0), (0, 1)])[[2, 0]]
        y = nx.scatter(y, [1], nx.chunk(y, 2, 0)[0])
        return nx.take_along_axis(y, y.argmin(2, keepdims=True), 2) + nx.top_k(y, 2)[0]

    for tp in (2, 3, 4):
        assert collectives(nx.jit(work, tp=tp).lower(X)) == ["all-gather"]  # of the result
        assert_array_equal(nx.jit(work, tp=tp)(X), nx.jit(work)(X))


def test_partial_sums_share_one_all_reduce_and_count_the_rest_once():
    def parallel(x):
        split = nx.shard(x, 1)
        return x[:, :4] + (split @ x.T + 1) + (2 * split) @ split.T

    def reused(x):
        y = nx.shard(x, 1) @ x.T
        return y * y + y

    for function in (parallel, reused):
        assert collectives(nx.jit(function, tp=3).lower(X)) == ["all-reduce"]
        assert_array_equal(nx.jit(function, tp=3)(X), nx.jit(function)(X))


def test_a_partial_sum_is_right_wherever_it_is_added():
    def sums(x):
        y = nx.shard(x, 1).sum(1)
        both = y + y
        return (
            both,
            y * 2,
            both + y,
            nx.shard(x, 0).sum(1) + nx.shard(x, 1).sum(1),
            x[0] + nx.shard(x, 0).sum(),
        )

    for got, expected in zip(nx.jit(sums, tp=3)(X), nx.jit(sums)(X), strict=True):
        assert_array_equal(got, expected)


@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.parametrize("split", [nx.split(5), nx.heads(5, 1)[0], nx.heads(4, 1)[1]], ids=str)
def test_neither_padding_nor_copies_reach_a_reduction(split, tp):
    x = np.array([[-np.inf], [np.inf], [-3], [0]], np.float32).repeat(split.size, 1)
    poisoned = Poisoned(x, 1, split, tp)

    def reductions(x):
        return [x.max(1), x.min(1), x.argmax(1), x.sum(1), x.prod(1), x.mean(1), x.all(1), x[2] @ x[2]]

    results = nx.jit(lambda parts: reductions(poisoned.tensor(parts)), tp=tp)(poisoned.parts)
    for got, expected in zip(results, reductions(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_integers_are_summed_across_devices_without_an_all_reduce():
    total, x = nx.jit(lambda x: nx.shard(x, 0).sum(), tp=2), np.array([2**24, 1, 2**24])
    assert total(x) == 2**25 + 1 and collectives(total.lower(x)) == ["all-gather"]


def mismatched_heads(x):
    q, k = nx.shard(nx.ones((2, 4, 8)), 1), nx.shard(nx.ones((2, 1, 8)), 1)
    return nx.nn.attention(q, k, k)


@pytest.mark.parametrize(
    "function, message",
    [
        (
            lambda x: nx.shard(x, 0) + nx.shard(x, 1),
            r"ambiguous.*axis 0 split.*axis 1 split.*nx.shard\(x, axis\)",
        ),
        (lambda x: nx.shard(x, 0) @ nx.shard(x.T, 1), "ambiguous"),
        (lambda x: nx.shard(x, 1) * nx.shard(x, 1, nx.heads(10, 2)[0]), "ambiguous.*3 x 4.*3 x 5"),
        (lambda x: nx.shard(x, 1).reshape(4, 2, 5), r"axis 1 split 3 x 4\) to \[4, 2, 5\] cuts across"),
        (lambda x: nx.shard(x, 1)[:, :3], "cannot slice .* along its split axis"),
        (lambda x: nx.concatenate([nx.shard(x, 0), x]), "cannot concatenate .* along its split axis"),
        (mismatched_heads, r"ambiguous.*nx.heads\(query_heads, kv_heads\)"),
    ],
)
def test_an_ambiguous_sharding_names_the_reshard_to_write(function, message):
    with pytest.raises(nx.Error, match=message) as caught:
        nx.jit(function, tp=3).lower(X)
    assert "nx.replicate(x)" in str(caught.value) and "(test_sharding.py:" in str(caught.value)


def test_the_suggested_reshard_resolves_the_ambiguity():
    def resolved(x):
        rows, columns = nx.shard(x, 0), nx.shard(x, 1)
        return rows + nx.replicate(columns), rows + nx.shard(columns, 0)

    assert_array_equal(nx.jit(resolved, tp=3)(X), [2 * X, 2 * X])


@pytest.mark.parametrize(
    "mistake",
    [lambda: nx.split(0), lambda: nx.heads(4, 3), lambda: nx.heads(4, None), lambda: nx.shard(X, 0, 4)],
)
def test_bad_splits(mistake):
    with pytest.raises(nx.Error):
        mistake()


def test_tp_works_after_jax_has_started_and_beside_another_tp():
    script = """
import jax, numpy as np, nxgraph as nx
assert jax.numpy.ones(2).sum() == 2
before = jax.devices()
totals = [nx.jit(lambda x: nx.shard(x, 0).sum(), tp=tp) for tp in (4, 2, 3)]
print([float(total(np.arange(7.0))) for total in totals * 2], jax.devices() == before)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == f"{[21.0] * 6} True"
