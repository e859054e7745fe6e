"""The layers against torch and transformers, whole and split."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from op_cases import Draw, examples
from splitting import Poisoned, collectives
from transformers import LlamaConfig
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.gptj.modeling_gptj import rotate_every_two
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

import nxgraph as nx
from nxgraph import nn
from nxgraph.api import jit as jitting
from nxgraph.graph.weights import Manifest
from nxgraph.nn.activations import ACTIVATIONS
from nxgraph.util import tree

every_tp = pytest.mark.parametrize("tp", [1, 2, 3, 4])


def test_every_layer_is_tested_here():
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    assert set(nn.__all__) <= set(re.findall(r"\bnn\.(\w+)", tests))


def normal(d, *shape):
    return d.random.standard_normal(shape, np.float32)


def check(make, count, tp=1, atol=1e-5):
    """`make(draw)` gives (arrays, our function of them, torch's). All the examples share one compile."""
    cases = examples(st.composite(lambda draw: make(Draw(draw, f"tp {tp}")))(), count)
    run = nx.jit(lambda arrays: [case[1](*own) for case, own in zip(cases, arrays, strict=True)], tp=tp)
    for (arrays, _, reference), result in zip(cases, run([case[0] for case in cases]), strict=True):
        expected = reference(*tree.map_leaves(torch.from_numpy, arrays))
        for got, wanted in zip(tree.leaves(result), tree.leaves(expected), strict=True):
            np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-5, atol=atol, strict=True)


def test_each_activation_is_computed_as_itself():
    spellings = {name for name in ACT2FN if "gelu" in name}
    assert len(spellings) >= 8 and spellings <= set(ACTIVATIONS)
    x = np.concatenate([np.linspace(-14, 14, 561), [-1e4, 1e4]]).astype(np.float32)
    results = nx.jit(lambda x: {name: nn.activation(name, x) for name in ACTIVATIONS})(x)
    for name, result in results.items():  # the erf and tanh forms differ by 5e-4
        np.testing.assert_allclose(result, ACT2FN[name](torch.tensor(x)), rtol=1e-6, atol=2e-6, err_msg=name)
    for name, function in {"gelu": nn.gelu, "silu": nn.silu, "relu": nn.relu}.items():
        np.testing.assert_array_equal(function(x), results[name])


@pytest.mark.parametrize("dtype", [nx.bfloat16, nx.float16])
def test_16_bit_layers_compute_in_float32(dtype):
    x = (np.random.default_rng(0).standard_normal((3, 512)) * 300).astype(dtype)  # squares overflow float16

    def layers(x):
        small = x / 128
        return [
            nn.rms_norm(None, x),
            nn.layer_norm(None, x),
            nn.softmax(small),
            nn.gelu(small),
            nn.soft_cap(x, 50),
        ]

    narrow, wide = nx.jit(lambda x: (layers(x), layers(x.astype("float32"))))(x)
    for got, wanted in zip(narrow, wide, strict=True):
        np.testing.assert_array_equal(got, wanted.astype(dtype), strict=True)


@pytest.mark.parametrize("tp", [1, 3])
def test_softmax_and_soft_cap(tp):
    def make(d):
        x = normal(d, *d.shape(1)) * d.of(1, 100)
        axis, split, cap = d.axis(x), d.axis(x), d.of(2, 30.0)

        def ours(x):
            x = nx.shard(x, split)
            return nn.softmax(x, axis), nn.log_softmax(x, axis), nn.soft_cap(x, cap)

        return [x], ours, lambda x: (x.softmax(axis), x.log_softmax(axis), (x / cap).tanh() * cap)

    check(make, 5, tp)


