"""`nn.delta_rule`, `nn.ssm`, `nn.causal_conv` and `cache.scan`, against loops in numpy."""

import harness
import matrix
import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph import nn, registry
from nxgraph.backends import pjrt
from nxgraph.engine.scheduler import Drafter

HEADS, KEY_HEADS, KEYS, VALUES = 6, 2, 19, 70
PROMPTS = [tiny.prompt(n) for n in (1, 150, 33)]
PATHS = [dict(), dict(kernels=False), dict(tp=4), dict(kernels=False, tp=3)]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def model_of(body, **options):
    """`body(new, cache)` makes its inputs with `new(name, *shape)`. They are tapped, and so is its result."""

    @nx.architecture("recurrent")
    def function(cfg, w, ids, cache):
        x = nn.rms_norm(None, nn.embedding(w["table"], ids, 101, 16))
        out, cache = body(lambda name, *shape: nx.tap(name, nn.linear(w[name], x, shape)), cache)
        hidden = nn.linear(w["down"], nx.tap("out", out).flatten(1), 16)
        return nn.rms_norm(None, hidden), lambda x: nn.head(w["head"], x, 101), cache

    return nx.from_config({"model_type": "recurrent"}, **{"max_length": 640} | options)


def linear_attention(q, k, v, decay, beta, delta):
    q, k = (np.repeat(x, HEADS // KEY_HEADS, 1) for x in (q, k))
    state, outputs = np.zeros((HEADS, KEYS, VALUES)), []
    for n in range(len(v)):
        state = state * np.exp(decay[n]).reshape(HEADS, -1, 1)
        new = v[n] - delta * np.einsum("hk,hkv->hv", k[n], state)
        state = state + np.einsum("hk,h,hv->hkv", k[n], beta[n], new)
        outputs.append(np.einsum("hk,hkv->hv", q[n], state))
    return np.stack(outputs)


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def qkv(new):
    heads, key_heads = nx.heads(HEADS, KEY_HEADS)
    return new("q", key_heads, KEYS), new("k", key_heads, KEYS), new("v", heads, VALUES), heads


def delta_rule(*channels):
    def body(new, cache):
        q, k, v, heads = qkv(new)
        return nn.delta_rule(
            q, k, v, -nx.exp(2 * new("a", heads, *channels) - 3), nx.sigmoid(new("b", heads)), cache
        )

    def expected(q, k, v, a, b):
        return linear_attention(
            unit(q) / KEYS**0.5, unit(k), v, -np.exp(2 * a - 3), 1 / (1 + np.exp(-b)), True
        )

    return body, expected


def ssm():
    rates = -np.geomspace(0.05, 50, HEADS)

    def body(new, cache):
        q, k, v, heads = qkv(new)
        return nn.ssm(v, abs(new("dt", heads)), rates, k, q, cache)

    return body, lambda q, k, v, dt: linear_attention(q, k, v, abs(dt) * rates, abs(dt), False)


def scan():
    """A tuple of states of two types, one of them split, and a step that closes over a tensor."""

    def body(new, cache):
        gains = nx.arange(5) / 5

        def step(state, x):
            total, count = state
            total = nx.tanh(total * gains + x)
            return total * count, (total, count % 7 + 1)

        return cache.scan(step, (nx.ones((HEADS, 5)), nx.asarray(3)), new("x", nx.split(HEADS), 5))

    def expected(x):
        total, outputs = np.ones((HEADS, 5)), []
        for n, row in enumerate(x):
            total = np.tanh(total * np.arange(5) / 5 + row)
            outputs.append(total * ((n + 2) % 7 + 1))
        return np.stack(outputs)

    return body, expected


def convolution():
    """A scan after it puts its state in the snapshots."""
    weight, bias = np.random.default_rng(0).normal(size=(300, 1, 4)), np.linspace(-1, 1, 300)

    def body(new, cache):
        parts = [new("x", nx.split(3), 90), new("y", 30)]
        parts, cache = nn.causal_conv(
            dict(weight=weight, bias=bias), parts, cache, size=4, bias=True, activation="silu"
        )
        joined = nx.concatenate([nx.replicate(parts[0].flatten(1)), parts[1]], 1)
        return cache.scan(lambda state, x: (x, state), nx.zeros(1), joined)

    def expected(x, y):
        padded = np.pad(np.concatenate([x.reshape(len(x), -1), y], 1), [(3, 0), (0, 0)])
        sums = sum(padded[n : n + len(x)] * weight[:, 0, n] for n in range(4)) + bias
        return sums / (1 + np.exp(-sums))

    return body, expected


LAYERS = dict(
    delta=delta_rule(), by_channel=delta_rule(KEYS), ssm=ssm(), scan=scan(), convolution=convolution()
)


@matrix.parametrize([*((name, PATHS[0]) for name in LAYERS), ("delta", PATHS[1])], name=LAYERS, options=PATHS)
def test_a_layer_follows_its_formula_in_prefill_and_in_decoding(name, options):
    body, expected = LAYERS[name]
    with model_of(body, **options, max_length=256, buckets=[256]) as model:
        taps = {key: x.astype(np.float64) for key, x in model.taps(PROMPTS[1]).items() if key != "logits"}
        out = taps.pop("out")
        np.testing.assert_allclose(out, wanted := expected(**taps), atol=3e-6 * abs(wanted).max(), rtol=0)
        for prompt, (tokens, logprobs) in zip(
            PROMPTS[1:], harness.decode(model, PROMPTS[1:], 4), strict=True
        ):
            logits = model.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
            harness.assert_close(logprobs, harness.log_softmax(logits))


@pytest.mark.parametrize("name", ["by_channel", "scan", "convolution"])
def test_on_the_kernels_no_bit_depends_on_the_batch_or_the_chunks(name):
    prompts = [tiny.prompt(500), tiny.prompt(100)]
    with model_of(LAYERS[name][0]) as model:
        for prompt, together in zip(prompts, model.hidden_states(prompts), strict=True):
            np.testing.assert_array_equal(together, model.hidden_states(prompt))


@pytest.mark.parametrize("options", [dict(), dict(kernels=False)], ids=str)
def test_what_a_slot_held_before_reaches_no_result(options):
    with model_of(LAYERS["delta"][0], prefix_reuse=False, **options) as model:
        before, runner = harness.decode(model, PROMPTS[:1], 3)[0], model.engine.core.runner
        runner.pools = [runner.backend.put([np.full(x.shape, np.nan, np.float32)]) for x in runner.pools]
        np.testing.assert_array_equal(harness.decode(model, PROMPTS[:1], 3)[0][1], before[1])


@pytest.mark.parametrize(("name", "kernels"), [("ssm", False), ("convolution", False), ("convolution", True)])
def test_a_step_does_not_copy_its_pools(name, kernels):
    with model_of(LAYERS[name][0], kernels=kernels, max_batch=1024) as model:
        programs, buckets = model.programs, model.programs.buckets
        steps = [buckets.step(1, 1), buckets.step(2, 1), buckets.step(2, 1, has_drafts=True)]
        for bucket in dict.fromkeys(steps + ([] if kernels else [buckets.prefill(16, 1)])):
            program = pjrt.devices("cpu", 1).compile(programs.step(bucket).proto)
            temporaries = program.get_compiled_memory_stats().temp_size_in_bytes
            assert temporaries < programs.pools.total_bytes(programs.pool_sizes) / 4, bucket


def test_sixteen_bit_inputs_keep_a_float32_state():
    body, expected = LAYERS["ssm"]
    with model_of(body, dtype="bfloat16") as model:
        taps = {key: x for key, x in model.taps(PROMPTS[1]).items() if key != "logits"}
    out = taps.pop("out")
    assert out.dtype == nx.bfloat16
    wanted = expected(**{key: x.astype(np.float64) for key, x in taps.items()})
    np.testing.assert_allclose(out.astype(np.float64), wanted, rtol=2**-8, atol=1e-4)


def scanning(step, initial=lambda x: nx.zeros(3)):
    def body(new, cache):
        x = new("x", 3)
        return cache.scan(lambda state, row: step(state, row, x), initial(x), x)

    return body


def leaking(new, cache):
    inner = []
    out, cache = cache.scan(lambda state, x: (inner.append(x * 2) or x, state), [nx.zeros(1)], new("x", 3))
    return out + inner[-1], cache


def ruling(q=(2, 4), v=(2, 5), decay=(2,), beta=(2,)):
    return lambda new, cache: nn.delta_rule(
        new("q", *q), new("k", *q), new("v", *v), new("a", *decay), new("b", *beta), cache
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (scanning(lambda state, row, x: state + row), "must return"),
        (scanning(lambda state, row, x: (row, state[:2])), "a state like the initial one"),
        (scanning(lambda state, row, x: (row, state > 0)), "astype"),
        (scanning(lambda state, row, x: (nx.tap("inner", row), state)), "cannot call nx.tap"),
        (scanning(lambda state, row, x: (row + x[0], state)), "mixes tokens"),
        (scanning(lambda state, row, x: (row + x, state)), "closes over"),
        (
            scanning(lambda state, row, x: (row, state), nx.zeros_like),
            "must not depend on the number of tokens",
        ),
        (scanning(lambda state, row, x: (row, state), lambda x: x[0]), "mixes tokens"),
        (lambda new, cache: cache.scan(nx.zeros(3), new("x", 3)), "takes a function"),
        (scanning(lambda state, row, x: (row, state), lambda x: None), "a tensor or a tuple"),
        (leaking, "is used outside it"),
        (ruling(v=(3, 5)), "as many heads for each key head"),
        (ruling(decay=(2, 5)), r"\[tokens, heads, 4\]"),
        (ruling(beta=(2, 1)), "takes beta as"),
        (ruling(q=(2, nx.split(4))), "ambiguous"),
        (lambda new, cache: nn.ssm(*[new("x", 2, 3)] * 5, cache), r"dt as \[tokens, heads\]"),
        (lambda new, cache: nn.causal_conv({}, new("x", 3), cache, size=2, activation="swoosh"), "swoosh"),
    ],
)
def test_mistakes_are_named(body, message):
    with pytest.raises(nx.Error, match=message):
        model_of(body, tp=2)


@pytest.mark.parametrize("name", ["scan", pytest.param("by_channel", marks=pytest.mark.matrix)])
def test_the_neuron_stand_ins_run_a_layer_without_loops(neuron, name):
    class Repeating(Drafter):
        def propose(self, room):
            return {request: request.tokens[-1:] * most for request, most in room.items()}

    prompts, options = [tiny.prompt(18), [7]], dict(max_length=32, max_batch=4, dtype="float32")
    with model_of(LAYERS[name][0], **options) as on_cpu:
        expected = harness.decode(on_cpu, prompts, 8)
    with model_of(LAYERS[name][0], backend="neuron", tp=2, **options) as model:
        model.engine.core.scheduler.drafter = Repeating()
        batches = harness.record_batches(model)
        for ours, theirs in zip(harness.decode(model, prompts, 8), expected, strict=True):
            harness.assert_close(ours[1], theirs[1])
    assert any(batch.bucket.is_sequential for batch in batches)


@pytest.mark.parametrize("options", [dict(tp=3), dict(quantize="int8")], ids=str)
def test_a_step_may_use_layers_and_sum_over_devices(options):
    @nx.architecture("recurrent")
    def rnn(cfg, w, ids, cache):
        def step(state, x):
            wide = nn.gelu(nn.linear(w["up"], nn.rms_norm(w["norm"], state + x), nx.split(20)))
            return (state := nn.linear(w["down"], wide, 16)), state

        x, cache = cache.scan(step, nx.zeros(16), nn.embedding(w["table"], ids, 101, 16))
        return x, lambda x: nn.head(w["head"], x, 101), cache

    with (
        nx.from_config({"model_type": "recurrent"}) as plain,
        nx.from_config(plain.config, **options) as model,
    ):
        ours, theirs = (each.logits(tiny.prompt(5)) for each in (model, plain))
    assert np.abs(ours - theirs).max() < (0.1 if "quantize" in options else 1e-5) < theirs.std()


@pytest.mark.parametrize(("groups", "tp"), [(1, 3), (2, 1), (2, 2), (2, 4)])
def test_a_norm_over_groups_of_heads(groups, tp):
    """At tp 4, two devices share each group."""
    x, weight = np.random.default_rng(0).normal(size=(3, 6, 5)), np.linspace(1, 2, 30)
    split = nx.heads(6, groups)[0]
    found = nx.jit(
        lambda x: nn.group_rms_norm({"weight": weight}, nx.shard(x, 1, split).flatten(1), groups, 0.1), tp=tp
    )(x)
    parts = x.reshape(3, groups, -1)
    expected = (parts / np.sqrt((parts**2).mean(-1, keepdims=True) + 0.1)).reshape(3, -1) * weight
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(nx.Error, match="does not divide into 7 groups"):
        nn.group_rms_norm(None, x, 7)
