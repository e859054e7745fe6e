"""The attention kernel against its portable definition, and its independence of chunks."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_programs import Program, assert_matches_portable, normal, seeded

import nxgraph as nx
from nxgraph import nn
from nxgraph.backends.cpu import attention
from nxgraph.nn import paged
from nxgraph.nn.attention import local_heads
from nxgraph.nn.kv_formats import KVFormat, stored_width
from nxgraph.util.arithmetic import ceil_div

PAGE = 16
KV_DTYPES = ["float32", "bfloat16", "float16", "int8"]
# The type of each one's buffer, and an entry that is NaN in it.
STALE = dict(
    float32=np.float32("nan"), bfloat16=np.uint16(0x7FFF), float16=np.uint16(0x7FFF), int8=np.int8(127)
)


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
    kv_dtype: str = "float32"
    compute: str = "float32"
    scored: bool = False
    chunk: int | None = None
    sinks: bool = False
    latent: bool = False  # whether the values are also the end of the keys
    reused: bool = False  # whether the result is that of a second call, which only reads

    @property
    def query_size(self):
        return self.key_size + self.latent * self.value_size

    def __call__(self, w, q, k, v, cos, sin, pool, positions, slots, tables, sequences=None):
        q, k, v = (x.astype(self.compute) for x in (q, k, v))
        if self.pairs:
            q, k = (nn.rotate(x, cos, sin, interleaved=self.interleaved) for x in (q, k))
        slopes = nn.alibi_slopes(q.shape[1]) if self.alibi else None
        options = dict(scale=self.scale, window=self.window, softcap=self.softcap, slopes=slopes)
        sinks = 3 * normal(q.shape[1]) if self.sinks else None
        local = local_heads(q, k, v, chunk=self.chunk, sinks=sinks, **options)
        sizes = (self.kv_heads, self.key_size, self.value_size)
        format = KVFormat(np.dtype(self.kv_dtype), q.dtype, *sizes, self.latent)
        rest = (tables, sequences, local.slopes, np.array(1), format)
        options = local.options | dict(sinks=local.sinks, only_scores=self.scored)
        out, pool = paged.paged_attention(
            q, k, None if self.latent else v, pool, positions, slots, *rest, **options
        )
        if self.reused:
            out, pool = paged.paged_attention(q, None, None, pool, positions, None, *rest, **options)
        if self.scored:
            scores = 2 * nx.tanh(out) + nx.arange(out.shape[-1]) % 3
            out, pool = paged.paged_values(
                scores, pool, positions, tables, sequences, np.array(1), format, local.mask, local.sinks
            )
        return out.astype("float32"), pool

    def attend(
        self, lengths, steps, *, kernels=True, spare_pages=0, one_table=False, return_pool=False, edit=None
    ):
        """Run `steps`, each a list of (sequence, position), on a pool of NaN. Gives each token's result."""
        width = ceil_div(max(lengths), PAGE)
        tables = 1 + normal(len(lengths) * width).argsort().reshape(-1, width).astype(np.int32)
        block = PAGE * stored_width(self.key_size + self.value_size, np.dtype(self.kv_dtype))
        pool = np.full((tables.size + 1, self.kv_heads + 2, block), STALE[self.kv_dtype])
        tables = np.pad(tables, [(0, 0), (0, spare_pages)])
        sizes = [(self.kv_heads * self.group, self.query_size), (self.kv_heads, self.query_size)]
        sizes += [(self.kv_heads, self.value_size), (self.pairs,), (self.pairs,)]
        inputs = [normal(len(lengths), max(lengths), *size, seed=n) for n, size in enumerate(sizes)]
        if edit:
            edit(*inputs[:3])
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
        scored=draw(st.booleans()),
        chunk=draw(st.none() | st.integers(1, 150)),
        sinks=draw(st.booleans()),
        latent=draw(st.booleans()),
        reused=draw(st.booleans()),
    )


@seeded(10)
@given(layers(), st.lists(st.integers(1, 160), min_size=1, max_size=3))
@example(Layer(), [300])
@example(Layer(kv_heads=1, group=29, window=5), [140])
@example(Layer(1, 53, 16, 150, latent=True, sinks=True, chunk=135), [150])
@example(Layer(latent=True, reused=True, scored=True, sinks=True, chunk=24, window=20), [60, 3])
def test_attention(layer, lengths):
    steps, one_table = [tokens_of(lengths)], len(lengths) == 1
    expected = layer.attend(lengths, steps, kernels=False, one_table=one_table)
    np.testing.assert_allclose(
        layer.attend(lengths, steps, one_table=one_table), expected, atol=1e-5, equal_nan=False
    )


