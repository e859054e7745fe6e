"""Each CPU kernel and fusion against its portable definition, and its independence of rows and chunks."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_programs import Program, assert_matches_portable, normal, run, seeded

import nxgraph as nx
from nxgraph import nn
from nxgraph.backends import cpu
from nxgraph.backends.cpu import fused
from nxgraph.backends.cpu.linear import ACTIVATIONS
from nxgraph.nn import sampler

STORAGE = ["float32", "bfloat16", "float16", "int8", "int4"]


def block(w, x):
    """Every fusion of the linear kernel."""
    normed = nn.rms_norm(w["norm"], x, offset=1)
    gate, up = (nn.linear(w[name], normed, nx.split(75), bias=True) for name in ("gate", "up"))
    x = x + nn.linear(w["down"], nn.silu(gate) * up, x.shape[1], bias=True)
    return nn.linear(w["qkv"], nn.layer_norm(w["last"], x), [70, 33, 5], bias=True)


@pytest.mark.parametrize("storage", STORAGE)
@seeded(6)
@given(
    rows=st.integers(1, 14), depth=st.integers(1, 130), outputs=st.integers(1, 100), flags=st.integers(0, 3)
)
@example(rows=203, depth=67, outputs=97, flags=3)
def test_linear(storage, rows, depth, outputs, flags):
    def layer(w, x):
        return [nn.linear(w, x, outputs, bias=bool(flags & 1), transposed=bool(flags & 2))]

    assert_matches_portable(layer, normal(rows, depth), work=["kernel:linear"], storage=storage)


@pytest.mark.parametrize("storage", STORAGE)
def test_fusions_leave_only_three_calls(storage):
    assert_matches_portable(block, normal(11, 45), work=["kernel:linear"] * 3, storage=storage)


@pytest.mark.parametrize("compute", ["bfloat16", "float16"])
def test_16_bit_compute(compute):
    x = normal(5, 45).astype(compute)
    tolerance = {"bfloat16": 2**-6, "float16": 2**-9}[compute]  # two units in the last place
    assert_matches_portable(block, x, work=None, tolerance=tolerance, compute=compute)
    # Only the input, as itself and as a residual, and the three results are converted.
    assert sorted(Program(block, [x], compute=compute).work) == ["convert"] * 5 + ["kernel:linear"] * 3


@pytest.mark.parametrize("compute", ["bfloat16", "float16"])
def test_results_are_rounded_as_numpy_rounds(compute):
    """LayerNorm turns ones into zeros, so its bias is its result."""
    bias = np.float32(normal(4000) * 10.0 ** np.linspace(-9, 6, 4000))
    bias[:6] = 65519.9, 65520, np.inf, np.nan, 1 + 2**-8, 1 + 3 * 2**-11
    x = np.ones((1, len(bias)), compute)

    with np.errstate(over="ignore"):
        expected = bias.astype(compute).astype(np.float32)
    result = Program(
        lambda w, x: [nn.layer_norm(w, x).astype(nx.float32)],
        [x],
        compute=compute,
        read=lambda w: bias if w.name == "bias" else x[0],
    )
    np.testing.assert_array_equal(result(x)[0][0], expected)


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("rows", [1, 2, 5, 9, 11, 13, 30])
def test_every_height_of_tile(storage, rows):
    assert_matches_portable(lambda w, x: [nn.linear(w, x, 40)], normal(rows, 300), work=None, storage=storage)


@pytest.mark.parametrize("storage", STORAGE)
def test_repeated_last_rows_get_the_result_of_the_first(storage):
    def layers(w, x, residual):
        return [*block(w, x), nn.linear(w["out"], x, 7) + residual]

    x, residual = normal(3, 45)[[0, 1, 2, 2, 2, 2]], normal(4, 7)[[0, 1, 2, 2, 3, 3]]
    padded = run(layers, x, residual, storage=storage)
    unpadded = run(layers, x[[0, 1, 4, 2]], residual[[0, 1, 4, 2]], storage=storage)
    for ours, expected in zip(padded, unpadded, strict=True):
        np.testing.assert_array_equal(ours, expected[[0, 1, 3, 3, 2, 2]])


PRODUCTS = {
    "x @ W": lambda w, x: x @ w.tensor("w", [24, 9]),
    "x @ W.T": lambda w, x: x @ w.tensor("w", [9, 24]).T,
    "W @ x.T": lambda w, x: (w.tensor("w", [9, 24]) @ x.T).T,
    "a slice": lambda w, x: x @ w.tensor("w", [24, 30])[:, 3:21:2],
    "einsum": lambda w, x: nx.einsum("ni,ti->tn", w.tensor("w", [9, 24]), x),
    "two summed axes": lambda w, x: nx.einsum("thd,dnh->tn", x.reshape(-1, 4, 6), w.tensor("w", [6, 9, 4])),
    "two free axes": lambda w, x: nx.einsum("ti,aib->tab", x, w.tensor("w", [3, 24, 3])).reshape(-1, 9),
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("storage", STORAGE[:3])
def test_a_product_with_a_stored_weight_is_a_linear_layer(product, storage):
    def layer(w, x, residual):
        return [nn.silu(PRODUCTS[product](w, x)) + residual]

    assert_matches_portable(layer, normal(5, 24), normal(5, 9), work=["kernel:linear"], storage=storage)


@pytest.mark.parametrize("tp", [1, 2, 3])
def test_products_with_other_orders_and_splits(tp):
    def layers(w, x):
        up = nx.einsum("ahb,tsh->bsat", w.tensor("up", [2, 24, nx.split(6)]), x)
        return up, nx.einsum("bsat,bn->tsan", up, w.tensor("down", [nx.split(6), 7])), x @ w.tensor("v", [24])

    assert "dot" not in Program(layers, [normal(5, 3, 24)], tp=tp).work
    assert_matches_portable(layers, normal(5, 3, 24), work=None, tp=tp)


def test_the_gate_and_up_of_experts_are_one_call():
    def mixture(w, x, chosen):
        gate, up = (nn.expert_linear(w[name], x, chosen, 41, experts=4) for name in ("gate", "up"))
        return [nn.silu(gate) * up]

    arrays = normal(5, 20), normal(5, 4).argsort()[:, :2].astype(np.int32)
    assert Program(mixture, arrays).work.count("kernel:linear") == 1
    assert_matches_portable(mixture, *arrays, work=None)


def test_tensor_parallel():
    assert_matches_portable(block, normal(5, 45), work=None, tp=2)


@pytest.fixture
def a_core_each(monkeypatch):
    """As if the machine had a core for every replica, so that the kernel's all-reduce is used."""
    rewriter = cpu.Kernels.rewriter
    monkeypatch.setattr(cpu.Kernels, "rewriter", lambda own: rewriter(dataclasses.replace(own, threads=64)))


