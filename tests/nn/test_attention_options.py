"""Sinks, chunks, reused keys and values, and latents in `cache.attend`, against numpy."""

import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph import nn, registry
from nxgraph.backends import pjrt

HEADS, WIDTH = 6, 16
SINKS = np.linspace(-2, 4, HEADS, dtype=np.float32)


def fading(scores, head, q_pos, k_pos):
    return scores - 0.1 * (head + 1) * (q_pos - k_pos)


# Each layer's KV heads and keywords. `reuse` is the number of an earlier layer.
LAYERS = [
    (2, dict(sinks=SINKS, chunk=24)),
    (1, dict(v=slice(0, 12), softcap=3.0)),
    (2, dict(window=24)),  # It writes to the buffer of layer 0, between that one's reads.
    (2, dict(reuse=0, window=9, slopes=nn.alibi_slopes(HEADS))),
    (1, dict(reuse=1, score=fading, sinks=SINKS, chunk=50, window=30)),
    (3, dict(v=slice(None), score=fading)),
]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def model_of(body, **options):
    @nx.architecture("attending")
    def function(cfg, w, ids, cache):
        x, cache = body(w, nn.rms_norm(None, nn.embedding(w["table"], ids, 101, 512)), cache)
        return x, lambda x: nn.head(w["head"], x, 101), cache

    return nx.from_config({"model_type": "attending"}, max_length=128, **options)


def layers(w, x, cache):
    """No layer needs another's result, so nothing but the cache orders them."""
    caches, results = [], []
    for n, (kv_count, keywords) in enumerate(LAYERS):
        heads, kv_heads = nx.heads(HEADS, kv_count)
        q = nx.tap(f"q{n}", nn.linear(w[f"q{n}"], x, (heads, WIDTH)))
        if "reuse" in keywords:
            keywords = keywords | dict(reuse=caches[keywords["reuse"]])
        else:
            shape = (kv_heads if kv_count > 1 else 1, WIDTH)
            keywords = {
                name: nx.tap(f"{name}{n}", nn.linear(w[f"{name}{n}"], x, shape)) for name in "kv"
            } | keywords
        out, cache = cache.attend(q, **keywords)
        caches.append(cache)
        results.append(nx.replicate(out).flatten(1))
    return nx.concatenate(results[::-1], 1), cache