@every_tp
def test_norms_leave_padding_out(tp):
    def make(d):
        x, eps = normal(d, d.int(1, 4), size := d.of(5, 7, 13)) + 1, d.of(1e-5, 0.1)
        w, axis = {"weight": normal(d, size), "bias": normal(d, size)}, d.of(1, 1, 1, 0)
        split = Poisoned(x, axis, nx.split(x.shape[axis]), tp)

        def ours(x, parts, w):
            x = split.tensor(parts) if tp > 1 else x
            rms = [nn.rms_norm(w, x, eps), nn.rms_norm(w, x, eps, offset=1), nn.rms_norm(None, x, eps)]
            return *rms, nn.layer_norm(w, x, eps), nn.layer_norm(w, x, eps, bias=False)

        def reference(x, _, w):
            rms = [F.rms_norm(x, [size], gain, eps) for gain in (w["weight"], w["weight"] + 1, None)]
            return *rms, *(F.layer_norm(x, [size], w["weight"], bias, eps) for bias in (w["bias"], None))

        return [x, split.parts, w], ours, reference

    check(make, 3, tp)


@every_tp
def test_linear_layers_by_column_and_by_row(tp):
    def make(d):
        width, inner, bias, transposed = d.int(1, 9), d.int(1, 9), d.of(True, False), d.of(True, False)
        up = {"weight": normal(d, 2 * inner, width), "bias": normal(d, 2 * inner)}
        down = {"weight": normal(d, *(inner, 3)[:: 1 if transposed else -1]), "bias": normal(d, 3)}

        def ours(x, up, down):
            a, b = nn.linear(up, x, [nx.split(inner)] * 2, bias=bias)
            return (
                a,
                nn.linear(down, a * b, 3, bias=bias, transposed=transposed),
                nn.head(up, x, 2 * inner, cap=5),
            )

        def reference(x, up, down):
            a, b = F.linear(x, up["weight"], up["bias"] if bias else None).chunk(2, -1)
            y = F.linear(
                a * b, down["weight"].T if transposed else down["weight"], down["bias"] if bias else None
            )
            return a, y, 5 * (F.linear(x, up["weight"]) / 5).tanh()

        return [normal(d, *d.shape()[:2], width), up, down], ours, reference

    check(make, 4, tp)


def test_parameters_that_the_user_has_split_are_taken_whole():
    def make(d):
        w, gain = normal(d, 2, 2), normal(d, 2)

        def ours(x, w, gain):
            return nn.linear({"weight": nx.shard(w, 0)}, nn.rms_norm({"weight": nx.shard(gain, 0)}, x), 2)

        return [normal(d, 3, 2), w, gain], ours, lambda x, w, gain: F.rms_norm(x, [2], gain, 1e-6) @ w.T

    check(make, 1, 2)


@every_tp
def test_embedding(tp):
    def make(d):
        count, width, size = d.int(1, 11), d.int(1, 5), d.of(nx.split, nx.split, int)
        return (
            [d.random.integers(0, count, d.shape(1)), normal(d, count, width)],
            lambda ids, table: nn.embedding({"weight": table}, ids, size(count), width),
            F.embedding,
        )

    check(make, 4, tp, atol=0)