@pytest.mark.parametrize("tp", [2, 3, 5])
@pytest.mark.parametrize("shape", [(1, 2), (37, 45)])
def test_the_all_reduce(a_core_each, shape, tp):
    def blocks(w, x):
        for n in range(3):
            x = x + nn.linear(w[n]["down"], nn.linear(w[n]["up"], x, nx.split(7)), x.shape[1])
        return [x]

    assert Program(blocks, [normal(*shape)], tp=tp).work.count("kernel:all_reduce") == 3
    assert_matches_portable(blocks, normal(*shape), work=None, tp=tp)


@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
def test_fused_composites_are_defined_by_what_they_replace(a_core_each, monkeypatch, storage):
    for operation in (fused.fused_linear, fused.spinning_all_reduce):
        monkeypatch.delitem(operation.lowerings, "cpu")
    work = Program(block, [normal(5, 45)], storage=storage, tp=2).work
    assert work.count("fused_linear") == 3 and "spinning_all_reduce" in work
    assert_matches_portable(block, normal(5, 45), work=None, storage=storage, tp=2)


def test_all_reduces_that_could_run_in_either_order_are_left_to_xla(a_core_each):
    def branches(w, x):
        return [nn.linear(w[n]["down"], nn.linear(w[n]["up"], x, nx.split(7)), 5) for n in range(2)]

    assert Program(branches, [normal(3, 4)], tp=2).work.count("all-reduce") == 2


