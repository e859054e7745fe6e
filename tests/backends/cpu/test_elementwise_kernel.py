"""The kernel for elementwise arithmetic between other kernels."""

import numpy as np
import pytest
from kernel_programs import Program, assert_matches_portable, normal

import nxgraph as nx
from nxgraph import nn

FUNCTIONS = {
    nx.exp: np.exp,
    nx.log: np.log,
    nx.sqrt: np.sqrt,
    nx.rsqrt: lambda x: 1 / np.sqrt(x),
    nx.tanh: np.tanh,
    nx.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    nx.softplus: lambda x: np.logaddexp(x, 0),
    nx.negative: np.negative,
    nx.abs: np.abs,
    lambda x: nx.maximum(x, 1): lambda x: np.maximum(x, 1),
    lambda x: nx.minimum(1, x): lambda x: np.minimum(1, x),
    lambda x: 3 / x: lambda x: 3 / x,
    lambda x: nx.where(x >= 1, x, nx.where(x != x, 7, -1.0)): lambda x: np.where(
        x >= 1, x, np.where(x != x, 7, -1)
    ),
}


def after_a_kernel(x):
    """`x` times a norm of ones, which is 1."""
    return x * nn.rms_norm(None, nx.ones(1), 0)


def test_each_function_is_exact_to_float32_and_at_the_edges():
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 3000), np.linspace(0.5, 2, 1000), np.linspace(80, 90, 1000)]
    )
    x = np.concatenate([sizes, -sizes, [0, 1, np.inf, -np.inf, np.nan]]).astype(np.float32)
    program = Program(lambda w, x: [function(after_a_kernel(x)) for function in FUNCTIONS], [x])
    assert {name for name in program.work if name != "broadcast"} == {"kernel:norm", "kernel:elementwise"}
    with np.errstate(all="ignore"):
        for found, exact in zip(program(x), FUNCTIONS.values(), strict=True):
            np.testing.assert_allclose(found, exact(x.astype(np.float64)).astype(np.float32), 4e-7, 3e-38)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 2e-2)])
def test_slices_broadcasts_and_reshapes_stay_in_one_chain(dtype, tolerance):
    def function(w, x, gains):
        y = nn.rms_norm(None, x)
        a, b = nx.chunk(y, 2)
        mixed = nn.silu(a) * b + y[..., 1::2] * gains[:, None]
        flat = nn.activation("relu2", mixed - y[:, 2, None, 7:8]).flatten(1)
        return [nn.rms_norm(None, flat + a.flatten(1)), nn.rms_norm(None, b), a * 2 > b]

    arrays = normal(7, 3, 600).astype(dtype), normal(3).astype(dtype)
    program = Program(function, arrays, compute=dtype)
    assert sum("calls" in node.attrs for node in program.nodes) == 1
    assert_matches_portable(function, *arrays, work=None, tolerance=tolerance, compute=dtype)


def test_a_long_line_of_operations_is_cut_into_short_programs():
    def function(w, x):
        x = nn.rms_norm(None, x)
        for _ in range(700):
            x = x - 0.001 * nx.tanh(x)
        return [x]

    assert_matches_portable(function, normal(2, 5), work=None)