def torch_attention(q, k, v, causal=True, scale=None, window=None, softcap=None, slopes=None, score=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    q_pos, k_pos = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    distance = (q_pos - k_pos).abs()
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if slopes is not None:
        scores = scores - torch.tensor(slopes)[:, None, None] * distance
    if score:
        scores = score(scores, torch.arange(q.shape[1])[:, None, None], q_pos, k_pos)
    hidden = ((k_pos > q_pos) & causal) | (distance >= (window or 99))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize("tp, count", [(1, 16), (2, 5), (3, 5), (4, 5)])
def test_attention_with_padded_and_copied_heads(tp, count):
    def make(d):
        (heads, kv_heads), keys = d.of((1, 1), (3, 3), (4, 2), (5, 1), (6, 2), (9, 3)), d.int(1, 7)
        options = {
            "causal": d.of(True, True, False),
            "scale": d.of(None, 0.9),
            "window": d.of(None, 1, 3),
            "softcap": d.of(None, 1.5),
            "slopes": d.of(None, nn.alibi_slopes(heads)),
            "score": d.of(None, lambda s, head, q_pos, k_pos: s * (head + 1) / 4 + (q_pos - k_pos) % 2),
        }
        qkv = normal(d, d.int(1, keys), heads, 4), normal(d, keys, kv_heads, 4), normal(d, keys, kv_heads, 3)
        q_split, kv_split = nx.heads(heads, kv_heads)
        splits = [
            Poisoned(x, 1, split, tp) for x, split in zip(qkv, (q_split, kv_split, kv_split), strict=True)
        ]

        def ours(qkv, parts):
            return nn.attention(*(map(Poisoned.tensor, splits, parts) if tp > 1 else qkv), **options)

        return [qkv, [split.parts for split in splits]], ours, lambda qkv, _: torch_attention(*qkv, **options)

    check(make, count, tp)


@pytest.mark.parametrize("tp", [2, 4])
def test_a_score_function_may_use_split_weights_and_mix_heads(tp):
    random, (heads, kv_heads) = np.random.default_rng(0), nx.heads(6, 2)
    arrays = [random.standard_normal(shape) for shape in [(3, 6, 4), (3, 2, 4), (6,)]]

    def attend(score, q, k, rates):
        q, k, rates = nx.shard(q, 1, heads), nx.shard(k, 1, kv_heads), nx.shard(rates, 0, heads)
        return nn.attention(q, k, k, score=lambda s, head, *_: score(s, head, rates))

    def score(s, head, rates):
        return s * rates[:, None, None] + s.mean(1, keepdims=True) * nx.replicate(rates)[head]

    np.testing.assert_allclose(*(nx.jit(attend, tp=n)(score, *arrays) for n in (1, tp)), atol=1e-5)
    with pytest.raises(nx.Error, match=r"indices .* are split: write nx.replicate"):
        nx.jit(attend, tp=tp).lower(lambda s, head, rates: s * rates[head], *arrays)


@pytest.mark.parametrize("queries, causal", [(4, True), (4, False), (11, False)])
def test_attention_equals_torch(queries, causal):
    def reference(*qkv):
        q, k, v = (x.transpose(0, 1) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(0, 1)

    def make(d):
        qkv = [normal(d, queries, 6, 8), normal(d, 4, 2, 8), normal(d, 4, 2, 8)]
        return qkv, lambda *qkv: nn.attention(*qkv, causal=causal), reference

    check(make, 1)


@pytest.mark.parametrize(
    "dtype, score", [(nx.float16, None), (nx.float32, lambda s, *_: nx.full_like(s, -np.inf))]
)
def test_no_score_is_low_enough_to_show_the_future(dtype, score):
    q, v = np.full((2, 1, 4), 2000, dtype), np.array([1, 100], dtype).reshape(2, 1, 1)
    k = q * np.array([-1, 1], dtype).reshape(2, 1, 1)  # scores of eight million either way
    assert nn.attention(q, k, v, score=score)[0].item() == 1


@pytest.mark.parametrize("heads", [1, 3, 8, 12, 112])
def test_alibi_slopes_equal_blooms(heads):
    expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    np.testing.assert_allclose(nn.alibi_slopes(heads), expected, rtol=1e-5)


ORIGINAL = {"original_max_position_embeddings": 64}
LONGROPE = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(2, 9, 8).tolist()}
SCALINGS = [
    ("default", {}),
    ("linear", {"factor": 4.0}),
    ("linear", {"factor": 2.0, "partial_rotary_factor": 0.5}),
    ("dynamic", {"factor": 2.0}),
    ("llama3", {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}),
    ("yarn", {"factor": 4.0, **ORIGINAL}),
    ("yarn", {"factor": 4.0, "truncate": False, "beta_fast": 8.0, "beta_slow": 2.0, **ORIGINAL}),
    ("yarn", {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, **ORIGINAL}),
    ("yarn", {"factor": None, "attention_factor": 1.3, "partial_rotary_factor": 0.5, **ORIGINAL}),
    ("longrope", {**LONGROPE, **ORIGINAL}),
    ("longrope", {"factor": 16.0, **LONGROPE, **ORIGINAL}),
    ("longrope", {"attention_factor": 1.2, **LONGROPE, **ORIGINAL}),
    ("proportional", {"factor": 2.0, "partial_rotary_factor": 0.5}),
]


def rotary_config(scheme="default", parameters=None):
    parameters = {"rope_type": scheme, "rope_theta": 10000.0, **(parameters or {})}
    return LlamaConfig(head_dim=16, max_position_embeddings=256, rope_parameters=parameters)


def test_every_scaling_of_transformers_is_tested():
    assert {scheme for scheme, _ in SCALINGS} == {"default", *ROPE_INIT_FUNCTIONS}


@pytest.mark.parametrize("scheme, parameters", SCALINGS)
def test_rotary_scaling_equals_transformers(scheme, parameters):
    config = rotary_config(scheme, parameters)
    positions = np.array([[0, 1, 30, length - 1] for length in (64, 65, 256, 257, 700)])
    results = nn.rotary_angles(positions, 16, config.rope_parameters | {"max_position_embeddings": 256})
    for row, cos, sin in zip(positions, *results, strict=True):
        expected = LlamaRotaryEmbedding(config)(torch.ones(1), torch.tensor(row)[None])
        for got, wanted in zip((cos, sin), expected, strict=True):
            # An angle is rounded to float32, so the error grows with the position.
            assert (abs(got - wanted[0].chunk(2, -1)[0].numpy()) <= 2e-7 * (row[:, None] + 2)).all()


@pytest.mark.parametrize("tp", [1, 3])
def test_rotation_by_halves_interleaved_and_partial(tp):
    def make(d):
        pairs, interleaved = d.int(1, 4), d.of(True, False)

        def ours(x, angles):
            return nn.rotate(nx.shard(x, 1), nx.cos(angles), nx.sin(angles), interleaved=interleaved)

        def reference(x, angles):
            angles = (angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 2))[:, None]
            turned, partner = x[..., : 2 * pairs], rotate_every_two if interleaved else rotate_half
            turned = turned * angles.cos() + partner(turned[None])[0] * angles.sin()
            return torch.cat([turned, x[..., 2 * pairs :]], -1)

        return [normal(d, 3, d.int(1, 4), d.of(2 * pairs, 8, 9)), normal(d, 3, pairs)], ours, reference

    check(make, 6, tp)


