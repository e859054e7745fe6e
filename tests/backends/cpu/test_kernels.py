"""Each CPU kernel and fusion against its portable definition, and its independence of rows and chunks."""

import dataclasses
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nxgraph as nx
from nxgraph import backends, nn, quant
from nxgraph.backends import cpu
from nxgraph.backends.cpu import fused
from nxgraph.backends.cpu.lowerings import ACTIVATIONS
from nxgraph.checkpoint.shards import shards
from nxgraph.graph.node import Spec, ordered
from nxgraph.graph.tensor import placeholder
from nxgraph.graph.trace import Trace
from nxgraph.graph.weights import Manifest
from nxgraph.hlo import lower
from nxgraph.nn import paged, sampler
from nxgraph.nn.attention import local_heads
from nxgraph.nn.state import PageLayout
from nxgraph.ops.collectives import replicate
from nxgraph.util.arithmetic import ceil_div

STORAGE = ["float32", "bfloat16", "float16", "int8"]
PAGE = 16


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Checkpoint(NamedTuple):
    """Holds any tensor that is asked for: seeded by its name, and scaled to keep results near 1."""

    dtype: np.dtype

    def spec(self, name):
        return Spec((), self.dtype)

    def read(self, stored):
        values = normal(*stored.shape, seed=zlib.crc32(stored.name.encode()))
        return (values / (math.sqrt(stored.shape[-1]) if len(stored.shape) > 1 else 1)).astype(self.dtype)


class Program:
    """`function(weights, *tensors)`, compiled for arrays like `arrays`."""

    def __init__(self, function, arrays, *, kernels=True, storage="bfloat16", compute="float32", tp=1):
        checkpoint = Checkpoint(np.dtype("bfloat16" if storage == "int8" else storage))
        manifest = Manifest(np.dtype(compute), checkpoint, True, quant.FORMATS.get(storage))
        self.backend = backends.create("cpu", tp, kernels=kernels)
        target = self.backend.platform.target
        with Trace(tp):
            inputs = [placeholder(Spec(array.shape, array.dtype)) for array in arrays]
            outputs = [replicate(y).node for y in function(nx.Weights(manifest), *inputs)]
        self.nodes = ordered(target.rewrite(outputs, tp))
        self.module = lower("test", [x.node for x in inputs], outputs, target)
        self.weights = [
            self.backend.put(shards(source, checkpoint.read, tp)) for source in self.module.weights
        ]
        (self.executable,) = self.backend.compile([self.module], keep=False)

    def __call__(self, *arrays):
        return [np.array(self.backend.get(y)) for y in self.executable([*arrays, *self.weights])]

    @property
    def work(self):
        """The operations that compute, with kernels under their own names."""
        idle = ("input", "weight", "constant", "reshape", "get-tuple-element")
        names = [node.attrs.get("target", node.name) for node in self.nodes if node.op not in idle]
        return [name.replace("nxgraph_", "kernel:") for name in names]


def run(function, *arrays, **options):
    return Program(function, arrays, **options)(*arrays)


