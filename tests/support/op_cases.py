"""Random calls of every operation, each with the numpy function that it must equal."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import scipy.special
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nxgraph as nx
from nxgraph.util import tree

FLOATS = [nx.float32, nx.float32, nx.bfloat16, nx.float16]
INTEGERS = [nx.int32, nx.int32, np.dtype("int8"), np.dtype("uint8"), np.dtype("uint32")]
BOOL = [np.dtype(bool)]
NUMBERS, BITS, ANY = FLOATS + INTEGERS, INTEGERS + BOOL, FLOATS + INTEGERS + BOOL
REALS = FLOATS + [nx.int32]
TOLERANCE = {nx.float32: 2e-6, nx.float16: 2**-9, nx.bfloat16: 2**-6}


class Call(NamedTuple):
    args: tuple
    kwargs: dict

    @property
    def arrays(self):
        return [leaf for leaf in tree.leaves(self) if isinstance(leaf, np.ndarray)]

    def on(self, function, arrays):
        """Call `function` with `arrays` in place of the drawn arrays."""
        rest = iter(arrays)
        args, kwargs = tree.map_leaves(lambda x: next(rest) if isinstance(x, np.ndarray) else x, self)
        return function(*args, **kwargs)


def call(*args, **kwargs):
    return Call(args, kwargs)


def examples(strategy, count):
    """Draw first and run later, so that all the examples share one compile."""
    found = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(strategy)
    def collect(example):
        found.append(example)

    collect()
    assert len(found) == count
    return found


class Draw:
    """Makes uniform choices from one drawn seed, because hypothesis's first few examples are trivial."""

    def __init__(self, draw, name):
        self.draw = draw
        self.random = np.random.default_rng([draw(st.integers(0, 2**32)), *name.encode()])

    def of(self, *options):
        return options[self.random.integers(len(options))]

    def int(self, low, high):
        return int(self.random.integers(low, high + 1))

    def shape(self, least=0, empty=False):
        sizes = [1, 2, 3, 4, 5, 6, 7] * 2 + [0] * empty
        return tuple(self.of(*sizes) for _ in range(max(least, self.of(0, 1, 1, 2, 2, 2, 3, 3))))

    def array(self, dtypes=ANY, shape=None, *, least=0, empty=False, finite=False):
        """Draw multiples of 1/4, which are exact and often tie, and sometimes infinities and NaN."""
        dtype, shape = self.of(*dtypes), self.shape(least, empty) if shape is None else shape
        values = self.random.integers(-9 * (dtype.kind != "u"), 10, shape)
        if dtype in FLOATS:
            values = values / 4
            if not finite and self.of(False, False, True):
                odd = self.random.choice([np.nan, np.inf, -np.inf], shape)
                values = np.where(self.random.random(shape) < 0.2, odd, values)
        return np.asarray(values > 0 if dtype in BOOL else values, dtype)

    def smaller(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.of(n, n, 1) for n in shape[self.of(0, 0, 1, 3) :])

    def axis(self, x, extra=0):
        return self.int(-x.ndim - extra, x.ndim + extra - 1)

    def axes(self, x):
        some = tuple(axis for axis in range(x.ndim) if self.of(True, False))
        return self.of(None, some, *[self.axis(x)] * 3) if x.ndim else None

    def indices(self, size, shape):
        return np.asarray(self.random.integers(-size, size, shape), nx.int32)


CASES = {}


class Case(NamedTuple):
    function: object
    reference: object
    calls: st.SearchStrategy
    count: int


def case(names, reference=None, count=6, function=None):
    def register(make):
        for name in names.split():
            calls = st.composite(lambda draw, name: make(Draw(draw, name)))(name)
            CASES[name] = Case(function or getattr(nx, name), reference or getattr(np, name), calls, count)

    return register


def unary(dtypes):
    return lambda d: call(d.array(dtypes, empty=True))


def binary(dtypes, finite=False, second=lambda y: y):
    def make(d):
        x = d.array(dtypes, empty=True, finite=finite)
        y = d.of(*[np.asarray(second(d.array([x.dtype], d.smaller(x.shape), finite=finite)), x.dtype)] * 3, 3)
        return call(x, y) if x.dtype not in BOOL or np.ndim(y) else call(x, True)

    return make


