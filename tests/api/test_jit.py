"""nx.jit, operations on plain arrays, and what a mistake looks like."""

import collections
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nxgraph as nx
from nxgraph.api import jit as jitting
from nxgraph.backends import pjrt
from nxgraph.graph.weights import Manifest

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def compiles(monkeypatch):
    seen, compile = [], pjrt.Devices.compile
    monkeypatch.setattr(pjrt.Devices, "compile", lambda *args: seen.append(1) or compile(*args))
    return seen


def test_arguments_and_results_may_be_nested():
    @nx.jit
    def f(inputs, pair, *, scale, name):
        total = inputs["a"][0] + inputs["a"][1][0] + pair.right
        return {"total": [total * scale, (total, pair.left)], "pair": Pair(name, None), "constant": X}

    out = f({"a": [X, (X + 1,)], "unused": X}, Pair(X, np.float32(2)), scale=2, name="n")
    assert (list(out), type(out["total"]), type(out["total"][1])) == (
        ["total", "pair", "constant"],
        list,
        tuple,
    )
    assert out["pair"] == Pair("n", None) and out["pair"].left == "n"
    assert_array_equal([out["total"][0], *out["total"][1], out["constant"]], [4 * X + 6, 2 * X + 3, X, X])


def test_the_order_of_a_dicts_keys_does_not_mix_its_arrays():
    f = nx.jit(lambda d: d["a"] - d["b"])
    assert_array_equal(f({"a": X, "b": 2 * X}), f({"b": 2 * X, "a": X}))


def test_only_new_shapes_types_and_fixed_values_trace_again():
    traces = []
    f = nx.jit(lambda x, scale: traces.append(1) or x * scale)
    for x, scale in [(X, 2), (X + 1, 2), (X.astype(float), 2), (X, np.nan), (X, float("nan"))]:
        assert_array_equal(f(x, scale), x * scale)
    assert len(traces) == 2
    assert f(X.astype(int), 2).dtype == np.int32 and f(X.astype(int), 2.0).dtype == np.float32
    assert [np.signbit(f(X + 1, zero)).all() for zero in (0.0, -0.0)] == [False, True]


def test_results_are_arrays_of_their_own():
    x = X.copy()
    a, b = nx.jit(lambda x: (x, x))(x)
    a += 1
    x += 2
    assert_array_equal(b, X)


def test_arrays_in_any_memory_order_and_functions_without_any():
    f = nx.jit(lambda x: x + 0)
    for x in (X.T, X[::-1, ::2], np.broadcast_to(X[0], (4, 3))):
        assert_array_equal(f(x), x)
    assert nx.jit(lambda: "nothing")() == "nothing"


def test_a_jitted_function_inside_another_is_inlined():
    inner = nx.jit(lambda x: x * 2)
    assert_array_equal(nx.jit(lambda x: inner(x) + 1)(X), 2 * X + 1)


