"""The lowerings that need no kernels, against the definitions that they replace."""

import numpy as np
import pytest
from kernel_programs import Program, normal, run
from numpy.testing import assert_allclose, assert_array_equal

import nxgraph as nx
from nxgraph import nn
from nxgraph.backends import pjrt
from nxgraph.backends.cpu import portable
from nxgraph.graph.rewriter import Rewriter


@pytest.fixture
def definitions(monkeypatch):
    """Runs a function with no lowerings at all."""

    def call(function, *arrays, **options):
        with monkeypatch.context() as patch:
            patch.setattr(portable, "rewriter", Rewriter)
            return run(function, *arrays, kernels=False, **options)

    return call


@pytest.mark.parametrize(
    ("storage", "compute"),
    [
        ("bfloat16", "float32"),
        ("float32", "float32"),
        ("int8", "float32"),
        ("int4", "float32"),
        ("bfloat16", "bfloat16"),
    ],
)
def test_linear_layers_of_any_shape(storage, compute, definitions, monkeypatch):
    monkeypatch.setattr(portable, "_BLOCK", 1000)
    shapes = [(1, 256), (2, 96), (1, 37), (5, 96), (0, 32)]
    arrays = [normal(*shape).astype(compute) for shape in shapes]

    def layers(w, *inputs):
        return [nn.linear(w[n], x, 35, bias=True) for n, x in enumerate(inputs)]

    options, tolerance = dict(storage=storage, compute=compute), 1e-5 if compute == "float32" else 2**-7
    found, expected = run(layers, *arrays, kernels=False, **options), definitions(layers, *arrays, **options)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours.astype(np.float32), theirs.astype(np.float32), tolerance, tolerance)


@pytest.mark.parametrize("tokens", [1, 2, 7])
def test_experts(tokens, definitions, monkeypatch):
    monkeypatch.setattr(portable, "_BLOCK", 3000)
    arrays = normal(tokens, 64), np.argsort(normal(tokens, 4))[:, :2].astype(np.int32)

    def layer(w, x, chosen):
        return [nn.expert_linear(w["experts"], x, chosen, 19, experts=4)]

    assert_allclose(run(layer, *arrays, kernels=False), definitions(layer, *arrays), 1e-5, 1e-5)


@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
@pytest.mark.parametrize("rows", [1, 2, 8])
def test_a_program_converts_only_a_part_of_a_weight_at_once(rows, storage, monkeypatch):
    monkeypatch.setattr(portable, "_BLOCK", 2**14)

    def layers(w, x):
        return [nn.linear(w[1], nn.linear(w[0], x, 256), 256)]

    module = Program(layers, [normal(rows, 256)], kernels=False, storage=storage).module
    temporary = pjrt.devices("cpu", 1).compile(module.proto).get_compiled_memory_stats().temp_size_in_bytes
    assert temporary < 256 * 256 * 4


@pytest.mark.parametrize("kernels", [True, False])
def test_top_k_keeps_the_order_of_ties_and_nans(kernels, definitions):
    floats = np.array(
        [[0, -0.0, np.nan, 2, -np.nan, np.inf, 0, 2, -np.inf], [-np.inf] * 8 + [-0.0]], "float32"
    )
    integers = np.array([2**31 - 2, 2**31 - 1, 3, 3, -(2**31), 0, 3, 1, -1])
    arrays = [floats.astype(dtype) for dtype in ("float32", "bfloat16", "float16")]
    arrays += [integers.astype(dtype) for dtype in ("int32", "uint32", "int8", "bool")]

    def top(w, *inputs):
        return [result for x in inputs for result in nx.top_k(x, 8)]

    for ours, theirs in zip(run(top, *arrays, kernels=kernels), definitions(top, *arrays), strict=True):
        assert ours.dtype == theirs.dtype
        assert_array_equal(ours.astype(float), theirs.astype(float))


@pytest.mark.parametrize("kernels", [True, False])
def test_the_program_of_top_k_does_not_grow_with_k(kernels):
    x = normal(2, 500)
    few, many = (nx.jit(nx.top_k, kernels=kernels).lower(x, k).text().count("\n") for k in (2, 50))
    assert few == many
    assert_array_equal(nx.jit(nx.top_k, kernels=kernels)(x, 50)[1], np.argsort(-x)[:, :50])