def test_bfloat16_rotates_by_float32_angles():
    """bfloat16 cannot tell 256 from 257."""
    config, positions = rotary_config(), np.array([256, 257, 4095])
    x = np.random.default_rng(0).standard_normal((3, 2, 16)).astype(nx.bfloat16)
    got = nx.jit(lambda x, at: nn.rotary(config, nn.Cache(at, at + 1), 16)(x))(x, positions)
    wide = torch.tensor(x.astype(np.float32))
    cos, sin = (t[0, :, None] for t in LlamaRotaryEmbedding(config)(wide, torch.tensor(positions)[None]))
    assert got.dtype == nx.bfloat16
    np.testing.assert_allclose(
        got.astype(np.float32), wide * cos + rotate_half(wide) * sin, rtol=2**-8, atol=1e-6
    )


@pytest.mark.parametrize("tp, tokens", [(1, 1), (1, 6), (3, 1), (3, 6)])
def test_routed_experts(tp, tokens, monkeypatch):
    stored = {}
    monkeypatch.setattr(jitting, "_no_checkpoint", lambda weight: stored[weight.name])

    def make(d):
        stored.update(up=normal(d, 4, 7, 5), down=normal(d, 4, 5, 7))

        def ours(x, logits):
            w, (shares, chosen) = nx.Weights(Manifest(nx.float32)), nn.route(logits, 2)
            inner = nn.expert_linear(w["up"], x, chosen, nx.split(7), experts=4)
            return nn.expert_linear(w["down"], nn.relu(inner), chosen, 5, experts=4, shares=shares)

        def reference(x, logits):
            best, chosen = logits.topk(2)
            up, down = (torch.tensor(stored[name])[chosen] for name in ("up", "down"))
            return torch.einsum(
                "tk,tkon,tkn->to", best.softmax(-1), down, (up @ x[:, None, :, None])[..., 0].relu()
            )

        return [normal(d, tokens, 5), normal(d, tokens, 4)], ours, reference

    check(make, 1, tp)