case("exp log sqrt tanh sin cos log1p expm1 isnan isfinite", count=3)(unary(REALS))
case("rsqrt", lambda x: 1 / np.sqrt(x), 3)(unary(REALS))
case("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3)(unary(REALS))
case("erf", np.vectorize(math.erf, otypes=[float]), 3)(unary(REALS))
case("abs sign negative square floor ceil", count=3)(unary(NUMBERS))
case("softplus", lambda x: np.logaddexp(x, 0), 3)(unary(REALS))
case("round")(lambda d: call(d.array(NUMBERS, empty=True), d.of(0, 0, 1)))
case("invert", count=3)(unary(BITS))
case("logical_not asarray zeros_like ones_like", count=3)(unary(ANY))
case("add subtract multiply maximum minimum", count=4)(binary(NUMBERS))
case("equal not_equal less less_equal greater greater_equal logical_and logical_or", count=3)(binary(ANY))
case("bitwise_and bitwise_or bitwise_xor", count=3)(binary(BITS))
case("left_shift right_shift", count=4)(binary(INTEGERS))
case("divide logaddexp", count=4)(binary(REALS))
case("remainder floor_divide")(binary(NUMBERS, finite=True))
case("power")(binary(REALS, finite=True, second=np.abs))
case("outer", count=3)(lambda d: call(d.array([nx.float32]), d.array([nx.float32], (d.int(1, 5),))))
case("astype", lambda x, dtype: x.astype(dtype))(lambda d: call(abs(d.array(REALS, finite=True)), d.of(*ANY)))
case("zeros ones", count=2)(lambda d: call(d.shape(empty=True), dtype=d.of(*ANY)))
case("full", count=3)(lambda d: call(d.shape(), fill_value=d.of(1, 2.5), dtype=d.of(*ANY)))
case("full_like", count=3)(lambda d: call(d.array(), 3))
case("arange", count=4)(lambda d: call(d.int(-5, 5), d.int(-9, 9), d.of(1, 2, -1, -3)))
case("eye", count=4)(lambda d: call(d.int(0, 4), d.of(None, d.int(0, 4)), k=d.int(-2, 2), dtype=d.of(*ANY)))
case("tile")(lambda d: call(d.array(empty=True), d.of(d.int(0, 3), (d.int(1, 3), 2), (2, 1, 1, d.int(1, 2)))))
case("tril triu", count=3)(lambda d: call(d.array(least=2), k=d.int(-2, 2)))
case("replicate", lambda x: x, 3)(unary(ANY))
case("tap", lambda x: x, 1, lambda x: nx.tap("x", x))(unary(ANY))


@case("shard", lambda x, axis: x)
def _(d):
    return call(x := d.array(least=1), d.axis(x))


@case("where")
def _(d):
    x = d.array(NUMBERS)
    return call(d.array(BOOL, d.smaller(x.shape)), x, d.of(0, d.array([x.dtype], d.smaller(x.shape))))


@case("clip", count=4)
def _(d):
    x = d.array(REALS)
    return call(x, min=d.of(None, -1, d.array([x.dtype], d.smaller(x.shape))), max=d.of(None, 1))


@case("sum any all")
def _(d):
    return call(x := d.array(empty=True), axis=d.axes(x), keepdims=d.of(True, False))


@case("max min")
def _(d):
    return call(x := d.array(), axis=d.axes(x), keepdims=d.of(True, False))


@case("prod mean", count=4)
def _(d):
    return call(x := d.array(REALS, least=1), d.axis(x), keepdims=d.of(True, False))


@case("var std", count=3)
def _(d):
    return call(x := d.array(REALS, finite=True), d.axes(x), keepdims=d.of(True, False), ddof=d.of(0, 1))


@case("argmax argmin", count=4)
def _(d):
    return call(x := d.array(least=1), axis=d.of(None, d.axis(x), d.axis(x)), keepdims=d.of(True, False))


@case("cumsum cumprod", count=4)
def _(d):
    return call(x := d.array(least=1), axis=d.of(None, d.axis(x), d.axis(x)))


@case("logsumexp", scipy.special.logsumexp)
def _(d):
    return call(x := d.array(REALS, least=1), axis=d.axes(x), keepdims=d.of(True, False))


def _one_hot(x, num_classes, dtype, axis):
    return np.moveaxis(x[..., None] == np.arange(num_classes), -1, axis).astype(dtype)


@case("one_hot", _one_hot)
def _(d):
    return call(x := d.array(INTEGERS, empty=True), d.int(0, 9), dtype=d.of(*ANY), axis=d.axis(x, extra=1))


def _solve_triangular(a, b, lower, unit_diagonal):
    a = np.tril(a) if lower else np.triu(a)
    return np.linalg.solve(np.where(np.eye(a.shape[-1]) * unit_diagonal, 1, a), b)


@case("solve_triangular", _solve_triangular, 9)
def _(d):
    batch, size = d.shape()[:2], d.int(1, 7)
    a = d.array(FLOATS, (*batch, size, size), finite=True)
    a = np.where(np.eye(size), d.of(-2, 4), a / 4).astype(a.dtype)
    b = d.array([a.dtype], d.of((size,), *[(*d.smaller(batch), size, d.int(1, 3))] * 3), finite=True)
    return call(a, b, lower=d.of(True, False), unit_diagonal=d.of(True, False))


def _top_k(x, k):
    order = np.lexsort((-np.nan_to_num(x.astype(float)), ~np.isnan(x)))[..., :k]
    return np.take_along_axis(x, order, -1), order


@case("top_k", _top_k, 3)
def _(d):
    return call(x := d.array(NUMBERS, least=1), d.int(1, min(3, x.shape[-1])))


@case("broadcast_to", count=4)
def _(d):
    return call(d.array(shape=d.smaller(shape := d.shape(empty=True))), shape)


@case("reshape", count=16)
def _(d):
    x, shape = d.array(least=1), [1]
    for size in x.shape:
        for factor in {4: [2, 2], 6: d.of([2, 3], [3, 2])}.get(size, [size]):
            shape = d.of([*shape, factor], [*shape[:-1], shape[-1] * factor])
    shape[d.int(0, len(shape) - 1)] = -1
    return call(x, d.of(shape, shape, shape[::-1]))


@case("expand_dims", count=3)
def _(d):
    return call(x := d.array(), d.axis(x, extra=1))


@case("squeeze", count=4)
def _(d):
    x = d.array(shape=(d.of(1, 3), 1, d.of(1, 5)))
    return call(x, axis=d.of(None, 1, (-2,)))


@case("transpose", count=4)
def _(d):
    return call(x := d.array(least=2), axes=d.of(None, d.random.permutation(x.ndim).tolist()))


@case("swapaxes moveaxis", count=4)
def _(d):
    return call(x := d.array(least=3), d.axis(x), d.axis(x))


@case("flip", count=4)
def _(d):
    return call(x := d.array(), d.axes(x))


@case("roll")
def _(d):
    x, shifts = d.array(least=1, empty=True), (d.int(-9, 9), d.int(-9, 9))
    return call(x, d.of(shifts[0], shifts), axis=d.of(None, d.axis(x), d.axis(x), (d.axis(x), d.axis(x))))


@case("concatenate")
def _(d):
    axis = d.axis(x := d.array(least=1, empty=True))
    shape = list(x.shape)
    shape[axis] = d.int(0, 3)
    return call([x, d.array([x.dtype], shape), x][: d.int(1, 3)], axis=axis)


@case("stack", count=4)
def _(d):
    return call([x := d.array(), d.array([x.dtype], x.shape)], axis=d.axis(x, extra=1))


@case("chunk", np.split, 3)
def _(d):
    axis = d.axis(x := d.array(least=1))
    return call(x, d.of(*[n for n in range(1, 8) if x.shape[axis] % n == 0]), axis)


@case("repeat")
def _(d):
    return call(x := d.array(least=1), d.int(0, 3), axis=d.of(None, d.axis(x), d.axis(x)))


@case("pad")
def _(d):
    x = d.array(least=1, empty=True)
    pairs = [d.of((0, 0), (d.int(0, 2), d.int(0, 2))) for _ in x.shape]
    return call(x, d.of(pairs, pairs, 1, (0, 2)), constant_values=d.of(0, 1))


@case("take", count=8)
def _(d):
    x = d.array(least=1)
    axis = d.of(None, d.axis(x), d.axis(x))
    return call(x, d.indices(x.size if axis is None else x.shape[axis], d.shape()[:2]), axis=axis)


@case("take_along_axis", count=8)
def _(d):
    axis = d.axis(x := d.array(least=1))
    shape = [d.of(n, n, 1) for n in x.shape]
    shape[axis] = d.int(1, 4)
    return call(x, d.indices(x.shape[axis], shape), axis)


def _scatter(x, indices, values):
    x = x.copy()
    x[indices] = values
    return x


@case("scatter", _scatter)
def _(d):
    x = d.array(least=1)
    rows = (d.random.permutation(len(x))[: d.int(1, 4)] - d.of(0, len(x))).astype(nx.int32)
    return call(x, rows, d.array([x.dtype], d.smaller(rows.shape + x.shape[1:])))


@case("basic_indexing", lambda x, key: x[key], 16, lambda x, key: x[key])
def _(d):
    x = d.array(least=1, empty=True)
    return call(x, d.draw(hnp.basic_indices(x.shape, allow_newaxis=True)))


@case("advanced_indexing", lambda x, key: x[key], 12, lambda x, key: x[key])
def _(d):
    x, shape, key = d.array(least=3), d.shape()[:2], []
    for size in x.shape:
        index = d.indices(size, d.smaller(shape))
        key += [d.of(index, index, d.int(-size, size - 1), slice(None), slice(None), slice(None, None, -2))]
        key += d.of([], [], [], [None])
    return call(x, tuple(key))


@case("matmul", count=8)
def _(d):
    batch, (m, k, n) = d.shape()[:1], d.shape(3, empty=True)
    left, right = d.of((k,), (m, k), (*batch, m, k)), d.of((k,), (k, n), (*d.smaller(batch), k, n))
    return call(a := d.array(REALS, left, finite=True), d.array([a.dtype], right, finite=True))


@case("einsum", count=14)
def _(d):
    sizes, dtype = dict(zip("ijkl", d.shape(4), strict=True)), d.of(nx.float32, nx.int32)
    terms = ["".join(d.of(*sizes) for _ in range(d.int(1, 3))) for _ in range(d.of(1, 2, 2, 2, 3))]
    result = "".join(d.random.permutation(sorted(set("".join(terms))))[: d.int(0, 3)])
    dots = d.of("", "", "...")
    shapes = [[d.of(1, 2)] * bool(dots) + [sizes[label] for label in term] for term in terms]
    equation = ",".join(dots + term for term in terms) + d.of("", *[f"->{dots}{result}"] * 3)
    return call(equation, *(d.array([dtype], shape, finite=True) for shape in shapes))


def assert_equals_reference(name, call, result):
    """The reference runs in float64, and its result is compared in the operands' own type."""
    floats = [x.dtype for x in call.arrays if x.dtype in FLOATS] or [nx.float32]
    wide = [x.astype(float) if x.dtype in FLOATS else x for x in call.arrays]
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        expected = tree.leaves(call.on(CASES[name].reference, wide))
    for got, wanted in zip(tree.leaves(result), map(np.asarray, expected), strict=True):
        narrow = {"float64": floats[0], "int64": nx.int32, "uint64": np.dtype("uint32")}
        dtype, note = narrow.get(wanted.dtype.name, wanted.dtype), f"{name}: {call}"
        if name in ("sum", "cumsum", "cumprod") and call.arrays[0].dtype == "uint8":
            dtype = nx.int32
        assert (got.shape, got.dtype) == (wanted.shape, dtype), note
        bound = TOLERANCE.get(dtype, 0)
        got, wanted = got.astype(float), wanted.astype(dtype).astype(float)
        np.testing.assert_allclose(got, wanted, rtol=bound, atol=bound / 4, err_msg=note)
