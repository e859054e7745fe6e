"""The attention kernel against its portable definition, and its independence of chunks."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from kernel_programs import Program, normal, seeded

from nxgraph import nn
from nxgraph.backends.cpu import attention
from nxgraph.nn import paged
from nxgraph.nn.attention import local_heads
from nxgraph.nn.state import PageLayout
from nxgraph.util.arithmetic import ceil_div

PAGE = 16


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
            q, k, v, pool, *places, local.slopes, PageLayout.KEYS_TRANSPOSED, 1, **local.options
        )

    def attend(self, lengths, steps, *, kernels=True, spare_pages=0, one_table=False, return_pool=False):
        """Run `steps`, each a list of (sequence, position), on a pool of NaN. Gives each token's result."""
        width = ceil_div(max(lengths), PAGE)
        tables = 1 + normal(len(lengths) * width).argsort().reshape(-1, width).astype(np.int32)
        pool = np.full(
            (tables.size + 1, self.kv_heads + 2, PAGE * (self.key_size + self.value_size)), np.nan, np.float32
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
    monkeypatch.delitem(attention.rotary_attention.lowerings, "cpu")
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


def test_padding_that_repeats_the_last_token_gets_its_result():
    layer, tokens = Layer(), tokens_of([20, 3])
    # Of a repeated token's results, `attend` keeps the last.
    padded = layer.attend([20, 3], [tokens[:9] + tokens[8:9] * 7, tokens[9:] + tokens[-1:] * 2])
    np.testing.assert_array_equal(padded, layer.attend([20, 3], [tokens]))