@pytest.mark.parametrize("kernels", [True, False])
def test_an_expert_may_be_chosen_twice(kernels, monkeypatch):
    matrices, x = np.arange(24.0).reshape(3, 2, 4), np.arange(8.0).reshape(2, 4)
    monkeypatch.setattr(jitting, "_no_checkpoint", lambda _: matrices)
    w, chosen = nx.Weights(Manifest(nx.float32))["experts"], np.array([[1, 1], [2, 0]])
    got = nx.jit(lambda x, chosen: nn.expert_linear(w, x, chosen, 2, experts=3), kernels=kernels)(x, chosen)
    np.testing.assert_array_equal(got, np.einsum("tkni,ti->tkn", matrices[chosen], x))


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("dtype", [nx.bfloat16, nx.float16])
def test_16_bit_partial_sums_round_after_their_one_all_reduce(dtype, kernels, monkeypatch):
    """Each device's part is too large for float16, and too fine for bfloat16."""
    matrix = np.array([[512, 1, -512, 2]], dtype)
    monkeypatch.setattr(jitting, "_no_checkpoint", lambda weight: matrix.reshape(weight.shape))

    def sums(x):
        w, x = nx.Weights(Manifest(dtype)), nx.shard(x, 1)
        routed = nn.expert_linear(
            w["experts"], x, nx.zeros((1, 1), "int32"), 1, experts=1, shares=nx.ones((1, 1))
        )
        return nn.linear(w["linear"], x, 1) + routed + x @ matrix.T + 1

    run, x = nx.jit(sums, tp=2, kernels=kernels), np.array([[512, 1, 512, 1]], dtype)
    assert run(x).dtype == dtype and run(x).item() == 3 * 3 + 1
    assert collectives(run.lower(x)) == ["all-reduce"]


def test_an_attention_block_needs_one_all_reduce():
    def block(x, w):
        heads, kv_heads = nx.heads(9, 3)
        q, k, v = nn.linear({"weight": w}, x, [(heads, 4), (kv_heads, 4), (kv_heads, 4)])
        return nn.linear({"weight": w[:8, :1] * nx.ones(36)}, nn.attention(q, k, v).flatten(1), 8)

    assert collectives(nx.jit(block, tp=8).lower(np.ones((2, 8)), np.ones((60, 8)))) == ["all-reduce"]


X = np.ones((2, 4, 8), np.float32)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: nn.activation("gleu", X), "unknown activation 'gleu': choose from gelu"),
        (
            lambda: nn.rotary_angles([0], 8, {"rope_type": "axial", "rope_theta": 1e4}),
            "unknown rotary.*'axial'",
        ),
        (lambda: nn.rotary_angles([0], 8, {"type": "su", "rope_theta": 1e4}), "unknown rotary scaling 'su'"),
        (lambda: nn.rotary_angles([0], 8, {"rope_type": "linear", "rope_theta": 1e4}), "needs 'factor'"),
        (
            lambda: nn.rotary_angles([0], 8, {"partial_rotary_factor": 0, "rope_theta": 1e4}),
            "rotate 0 channels",
        ),
        (lambda: nn.rotary(SimpleNamespace(), nn.Cache([0], [1]), 8, {}), "needs 'rope_theta'"),
        (lambda: nn.rotate(X, X[0], X[0]), r"cannot rotate Tensor\(float32\[2, 4, 8\]\)"),
        (lambda: nn.attention(X, X[:, :3], X[:, :3]), "4 query heads do not divide among 3"),
        (lambda: nn.attention(X, X[..., :5], X), r"float32\[2, 4, 5\]"),
        (lambda: nn.attention(X, X[:1], X[:1]), "a key for each query"),
        (lambda: nn.attention(X, X, X, window=0), "window is a positive number"),
        (lambda: nn.attention(X, X, X, softcap=0), "soft cap is a positive number"),
        (lambda: nn.attention(X, X, X, slopes=[1.0]), "one ALiBi slope per head"),
        (lambda: nn.attention(X, X, X, score=lambda s, *_: s[0]), "must return the type it was given"),
        (lambda: nn.linear({"weight": X[0]}, X, 5), r"float32\[4, 8\].*\[5, 8\]"),
        (lambda: nn.layer_norm({"weight": X[0, 0]}, X), "'bias'"),
        (lambda: nn.embedding({"weight": X[0]}, np.array([4]), 4, 8), "indices from 4 to 4 do not fit"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(nx.Error, match=message):
        mistake()