def attention(q, k, v, window=999, chunk=999, softcap=None, slopes=None, sinks=None, score=None, reuse=None):
    k, v = (np.repeat(x, HEADS // x.shape[1], 1) for x in (k, k[..., v] if isinstance(v, slice) else v))
    head, q_pos, k_pos = np.ogrid[:HEADS, : len(q), : len(q)]
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(WIDTH)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    scores = scores if slopes is None else scores - slopes[head] * (q_pos - k_pos)
    scores = score(scores, head, q_pos, k_pos) if score else scores
    visible = (k_pos <= q_pos) & (q_pos - k_pos < window) & (q_pos // chunk == k_pos // chunk)
    weights = np.exp(np.where(visible, scores, -np.inf))
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[head]))
    return np.einsum("hqk,khd->qhd", weights / total, v).reshape(len(q), -1)


@pytest.fixture(scope="module")
def expected():
    """The hidden states of the prompt of 70 tokens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_users", {})
        with model_of(layers) as model:
            taps = model.taps(tiny.prompt(70))
    results = []
    for n, (_, keywords) in enumerate(LAYERS):
        source = keywords.get("reuse", n)
        values = dict(v=LAYERS[source][1].get("v", taps[f"v{source}"]))
        results.append(attention(taps[f"q{n}"], taps[f"k{source}"], **keywords | values))
    return np.concatenate(results[::-1], 1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (dict(), 1e-5),
        (dict(kernels=False, tp=4), 1e-5),
        (dict(kv_dtype="int8", tp=3), 0.02),
        pytest.param(dict(kv_dtype="int8", kernels=False), 0.02, marks=pytest.mark.matrix),
        pytest.param(dict(kv_dtype="bfloat16", tp=8), 0.01, marks=pytest.mark.matrix),
        pytest.param(dict(kv_dtype="float16", kernels=False), 0.002, marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_options_match_numpy(expected, options, error):
    prompt = tiny.prompt(70)
    with model_of(layers, **options) as model:
        found = model.hidden_states([prompt, prompt[:1]])
    np.testing.assert_allclose(found[0], expected, atol=error * np.abs(expected).max())
    np.testing.assert_allclose(found[1], expected[:1], atol=error * np.abs(expected).max())


@pytest.mark.parametrize("kernels", [True, False])
def test_reuse_adds_no_pool_and_copies_none(kernels):
    with model_of(layers, kernels=kernels, kv_tokens=2**17, max_batch=1024) as model:
        programs = model.programs
        # A latent whose every channel is a value has one more channel.
        assert [state.shape for state in programs.pools.states] == [(2, 32), (1, 16), (2, 32), (3, 17)]
        assert [state.policy.window for state in programs.pools.states] == [24, None, 24, None]
        smallest = min(spec.nbytes for spec in programs.pools.specs(programs.pool_sizes))
        for tokens in (1, 8):
            compiled = pjrt.devices("cpu", 1).compile(programs.step(programs.buckets.step(tokens, 1)).proto)
            assert compiled.get_compiled_memory_stats().temp_size_in_bytes < smallest / 2


def after(first, second):
    """Two calls. `second` makes its keywords from the first one's cache and the tensor that is q, k and v."""

    def body(w, x, cache):
        x = x.reshape(-1, 2, 256)
        _, cache = cache.attend(x, x, x, **first)
        out, cache = cache.attend(**dict(q=x) | second(cache, x))
        return nx.replicate(out).flatten(1), cache

    return body


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (after(dict(chunk=0), None), "chunk is a positive number"),
        (after(dict(sinks=np.zeros(3)), None), "one sink per head"),
        (after({}, lambda cache, x: dict(k=x)), "needs k and v"),
        (lambda w, x, cache: nn.per_head_linear(w, x[:, None], (4, 8)), r"multiply \[tokens, heads, 8\]"),
        (lambda w, x, cache: nn.per_head_linear(w, x[:, None], 4), "two sizes"),
        (lambda w, x, cache: nn.per_head_linear(w, x[:, None], (4, 512), rows=slice(4, 8)), "block of 4"),
        (after({}, lambda cache, x: dict(k=x, reuse=cache)), "not both"),
        (after({}, lambda cache, x: dict(reuse=0)), "cache that an earlier call"),
        (lambda w, x, cache: cache.attend(x[:, None], reuse=cache), "cache that an earlier call"),
        (after({}, lambda cache, x: dict(q=x[..., :8], reuse=cache)), r"as \[tokens, heads, width\]"),
        (after({}, lambda cache, x: dict(q=nx.shard(x, 1), reuse=cache)), "not split as"),
        (after(dict(window=8), lambda cache, x: dict(reuse=cache)), "only its last 8 tokens"),
        (after(dict(chunk=8), lambda cache, x: dict(reuse=cache, window=9)), "only its last 8 tokens"),
        *(
            (after({}, lambda cache, x, v=v: dict(k=x, v=v)), "slice of neighbouring channels")
            for v in (slice(0, 257), slice(4, 4), slice(0, 8, 2), slice(0.5))
        ),
    ],
)
def test_mistakes_are_named(body, message):
    with pytest.raises(nx.Error, match=message):
        model_of(body, tp=2)


@pytest.mark.parametrize("options", [dict(), dict(tp=2, quantize="int8"), dict(kernels=False, tp=3)], ids=str)
def test_each_head_is_multiplied_by_its_own_block(options):
    def body(w, x, cache):
        x = nx.shard(x[:, :35].reshape(-1, 5, 7), 1)
        y = nn.per_head_linear(w["blocks"], x, (9, 7), rows=slice(2, 6))
        z = nn.per_head_linear(w["blocks"], y, (9, 7), rows=slice(-4, None), transposed=True)
        blocks = w.tensor("blocks.weight", [45, 7]).reshape(5, 9, 7)
        for name, value in dict(x=x, z=z, blocks=blocks).items():
            nx.tap(name, value)
        return nx.replicate(z).flatten(1), cache

    with model_of(body, **options) as model:
        taps = model.taps(tiny.prompt(3))
    expected = np.einsum("thi,hoi,hoj->thj", taps["x"], taps["blocks"][:, 2:6], taps["blocks"][:, 5:])
    np.testing.assert_allclose(taps["z"], expected, atol=1e-5 * np.abs(expected).max())