def test_operators_equal_numpys_from_either_side():
    def arithmetic(x, n):
        y, m = X + 1, np.array([1, 2, 3], np.int32)
        floats = [x + y, y - x, 2 * x, y / (x + 1), 7 // (x + 1), y % (x + 1), 2**x, x**2, y.T @ x, x @ y.T]
        tests = [x < y, y <= x, 2 > x, x >= 2, y == x, x != 1, ~(x > 1) | (x > 4), True & (x > 1)]  # noqa: SIM300
        methods = [
            -x,
            +x,
            abs(-x),
            x.T,
            x.clip(1, 3),
            x.cumsum(1),
            x.swapaxes(0, 1),
            x.flatten(),
            x.var(1, ddof=1),
        ]
        return floats + tests + methods + [n & m, m | n, 1 ^ n, np.maximum(x, 2), np.abs(-x), list(x)[-1]]

    n = np.array([6, 5, 3], np.int32)
    for got, expected in zip(nx.jit(arithmetic)(X, n), arithmetic(X, n), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "a, b, result",
    [
        ("bfloat16", 2.5, "bfloat16"),
        ("bfloat16", np.sqrt(2), "bfloat16"),
        ("float16", np.float32(2), "float32"),
        ("float16", np.ones(3, int), "float16"),
        ("int8", 2, "int8"),
        ("int8", np.ones(3, int), "int32"),
        ("int32", 2.5, "float32"),
        ("bool", 2, "int32"),
    ],
)
def test_promotion(a, b, result):
    outputs = nx.jit(lambda x: (x * b, b * x)).lower(X.astype(a)).module.outputs
    assert [str(spec.dtype) for spec in outputs] == [result] * 2


def test_a_cast_rounds():
    x = np.array([1.001, 257], np.float32)
    for dtype in (nx.bfloat16, nx.float16):
        assert_array_equal(nx.jit(lambda x, to: x.astype(to).astype("float32"))(x, dtype), x.astype(dtype))


def test_log1p_and_expm1_keep_their_precision_near_zero():
    x = np.concatenate([np.geomspace(1e-20, 80, 400), -np.geomspace(1e-20, 0.99, 400)]).astype(np.float32)
    np.testing.assert_allclose(nx.log1p(x), np.log1p(x.astype(float)), rtol=1e-6)
    np.testing.assert_allclose(nx.expm1(x), np.expm1(x.astype(float)), rtol=1e-6)


def test_an_operation_on_plain_arrays_computes_at_once():
    assert type(nx.exp(X)) is np.ndarray
    assert_array_equal(nx.sum(X, axis=np.int64(1)), X.sum(1))
    assert_array_equal(nx.concatenate([X, [[7, 8, 9]]]), np.concatenate([X, [[7, 8, 9]]]))
    assert_array_equal(nx.top_k(X, 1), ([[2], [5]], [[2], [2]]))
    assert_array_equal(nx.zeros(np.int64(2)), [0, 0])
    assert_array_equal(nx.floor_divide([1.0, -1.0], 0), [np.inf, -np.inf])


def test_other_values_reuse_the_program(compiles):
    for n in range(3):
        assert_array_equal(nx.take(np.arange(17) + n, np.array([n, -1])), [2 * n, 16 + n])
    assert len(compiles) == 1


def test_a_known_index_is_checked_and_a_traced_one_is_clamped():
    with pytest.raises(nx.Error, match="indices from 0 to 3 do not fit axis 1"):
        nx.take(X, indices=np.array([0, 3]), axis=1)
    assert_array_equal(nx.jit(lambda x, at: x[0, at])(X, np.array([-9, -1, 9])), [0, 2, 2])


def test_the_programs_used_longest_ago_are_dropped(monkeypatch):
    monkeypatch.setattr(jitting, "_PROGRAMS_KEPT", 2)
    traces = []
    f = nx.jit(lambda x, key: traces.append(key) or x)
    for key in "abacab":
        f(X, key)
    assert traces == list("abcb")


def test_threads_trace_and_run_at_the_same_time():
    f = nx.jit(lambda x, n: nx.shard(x, 1).sum() * n, tp=2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: (f(X + i, i % 3), nx.max(X + i)), range(40)))
    assert results == [((15 + 6 * i) * (i % 3), 5 + i) for i in range(40)]


def escaped():
    kept = []
    nx.jit(kept.append).lower(X)
    return kept[0]


def branch(x):
    return x if x.sum() > 0 else -x


def assign(x):
    x[0] = 1


def bad_score(scores, head, q_pos, k_pos):
    return scores + nx.ones((7, 1, 1))