def assert_matches_portable(function, *arrays, work, tolerance=1e-5, **options):
    """Only `work` is left after the rewrite, and it errs by at most `tolerance` of the largest result."""
    tuned = Program(function, arrays, **options)
    assert work is None or tuned.work == work
    if options.get("storage") == "int8":  # inputs are rounded to 16 bits
        tolerance = max(tolerance, 1e-4)
    for ours, theirs in zip(tuned(*arrays), run(function, *arrays, kernels=False, **options), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        assert np.abs(ours - theirs).max() <= tolerance * max(np.abs(theirs).max(), 1)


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

    assert_matches_portable(layer, normal(3, 9), work=["kernel:linear", "activation", "add", "add"])


def test_parallel_residual():
    def layer(w, x):
        return [nn.linear(w["a"], x, 9) + nn.gelu(nn.linear(w["b"], x, 9)) + x]

    assert_matches_portable(layer, normal(3, 9), work=["kernel:linear", "kernel:linear", "add"])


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


@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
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
    assert len(program.weights) == 1 and {"kernel:embedding", "kernel:linear"} <= set(program.work)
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


class Layer(NamedTuple):
    """An attention layer."""

    kv_heads: int = 2
    group: int = 3
    key_size: int = 20
    value_size: int = 12
    pairs: int = 8
    interleaved: bool = False
    window: int | None = None
    softcap: float | None = None
    alibi: bool = False
    scale: float | None = None

    def __call__(self, w, q, k, v, cos, sin, pool, positions, slots, tables, sequences=None):
        if self.pairs:
            q, k = (nn.rotate(x, cos, sin, interleaved=self.interleaved) for x in (q, k))
        slopes = nn.alibi_slopes(q.shape[1]) if self.alibi else None
        options = dict(scale=self.scale, window=self.window, softcap=self.softcap, slopes=slopes)
        local = local_heads(q, k, v, **options)
        places = (positions, slots, tables, sequences)
        return paged.paged_attention(
            q, k, v, pool, *places, local.slopes, PageLayout.KEYS_TRANSPOSED, **local.options
        )

    def attend(self, lengths, steps, *, kernels=True, spare_pages=0, one_table=False, return_pool=False):
        """Run `steps`, each a list of (sequence, position), on a pool of NaN. Gives each token's result."""
        width = ceil_div(max(lengths), PAGE)
        tables = 1 + normal(len(lengths) * width).argsort().reshape(-1, width).astype(np.int32)
        pool = np.full(
            (tables.size + 1, self.kv_heads, PAGE * (self.key_size + self.value_size)), np.nan, np.float32
        )
        tables = np.pad(tables, [(0, 0), (0, spare_pages)])
        sizes = [(self.kv_heads * self.group, self.key_size), (self.kv_heads, self.key_size)]
        sizes += [(self.kv_heads, self.value_size), (self.pairs,), (self.pairs,)]
        inputs = [normal(len(lengths), max(lengths), *size, seed=n) for n, size in enumerate(sizes)]
        programs, results = {}, {}
        for step in steps:
            sequences, positions = np.array(step, np.int32).T.copy()
            slots = tables[sequences, positions // PAGE] * PAGE + positions % PAGE
            arrays = [*(x[sequences, positions] for x in inputs), pool, positions, slots, tables]
            arrays += [] if one_table else [sequences]
            if len(step) not in programs:
                programs[len(step)] = Program(self, arrays, kernels=kernels)
                assert ("kernel:attention" in programs[len(step)].work) == kernels
                assert not (kernels and "rotate" in programs[len(step)].work)
            out, pool = programs[len(step)](*arrays)
            results |= zip(step, out, strict=True)
        if return_pool:
            return pool
        return np.stack([results[token] for token in sorted(results)])


def tokens_of(lengths):
    return [(sequence, position) for sequence, length in enumerate(lengths) for position in range(length)]


def chunks(tokens, size):
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


@st.composite
def layers(draw):
    key_size = draw(st.integers(1, 70))
    return Layer(
        kv_heads=draw(st.integers(1, 3)),
        group=draw(st.integers(1, 7)),
        key_size=key_size,
        value_size=draw(st.integers(1, 70)),
        pairs=draw(st.integers(0, key_size // 2)),
        interleaved=draw(st.booleans()),
        window=draw(st.none() | st.integers(1, 150)),
        softcap=draw(st.sampled_from([None, 2.0, 50.0])),
        alibi=draw(st.booleans()),
    )


@seeded(10)
@given(layers(), st.lists(st.integers(1, 160), min_size=1, max_size=3))
@example(Layer(), [300])
@example(Layer(kv_heads=1, group=29, window=5), [140])
def test_attention(layer, lengths):
    steps, one_table = [tokens_of(lengths)], len(lengths) == 1
    expected = layer.attend(lengths, steps, kernels=False, one_table=one_table)
    np.testing.assert_allclose(
        layer.attend(lengths, steps, one_table=one_table), expected, atol=1e-5, equal_nan=False
    )


def test_the_kernel_writes_its_pool_in_the_declared_layout():
    layer, steps = Layer(pairs=0), chunks(tokens_of([37, 5]), 21)
    ours, declared = (layer.attend([37, 5], steps, kernels=each, return_pool=True) for each in (True, False))
    np.testing.assert_array_equal(ours, declared)


def test_rotary_attention_is_defined_by_what_it_replaces(monkeypatch):
    layer, steps = Layer(interleaved=True), [tokens_of([20])]
    expected = layer.attend([20], steps)
    monkeypatch.delitem(fused.rotary_attention.lowerings, "cpu")
    # The definition rotates portably, and its paged attention is then lowered inside the body.
    monkeypatch.setattr(Program, "work", ["kernel:attention"])
    np.testing.assert_allclose(layer.attend([20], steps), expected, atol=1e-5, equal_nan=False)


def test_attention_with_scores_in_the_millions():
    layer, steps = Layer(scale=1e5), [tokens_of([140])]
    expected = layer.attend([140], steps, kernels=False, one_table=True)
    np.testing.assert_allclose(layer.attend([140], steps), expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("layer", [Layer(), Layer(group=1, window=37, softcap=5.0, alibi=True)])
def test_attention_does_not_depend_on_chunks_neighbours_or_tables(layer):
    lengths = [290, 1, 129]
    tokens = tokens_of(lengths)
    whole = layer.attend(lengths, [tokens])
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(layer.attend(lengths, chunks(tokens, 1)), whole)
    np.testing.assert_array_equal(layer.attend(lengths, chunks(tokens, 35), spare_pages=3), whole)
    in_turns = sorted(tokens, key=lambda token: token[1])
    np.testing.assert_array_equal(layer.attend(lengths, chunks(in_turns, 5)), whole)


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