def test_a_value_with_another_user_is_not_fused_away():
    def layer(w, x):
        y = nn.linear(w, x, 9)
        return nn.relu(y), y + x, y + y

    assert_matches_portable(layer, normal(3, 9), work=["kernel:linear"] + ["kernel:elementwise"] * 3)


def test_kernels_are_one_custom_call_until_xla_needs_a_result():
    def layers(w, x, between):
        for n in range(4):
            x = between(x + nn.linear(w[n]["b"], nn.relu(nn.linear(w[n]["a"], nn.rms_norm(None, x), 16)), 16))
        return [x, nn.rms_norm(None, x.reshape(-1, 8))]

    for between, chains in [(lambda x: x, 1), (nx.tanh, 1), (nx.sin, 5)]:
        function = functools.partial(layers, between=between)
        assert sum(node.op == "custom-call" for node in Program(function, [normal(3, 16)]).nodes) == chains
        assert_matches_portable(function, normal(3, 16), work=None)


def test_an_attribute_of_a_users_composite_means_nothing_to_the_kernels():
    shifted = nx.composite(lambda x, exact=True: x + 1)
    assert_matches_portable(lambda w, x: [nn.rms_norm(w, shifted(x))], normal(3, 9), work=None)


def test_experts_of_different_counts_are_separate_calls():
    def layers(w, x, chosen):
        return [nn.expert_linear(w[count], x, chosen, 8, experts=count) for count in (3, 2)]

    assert_matches_portable(layers, normal(4, 20), np.int32([[0, 2], [1, 2], [2, 0], [0, 1]]), work=None)


def test_parallel_residual():
    def layer(w, x):
        return [nn.linear(w["a"], x, 9) + nn.gelu(nn.linear(w["b"], x, 9)) + x]

    assert_matches_portable(layer, normal(3, 9), work=["kernel:linear", "kernel:linear"])


@pytest.mark.parametrize(
    "name", [name for name, kind in nn.activations.ACTIVATIONS.items() if kind in ACTIVATIONS]
)
def test_activations_have_float32_accuracy(name):
    def layer(w, x):
        return [nn.activation(name, nn.linear(w, x, 1))]

    x = np.concatenate(
        [np.linspace(-12, 12, 2001), np.geomspace(1e-6, 1e6, 99), -np.geomspace(1e-6, 1e6, 99)]
    )
    x = x.astype(np.float32)[:, None]
    tuned = Program(layer, [x])
    assert tuned.work == ["kernel:linear"]
    np.testing.assert_allclose(tuned(x), run(layer, x, kernels=False), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("storage", STORAGE)
def test_a_row_does_not_depend_on_the_others(storage):
    x = normal(110, 45)
    whole = run(block, x, storage=storage)
    for rows in (1, 2, 3, 4, 5):
        for part, expected in zip(run(block, x[-rows:], storage=storage), whole, strict=True):
            np.testing.assert_array_equal(part, expected[-rows:])


@pytest.mark.parametrize("storage", ["bfloat16", "int8", "int4"])
def test_a_fault_stays_in_its_row(storage):
    x = normal(4, 40)
    x[1, 35], x[2, 0] = np.nan, np.inf
    (y,) = run(lambda w, x: [nn.gelu(nn.linear(w, x, 20))], x, storage=storage)
    assert np.isfinite(y[[0, 3]]).all() and not np.isfinite(y[[1, 2]]).any()


def test_callers_at_once_get_the_same_results():
    x = normal(200, 45)
    program = Program(block, [x])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: program(x)[0], range(100)))
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("storage", STORAGE[:3])
def test_a_tied_embedding_is_stored_once(storage):
    def tied(w, ids):
        rows = nn.embedding(w, ids, 77, 19)
        return rows, nn.head(w, rows, 77)

    ids = np.arange(77, dtype=np.int32)[::-1].copy()
    program = Program(tied, [ids], storage=storage)
    assert len(program.store.arrays) == 1 and {"kernel:embedding", "kernel:linear"} <= set(program.work)
    np.testing.assert_array_equal(program(ids)[0], run(tied, ids, kernels=False, storage=storage)[0])