MISTAKES = [
    (lambda x: x + x.T, r"float32\[2, 3\].* and .*float32\[3, 2\].* do not broadcast"),
    (lambda x: x @ x, r"float32\[2, 3\].*sizes 3 and 2 meet"),
    (lambda x: x.reshape(4, -1), r"cannot reshape Tensor\(float32\[2, 3\]\) to \[4, -1\]"),
    (lambda x: x.sum(2), r"float32\[2, 3\]\) has no axis 2"),
    (lambda x: x[:0].max(0), r"empty axis of Tensor\(float32\[0, 3\]\)"),
    (lambda x: x[2], r"index 2 is outside axis 0 of Tensor\(float32\[2, 3\]\)"),
    (lambda x: x[0, 0, 0], r"too many indices for Tensor\(float32\[2, 3\]\)"),
    (lambda x: x[x > 0], r"bool\[2, 3\].*use nx.where"),
    (lambda x: x[x[0]], r"float32\[3\].*indices are integers"),
    (lambda x: x[:0][x.argmax()], "which is empty"),
    (lambda x: x[[0, 1], [0, 1, 2]], r"int32\[2\].*int32\[3\].*do not broadcast"),
    (lambda x: x[: x.argmax()], "needs Python integers"),
    (lambda x: nx.take_along_axis(x, nx.zeros((3, 1), int), 1), r"int32\[3, 1\].*float32\[2, 3\]"),
    (lambda x: nx.concatenate([x, x.T]), r"float32\[2, 3\].*float32\[3, 2\]"),
    (lambda x: nx.stack([x, x[0]]), r"float32\[2, 3\].*float32\[3\]"),
    (lambda x: nx.einsum("ij,jk", x), r"does not fit .*float32\[2, 3\]"),
    (lambda x: nx.pad(x, -1), r"padding Tensor\(float32\[2, 3\]\)"),
    (lambda x: nx.top_k(x, 4), r"top 4 of Tensor\(float32\[2, 3\]\)"),
    (lambda x: x.astype("bfloat16") + x.astype("float16"), r"bfloat16\[2, 3\].*float16\[2, 3\].*astype"),
    (lambda x: x & x, r"not defined for Tensor\(float32\[2, 3\]\)"),
    (lambda x: nx.where(x, 1, 0), r"bool condition, not Tensor\(float32\[2, 3\]\)"),
    (lambda x: x.astype("complex64"), "cannot hold complex64"),
    (lambda x: x.astype("int8") + 300, "do not fit int8"),
    (lambda x: x + [[1], [2, 3]], "cannot make an array of this list"),
    (lambda x: float(x[0, 0]), r"float32\[\]\) has no value"),
    (lambda x: np.sum(x), r"float32\[2, 3\]\) has no value"),
    (lambda x: np.arctan(x), r"float32\[2, 3\]\) has no value"),
    (lambda x: nx.arange(3) ** -1, r"int32\[3\]\) has no negative power"),
    (lambda x: nx.Weights(Manifest(nx.float32)).tensor("gain", 3, init="one"), "init is one of"),
    (lambda x: x * nx.Weights(Manifest(nx.float32))["gain"], r"'gain' only names weights.*w.tensor"),
    (lambda x: x + escaped(), r"float32\[2, 3\]\) escaped"),
    (lambda x: list(nx.Weights(Manifest(nx.float32))["layers"]), "cannot loop over the weights 'layers'"),
    (branch, r"Tensor\(bool\[\]\) has no value while tracing, so Python's `if`.*nx.where"),
    (assign, r"float32\[2, 3\]\) is immutable"),
]


def assert_raises_at(culprit, message, run):
    with pytest.raises(nx.Error, match=message) as caught:
        run()
    line = max(line for *_, line in culprit.__code__.co_lines() if line)
    assert str(caught.value).endswith(f" (test_jit.py:{line})") and str(caught.value).count(".py:") == 1
    assert (__file__, line) in [frame[:2] for frame in map(tuple, traceback.extract_tb(caught.tb)[-4:])]


@pytest.mark.parametrize("function, message", MISTAKES)
def test_a_mistake_names_the_users_line_and_the_shapes(function, message):
    assert_raises_at(function, message, lambda: nx.jit(function)(X))


def test_a_mistake_in_a_score_function_names_that_function():
    attend = nx.jit(lambda x: nx.nn.attention(x, x, x, score=bad_score))
    assert_raises_at(bad_score, r"float32\[7, 1, 1\].*do not broadcast", lambda: attend(X[None]))


def test_mistakes_outside_a_trace():
    tensor, same = escaped(), nx.jit(lambda x: x)
    for run, message in [
        (lambda: tensor + 1, "escaped"),
        (lambda: same(tensor), "escaped"),
        (lambda: nx.add(X, X.T), "do not broadcast"),
        (lambda: same({1}), "takes arrays, hashable values"),
    ]:
        with pytest.raises(nx.Error, match=rf"{message}.*\(test_jit.py:{run.__code__.co_firstlineno}\)$"):
            run()
    with pytest.raises(nx.Error, match="do not fit int32"):
        same(np.array([2**40]))
    with pytest.raises(nx.Error, match="takes a function"):
        nx.jit(X)
    with pytest.raises(nx.Error, match="tp"):
        nx.jit(abs, tp=0)(X)
    assert_array_equal(same(X), X)


def test_calls_that_share_input_buffers_keep_their_own_values():
    identity = nx.jit(lambda x, scale, empty: (x, x * scale, empty))
    double = nx.jit(lambda x: x * 2)

    def call(n):
        x = np.full((3, 2), n, np.float32).T
        return identity(x, np.float32(n), X[:0])[:2], double(x)

    with ThreadPoolExecutor(4) as pool:
        for n, ((same, squared), doubled) in enumerate(list(pool.map(call, range(200)))):
            assert (same == n).all() and (squared == n * n).all() and (doubled == 2 * n).all()
