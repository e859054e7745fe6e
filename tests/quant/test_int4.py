"""The int4 format: its rounding, and whole models against their own dequantised weights."""

import harness
import numpy as np
import pytest
import tiny
from families import first
from kernel_programs import normal

import nxgraph as nx
from nxgraph import native, registry
from nxgraph.graph.dtypes import bfloat16
from nxgraph.graph.node import Spec
from nxgraph.quant.int4 import GROUP, INT4

PROMPT = tiny.prompt(48)


def restored(matrix):
    """This follows the format's description, not its code."""
    values, scales, means, deviations = INT4.quantize(matrix)
    halves = values.reshape(*scales.shape, 16)
    groups = (np.concatenate([halves & 15, halves >> 4], -1) - 8.0) * scales.astype(np.float32)[..., None]
    standardized = groups.reshape(*scales.shape[:-1], -1)[..., : matrix.shape[-1]]
    return means[..., None, :] + deviations[..., None, :] * standardized


def plainly_rounded(matrix):
    """Each group's weight of greatest size goes to -8, as in Q4_0."""
    groups = matrix.reshape(len(matrix), -1, GROUP)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1) / -8
    return (np.clip(np.rint(groups / scales), -8, 7) * scales).reshape(matrix.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("shape", [(5, 1), (3, 70, 45), (2100, 160)])
def test_the_tensors_are_as_declared_and_restore_the_matrix(shape, dtype):
    matrix = normal(*shape).astype(dtype)
    tensors, wide = INT4.quantize(matrix), matrix.astype(np.float32)
    assert [Spec(x.shape, x.dtype) for x in tensors] == list(INT4.specs(Spec(shape, matrix.dtype)).values())
    assert np.square(restored(matrix) - wide).mean() < 0.007  # Plain rounding has 0.0074.
    portable = nx.jit(lambda tensors: INT4.dequantize(tensors, shape[-1], nx.float32))
    named = dict(zip(INT4.specs(Spec(shape, matrix.dtype)), tensors, strict=True))
    np.testing.assert_allclose(portable(named), restored(matrix), atol=1e-6)


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_columns_of_small_weights_keep_their_precision(size):
    spreads = np.float32(size * 10 ** np.random.default_rng(0).uniform(-1, 0, 128))
    matrix = normal(512, 128) * spreads
    ours, plain = (
        np.square((x - matrix) / spreads).mean() for x in (restored(matrix), plainly_rounded(matrix))
    )
    assert ours < 0.007 and plain > 0.03


def test_a_transposed_view_gives_what_its_copy_does():
    matrix = normal(70, 99).astype(bfloat16).T
    np.testing.assert_array_equal(restored(matrix), restored(matrix.copy()))


def test_zeros_stay_zero_and_a_broken_row_breaks_no_other():
    assert not restored(np.zeros((64, 40), np.float32)).any()
    matrix = normal(64, 40)
    matrix[3, 5], matrix[40, 39] = np.nan, -np.inf
    assert np.flatnonzero(~np.isfinite(restored(matrix)).all(-1)).tolist() == [3, 40]


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def cases():
    for family in registry.built_in():
        for tp in (1, 2, 3, 8):
            is_quick = (family, tp) in [("llama", 1), ("gpt2", 2), ("mixtral", 3)]
            yield pytest.param(family, tp, marks=() if is_quick else pytest.mark.slow)


def with_every_expert(config):
    """If every expert is chosen, rounding cannot send a token to other experts than the reference does."""
    own = config.get("text_config", config)
    for name in own.keys() & {"num_local_experts", "num_experts", "n_routed_experts"}:
        own["num_experts_per_token" if "num_experts_per_token" in own else "num_experts_per_tok"] = own[name]
    if "topk_group" in own:
        own["topk_group"] = own["n_group"]
    if "top_k_experts" in own:
        own["top_k_experts"] = own["num_experts"]
    return config


@pytest.mark.parametrize(("family", "tp"), list(cases()))
def test_a_family_runs_in_int4_on_both_paths(tmp_path, family, tp):
    reference = tiny.save(tmp_path, **with_every_expert(harness.config(family)))
    expected = tiny.logits(reference, PROMPT)
    with (
        harness.load(tmp_path, quantize="int4", tp=tp) as model,
        harness.load(tmp_path, quantize="int4", tp=tp, kernels=False) as portable,
    ):
        logits, theirs = model.logits(PROMPT), portable.logits(PROMPT)
        (token,) = model.generate(PROMPT, max_new_tokens=1, temperature=0).tokens
    assert token == logits[-1].argmax()
    # The kernels also round their inputs to 8 bits, which must matter far less than the weights' rounding.
    assert relative_error(logits, theirs) < relative_error(theirs, expected) / 4
    if family in first.CONFIGS:
        assert relative_error(theirs, expected) < 0.6
    # Some tiny models amplify any error, so the measure is what plain rounding does to transformers' model.
    plain = tiny.logits(harness.rounded(reference, 7), PROMPT)
    assert relative_error(theirs, expected) < relative_error(plain, expected)


def test_narrow_matrices_and_the_tables_stay_int8():
    config = harness.config("llama", hidden_size=96, intermediate_size=4, num_hidden_layers=1)
    with nx.from_config(config, quantize="int4", max_length=16) as model:
        shapes = [spec.shape for spec in model.programs.model.weights.values() if spec.dtype == np.int8]
    assert sorted(shapes) == [(4, 96), (4, 96), (101, 96), (101, 96)]


def test_int4_names_what_it_needs_without_the_library(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    with pytest.raises(nx.Error, match=r'needs nxgraph.s C\+\+ library.*quantize="int8"'):
        nx.from_config(harness.config("llama"), quantize="int4", kernels=False)