@pytest.mark.parametrize("kv_dtype", KV_DTYPES[1:])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(pairs=0, window=70),
        Layer(1, 1, 64, 35, pairs=0, scored=True),
        Layer(1, 5, 8, 140, pairs=0, latent=True, reused=True, sinks=True, chunk=100),
    ],
)
def test_narrow_pools(layer, kv_dtype):
    def on_a_grid(q, k, v):
        """Sums of these are exact, so both sides round the same values."""
        k[:] = np.round(k * 4096) / 4096

    layer, steps = layer._replace(kv_dtype=kv_dtype), [tokens_of([150])]
    ours, expected = (
        layer.attend([150], steps, kernels=each, one_table=True, edit=on_a_grid) for each in (True, False)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_the_kernel_writes_its_pool_in_the_declared_layout(kv_dtype):
    def of_every_size(q, k, v):
        for x in (k, v):
            x[:] = np.round(x * 4096) * 2.0 ** np.arange(-38, -1)[:, None, None]
            x[0, 20] = 0

    layer, steps = Layer(pairs=0, kv_dtype=kv_dtype), chunks(tokens_of([37, 5]), 21)
    ours, declared = (
        layer.attend([37, 5], steps, kernels=each, return_pool=True, edit=of_every_size)
        for each in (True, False)
    )
    np.testing.assert_array_equal(ours, declared)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("kv_dtype", "bad"), [("bfloat16", np.nan), ("float16", -7e4), ("int8", np.nan), ("int8", -1e8)]
)
def test_a_key_or_value_that_the_pool_cannot_hold_gives_nan(kv_dtype, bad, kernels):
    def spoil(q, k, v):
        q[:] = abs(q)
        k[0, 3, 0, 5] = v[1, 3, 0, 5] = bad

    out = Layer(pairs=0, kv_dtype=kv_dtype).attend(
        [6, 6], chunks(tokens_of([6, 6]), 3), kernels=kernels, edit=spoil
    )
    assert np.isnan(out).any((1, 2)).tolist() == [False, False, False, True, True, True] * 2


@pytest.mark.parametrize("compute", ["bfloat16", "float16"])
def test_the_kernel_rounds_to_the_compute_type(compute):
    layer, steps = Layer(compute=compute), [tokens_of([40])]
    step = np.spacing(np.dtype(compute).type(1)).astype(np.float32)
    ours, expected = (layer.attend([40], steps, kernels=each) for each in (True, False))
    np.testing.assert_allclose(ours, expected, atol=4 * step)
    # The keys are rounded already, so a pool of the compute type loses nothing.
    np.testing.assert_array_equal(layer._replace(kv_dtype=compute).attend([40], steps), ours)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (300, 300, {}),
        (7, 270, dict(window=150, softcap=3.0)),
        (290, 290, dict(causal=False, window=140, slopes=nn.alibi_slopes(4))),
        (50, 19, dict(causal=False)),
        (30, 170, dict(chunk=150, sinks=normal(4))),
        (170, 170, dict(causal=False, chunk=50, window=40, sinks=normal(4))),
    ],
)
def test_attention_without_a_cache(queries, keys, options):
    arrays = normal(queries, 4, 20), normal(keys, 2, 20), normal(keys, 2, 9)

    def function(w, q, k, v):
        return [nn.attention(q, k, v, **options)]

    assert "kernel:attention" in Program(function, arrays).work
    assert_matches_portable(function, *arrays, work=None)


def test_rotary_attention_is_defined_by_what_it_replaces(monkeypatch):
    layer, steps = Layer(interleaved=True), [tokens_of([20])]
    expected = layer.attend([20], steps)
    monkeypatch.delitem(attention.rotary_attention.lowerings, "cpu")
    # The definition rotates portably, and its paged attention is then lowered inside the body.
    monkeypatch.setattr(Program, "work", ["kernel:attention"])
    np.testing.assert_allclose(layer.attend([20], steps), expected, atol=1e-5, equal_nan=False)


def test_attention_with_scores_in_the_millions():
    layer, steps = Layer(scale=1e5), [tokens_of([140])]
    expected = layer.attend([140], steps, kernels=False, one_table=True)
    np.testing.assert_allclose(layer.attend([140], steps), expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(),
        Layer(group=1, window=37, softcap=5.0, alibi=True, kv_dtype="float16"),
        Layer(kv_dtype="int8"),
        Layer(window=150, scored=True, kv_dtype="bfloat16"),
        Layer(1, 7, value_size=133, latent=True, reused=True, sinks=True, chunk=200, kv_dtype="int8"),
    ],
)
def test_attention_does_not_depend_on_chunks_neighbours_or_tables(layer):
    lengths = [290, 1, 129]
    tokens = tokens_of(lengths)
    whole = layer.attend(lengths, [tokens])
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(layer.attend(lengths, chunks(tokens, 1)), whole)
    np.testing.assert_array_equal(layer.attend(lengths, chunks(tokens, 35), spare_pages=3), whole)
    in_turns = sorted(tokens, key=lambda token: token[1])
    np.testing.assert_array_equal(layer.attend(lengths, chunks(in_turns, 5)), whole)


@pytest.mark.parametrize("layer", [Layer(), Layer(scored=True), Layer(latent=True, reused=True)])
def test_padding_that_repeats_the_last_token_gets_its_result(layer):
    tokens = tokens_of([20, 3])
    # Of a repeated token's results, `attend` keeps the last.
    padded = layer.attend([20, 3], [tokens[:9] + tokens[8:9] * 7, tokens[9:] + tokens[-1:] * 2])
    np.testing.assert_array_equal(padded, layer.attend([20, 3], [tokens]))
