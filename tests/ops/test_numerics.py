"""Operations that are composed of others, on the values where a naive formula fails."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import nxgraph as nx

EXTREMES = np.array([-nx.inf, -3e38, -1e4, -80, -20, -1e-9, 0, 1e-9, 20, 89, 1e4, 3e38, nx.inf, nx.nan], "f4")


def test_softplus_is_accurate_at_both_ends():
    x = np.concatenate([np.linspace(-85, 100, 5000, dtype="f4"), EXTREMES])
    with np.errstate(invalid="ignore"):
        assert_allclose(nx.softplus(x), np.logaddexp(x.astype(float), 0), rtol=5e-7)


def test_sums_in_log_space_neither_overflow_nor_lose_infinities():
    pairs = np.stack(np.meshgrid(EXTREMES, EXTREMES))
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp(*pairs.astype(float))
    assert_allclose(nx.logaddexp(*pairs), expected, rtol=5e-7)
    assert_allclose(nx.logsumexp(pairs, 0), expected, rtol=5e-7, atol=1e-7)


def test_logsumexp_of_nothing_is_minus_infinity():
    assert_array_equal(nx.logsumexp(np.ones((2, 0)), 1), [-np.inf, -np.inf])
    assert nx.logsumexp(np.ones((2, 0)), 0, keepdims=True).shape == (1, 0)


@pytest.mark.parametrize("dtype", [nx.bfloat16, nx.float16, nx.float32], ids=str)
def test_round_equals_numpy_to_the_bit(dtype):
    if dtype == nx.float32:
        ties = np.array([0.5, 1.5, 2.5, 2**22 + 0.5, 2**23 - 0.5, 2**23 + 1, 2**24, 2**31], "f4")
        x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), EXTREMES])
        x = np.concatenate([x, -x])
    else:
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        found, expected = nx.jit(round)(x).astype("f4"), np.round(x.astype("f4"))
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


def test_round_to_decimals():
    x = np.array([0.125, -0.375, 150, 250, 1234.567, 3e38, np.inf], "f4")
    for decimals in (2, -2):
        assert_allclose(nx.round(x, decimals), np.round(x.astype(float), decimals), rtol=2e-7)


def test_shift_operators_take_a_tensor_on_either_side():
    def shifts(x):
        return x << 2, x >> 1, 1 << x, -64 >> x, np.int32(3) << x, (x >> 1) & 0xF

    x = np.arange(-2, 34, dtype=np.int32)
    assert_array_equal(nx.jit(shifts)(x), shifts(x))


@pytest.mark.parametrize("beta", [1, 2])
def test_the_delta_rules_triangular_systems_are_solved_accurately(beta):
    """The keys range from unrelated to equal. With equal keys, the matrix's 32nd power exceeds 1e17."""
    random = np.random.default_rng(0)
    spread = np.array([0, 0.01, 0.3, 100])[:, None, None]
    keys = random.normal(size=(4, 1, 16)) + spread * random.normal(size=(4, 64, 16))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    a, b = (beta * keys @ keys.mT).astype("f4"), random.normal(size=(4, 64, 8)).astype("f4")
    expected = scipy.linalg.solve_triangular(a.astype(float), b.astype(float), lower=True, unit_diagonal=True)
    unread = np.triu(np.full((64, 64), np.nan, "f4"))
    found = nx.solve_triangular(a + unread, b, lower=True, unit_diagonal=True)
    assert_allclose(found, expected, rtol=0, atol=2e-5 * abs(expected).max())


def test_a_triangular_solve_takes_two_products_for_each_doubling():
    def products(size):
        return nx.jit(nx.solve_triangular).lower(np.eye(size), np.ones(size)).text().count(" dot(")

    assert [products(size) for size in (16, 64, 200)] == [9, 13, 17]


def test_a_batch_of_solves_is_split_like_its_matrices():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(5, 6, 6)) / 4, random.normal(size=(5, 6, 2))

    def solve(a, b):
        return nx.solve_triangular(nx.shard(a, 0), b, unit_diagonal=True)

    assert_allclose(nx.jit(solve, tp=3)(a, b), nx.jit(solve)(a, b), atol=1e-6)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda x: x << 1, "left_shift is not defined for .*float32"),
        (lambda x: (x > 0) >> True, "right_shift is not defined for .*bool"),
        (lambda x: nx.round(x, 0.5), "decimals is a Python integer"),
        (lambda x: nx.round(x.astype(int), -1), "convert it to floats"),
        (lambda x: nx.one_hot(x, 3), "one_hot takes integers"),
        (lambda x: nx.one_hot(x.argmax(0), -1), "a number of classes, not .* and -1"),
        (lambda x: nx.eye(2.5), "is not a shape"),
        (lambda x: nx.tile(x, (2, -1)), "cannot tile"),
        (lambda x: nx.roll(x, x.argmax()), "for a traced shift, use nx.take"),
        (lambda x: nx.roll(x, (1, 2, 3), (0, 1)), "one for each axis"),
        (lambda x: nx.solve_triangular(x, x), r"takes \[..., n, n\]"),
        (lambda x: nx.solve_triangular(x[:, :2], x.T), r"takes \[..., n, n\]"),
    ],
)
def test_bad_arguments_are_named(mistake, message):
    with pytest.raises(nx.Error, match=message + r".*\(test_numerics.py:"):
        nx.jit(mistake).lower(np.ones((2, 3)))
