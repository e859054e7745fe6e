"""The 12-bit storage of bfloat16 weights loses nothing, and the table of addresses keeps them alive."""

import gc
import weakref

import numpy as np
import pytest
from kernel_programs import Program, normal, run

from nxgraph import nn
from nxgraph.graph.dtypes import bfloat16
from nxgraph.native import matrices

EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)


def read_back(matrix):
    """The bits of every row, as the embedding kernel finds them in the packed matrix."""
    ids = np.arange(len(matrix), dtype=np.int32)
    program = Program(lambda w, ids: [nn.embedding(w, ids, *matrix.shape)], [ids], read=lambda _: matrix)
    assert "kernel:embedding" in program.work
    bits = program(ids)[0].view(np.uint32)
    assert not (bits & 0xFFFF).any()
    return (bits >> 16).astype(np.uint16)


def bits_per_weight(matrix):
    return 8 * matrices.pack((matrix,), matrix.shape[-1]).nbytes / matrix.size


def test_every_bit_pattern_survives_in_12_bits():
    """Each strip has all the patterns of one table: eight consecutive high bytes, with either sign."""
    by_strip = EVERY_PATTERN.reshape(2, 16, -1).swapaxes(0, 1).reshape(16, -1)
    bits = np.random.default_rng(0).permuted(by_strip, axis=1).reshape(16 * 32, 128)
    assert bits_per_weight(bits.view(bfloat16)) < 12.2
    np.testing.assert_array_equal(read_back(bits.view(bfloat16)), bits)


def test_every_bit_pattern_survives_among_ordinary_weights():
    bits = (0.02 * normal(8001, 1021)).astype(bfloat16).view(np.uint16)
    bits.ravel()[np.random.default_rng(0).choice(bits.size, 2**16, replace=False)] = EVERY_PATTERN
    assert 13 < bits_per_weight(bits.view(bfloat16)) < 15.5  # so there are blocks of both kinds
    np.testing.assert_array_equal(read_back(bits.view(bfloat16)), bits)


def test_weights_that_do_not_compress_stay_16_bit():
    bits = np.random.default_rng(0).permutation(EVERY_PATTERN).reshape(64, 1024)
    assert 16 <= bits_per_weight(bits.view(bfloat16)) < 16.1
    np.testing.assert_array_equal(read_back(bits.view(bfloat16)), bits)


@pytest.mark.parametrize("spread", [1e-20, 0.02, 300])
def test_normal_weights_take_about_12_bits(spread):
    assert bits_per_weight((spread * normal(256, 1024)).astype(bfloat16)) < 12.2


@pytest.mark.parametrize("rows", [1, 3, 5, 8, 13, 100])
def test_products_equal_those_of_the_same_values_in_float32(rows):
    matrix, x = normal(70, 301).astype(bfloat16), normal(rows, 301)
    matrix[::9, ::31] = 0  # Each of these makes its block a plain one.
    ours, wide = (
        Program(
            lambda w, x: [nn.linear(w, x, 70)], [x], storage=stored.dtype.name, read=lambda _, m=stored: m
        )
        for stored in (matrix, matrix.astype(np.float32))
    )
    np.testing.assert_array_equal(ours(x), wide(x))


def test_bfloat16_compute_in_every_height_of_tile():
    """A CPU with a bfloat16 dot product has tiles of its own for this. A head's results are not rounded."""
    matrix, x = normal(70, 301).astype(bfloat16), normal(100, 301).astype(bfloat16)
    matrix[::9, ::31] = 0

    def product(x):
        return run(lambda w, x: [nn.head(w, x, 70)], x, compute="bfloat16", read=lambda _: matrix)[0]

    whole = product(x)
    np.testing.assert_allclose(whole, x.astype(np.float64) @ matrix.astype(np.float64).T, atol=1e-4)
    for rows in range(1, 14):
        np.testing.assert_array_equal(product(x[:rows]), whole[:rows])


def test_bfloat16_compute_does_not_truncate_its_inputs():
    """XLA may skip the rounding of `x * x`. Truncating it instead would lose 0.3% of each sum."""
    x, ones = normal(3, 4096).astype(bfloat16), np.ones((1, 4096), bfloat16)
    (sums,) = run(lambda w, x: [nn.head(w, x * x, 1)], x, compute="bfloat16", read=lambda _: ones)
    np.testing.assert_allclose(sums[:, 0], np.square(x.astype(np.float64)).sum(-1), rtol=5e-4)


def test_a_table_of_addresses_keeps_its_weights_alive():
    x = normal(2, 40)
    program = Program(lambda w, x: [nn.linear(w, nn.rms_norm(w["norm"], x), 50, bias=True)], [x])
    expected, arrays = program(x), [weakref.ref(shard) for (shard,) in program.store.arrays.values()]
    assert (len(program.weights), len(arrays)) == (1, 3)
    program.store.close()
    gc.collect()
    assert all(array() is not None for array in arrays)
    np.testing.assert_array_equal(program(x), expected)
    program.weights.clear()
    program.backend.close()
    assert all(array() is None for array in arrays)