@seeded(10)
@given(st.sampled_from(STORAGE), st.integers(1, 9), st.integers(1, 3), st.integers(3, 8), st.integers(1, 70))
@example("int8", 150, 2, 2, 37)
def test_experts(storage, tokens, k, experts, width):
    def mixture(w, x, chosen):
        hidden = nn.silu(nn.expert_linear(w["up"], x, chosen, 41, experts=experts))
        return hidden, nn.expert_linear([w["down"][n] for n in range(experts)], hidden, chosen, width)

    chosen = normal(tokens, experts).argsort()[:, :k].astype(np.int32)
    assert "expert_linear" not in Program(mixture, [normal(tokens, width), chosen], storage=storage).work
    assert_matches_portable(mixture, normal(tokens, width), chosen, work=None, storage=storage)


@seeded(6)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3))
@example([300, 41])
def test_norms(shape):
    def norms(w, x):
        rms = nn.rms_norm(w["a"], x), nn.rms_norm(w["b"], x, 0.1, offset=1), nn.rms_norm(None, x)
        return *rms, nn.layer_norm(w["c"], x), nn.layer_norm(w["d"], x, bias=False), nn.layer_norm(None, x)

    assert_matches_portable(norms, normal(*shape) + 1, work=["kernel:norm"] * 6)


def sample(w, *operands):
    return [sampler.choose(*operands)]


def mask_and_penalties(rows, vocabulary):
    random = np.random.default_rng(1)
    mask = random.choice(np.uint8([0, sampler.SEEN, sampler.BANNED]), (rows, vocabulary), p=[0.9, 0.05, 0.05])
    mask[::2, 20:] = 0
    return mask, random.choice(np.float32([1, 0.5, 2]), rows)


def draws(rows, vocabulary):
    return (
        np.random.default_rng(0)
        .exponential(size=(rows, 2, sampler.block_size(vocabulary)))
        .astype(np.float32)
    )


@pytest.mark.parametrize("vocabulary", [1, 37, 5003])
def test_sampling_picks_the_portable_tokens(vocabulary):
    rows, random = 400, np.random.default_rng(vocabulary)
    logits = normal(rows, vocabulary) * random.choice([0.01, 1, 3, 30], (rows, 1)).astype(np.float32)
    logits[::4] = logits[::4].round()  # ties
    choices = [0, 0.3, 1, 1, 5], [0, 0, 1, 7, 900, 10**6], [1, 1, 0.0101, 0.503, 0.951], [0, 0, 0.05, 1]
    options = np.stack([random.choice(values, rows) for values in choices], 1).astype(np.float32)
    mask, penalties = mask_and_penalties(rows, vocabulary)
    mask[::3, 1::2] = sampler.BANNED
    for randomness in [(), (options, draws(rows, vocabulary))]:
        arrays = logits, mask, penalties, *randomness
        tuned = Program(sample, arrays)
        assert tuned.work == ["kernel:choose"]
        np.testing.assert_array_equal(tuned(*arrays), run(sample, *arrays, kernels=False))


def test_margins_are_the_portable_ones():
    rows, vocabulary = 60, 1000
    options = np.float32([[0, 0, 1, 0], [0.8, 0, 1, 0], [2, 40, 0.9, 0], [1, 1, 1, 0]] * (rows // 4))
    arrays = (
        3 * normal(rows, vocabulary),
        *mask_and_penalties(rows, vocabulary),
        options,
        draws(rows, vocabulary),
    )
    assert_matches_portable(
        lambda w, *x: sampler.choose_with_margins(*x), *arrays, work=["kernel:choose"], tolerance=1e-5
    )
    tokens, margins = run(lambda w, *x: sampler.choose_with_margins(*x), *arrays)
    np.testing.assert_array_equal(tokens, run(sample, *arrays)[0])
    assert (margins[3::4] == sampler.MAX_MARGIN).all() and (margins[::4] < 8).all()


def test_sampling_survives_logits_that_are_not_finite():
    logits = normal(6, 100)
    logits[0], logits[1], logits[2] = np.nan, np.inf, -np.inf
    logits[3:, 7] = np.nan, np.inf, -np.inf
    (tokens,) = run(
        sample,
        logits,
        *mask_and_penalties(6, 100),
        np.tile(np.float32([1, 5, 0.9, 0.1]), (6, 1)),
        draws(6, 100),
    )
    assert (tokens == sampler.NOT_FINITE).all()
