"""A model is traced at load: it keeps its function, keeps tokens apart, and stays within its tables."""

import inspect

import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph import nn, registry

WIDTH, VOCABULARY = 12, 101
PROMPTS = [tiny.prompt(3), tiny.prompt(19)]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def toy(middle, rows=VOCABULARY, head=lambda x: x, config=None, **options):
    """`middle` gets whichever of x, w, ids and cache it names. It may return a new cache too."""

    @nx.architecture("toy")
    def function(cfg, w, ids, cache):
        given = dict(x=nn.embedding(w["table"], ids, rows, WIDTH), w=w, ids=ids, cache=cache)
        x = middle(*(given[name] for name in inspect.signature(middle).parameters))
        x, cache = x if isinstance(x, tuple) else (x, cache)
        return x, lambda x: nn.head(w["head"], head(x), VOCABULARY), cache

    return nx.from_config(dict(model_type="toy", vocab_size=VOCABULARY, **config or {}), **options)


def scored(x, cache, score, **options):
    heads = x.reshape(-1, 3, 4)
    out, cache = cache.attend(heads, heads, heads, score=score, **options)
    return out.flatten(1), cache


def test_a_loaded_model_never_runs_its_function_again():
    calls, factor = [], [2.0]

    def middle(x, cache):
        calls.append(len(x))
        return scored(nx.tap("x", factor[0] * x), cache, lambda scores, *_: calls.append(0) or scores)

    with toy(middle, head=lambda x: calls.append(0) or factor[0] * x, max_length=128) as model:
        first, count = model.logits([5])[0], len(calls)
        factor[0] = 3.0
        np.testing.assert_allclose(model.logits([5] * 70), [first] * 70, atol=1e-5)
        model.generate(PROMPTS, max_new_tokens=3, temperature=1), model.taps([1, 2]), model._repr_html_()
    assert len(calls) == count


def test_random_constants_are_drawn_once():
    with toy(lambda x: x + np.random.default_rng().normal(size=WIDTH)) as model:
        np.testing.assert_array_equal(model.hidden_states([5] * 70), [model.hidden_states([5])[0]] * 70)


def rows(x):
    return nx.arange(len(x))


MIXERS = [
    lambda x: nx.cumsum(x, 0),
    lambda x: x - x.mean(0),
    lambda x: x / x.max(),
    lambda x: nn.softmax(x, 0),
    lambda x: nx.pad(x, [(1, 0), (0, 0)])[:-1],
    lambda x: x + nx.concatenate([nx.zeros((1, WIDTH)), x[:-1]]),
    lambda x: nx.concatenate([x[1:], x[:1]]),
    lambda x: nx.concatenate([nx.zeros((1, WIDTH)), x[1:]]) + x,
    lambda x: nx.concatenate([2 * x[:1], x[1:]]),
    lambda x: x[::-1],
    lambda x: nx.composite(lambda y: y - y.mean(0))(x),
    lambda x: x + x[0],
    lambda x: x * x[-1:],
    lambda x: x @ x.T @ x,
    lambda x: x.reshape(WIDTH, -1).T,
    lambda x: x.T.reshape(x.shape),
    lambda x: nn.rms_norm(None, x.T).T,
    lambda x: nn.attention(x[:, None], x[:, None], x[:, None])[:, 0],
    lambda x: x + nx.arange(len(x))[:, None],
    lambda x: x + np.arange(len(x))[:, None],
    lambda x: x * (nx.arange(len(x)) % 2)[:, None],
    lambda x, w: x + nn.embedding(w["p"], nx.arange(len(x)), 4096, WIDTH),
    lambda x, w: x + w.tensor("p", [4096, WIDTH])[: len(x)],
    lambda x: nn.rotate(x[:, None], *nn.rotary_angles(nx.arange(len(x)), 4, {"rope_theta": 9}))[:, 0],
    lambda x: x * nx.pad(nx.ones((1, 1)), [(0, len(x) - 1), (0, 0)]),
    lambda x: x * nx.concatenate([nx.zeros(1), nx.ones(len(x) - 1)])[:, None],
    lambda x, ids: x[nx.where(ids == 151643, 0, nx.arange(len(x)))],
    lambda x: nx.stack([row / len(x) for row in x]),
    lambda x: (nx.cumsum(x, 0) if len(x) < 600 else x) + np.zeros((len(x), 1)),
    lambda x: x / len(x),
    lambda x: x * np.log(len(x)),
    lambda x: x * nx.ones(len(x)).sum(),
    lambda x: x * np.full((len(x), 1), 1 / len(x)),
    lambda x: np.tril(np.ones((len(x), len(x)))) @ x,
    lambda x, cache: x[cache.positions],
    lambda x, cache: x * cache.positions.max(),
    lambda x: x[nx.maximum(nx.arange(len(x)) - 1, 0)],
    lambda x, cache: x[nx.arange(len(x)) - (cache.positions > 7)],
    lambda x: x * x[nx.arange(len(x)), nx.arange(len(x)) % WIDTH][:, None],
    lambda x, cache: x[rows(x) - (cache.positions == 5)],
    lambda x, cache: x[rows(x) - cache.positions % 4 // 2],
    lambda x, ids: x[nx.where(ids == 7, 0, rows(x))],
    lambda x, cache: x + x.reshape(-1)[rows(x) * WIDTH + cache.positions % 16][:, None],
    lambda x, cache: nx.scatter(x, rows(x) - cache.positions % 4 // 2, -x),
    lambda x: nx.scatter(x, [0], 0),
    lambda x, ids: nx.scatter(nx.zeros((VOCABULARY, WIDTH)), ids, x)[ids],
    lambda x, cache: scored(x, cache, lambda s, *_: s / s.max(-1, keepdims=True)),
    lambda x, cache: scored(x, cache, lambda s, *_: s - s.mean(0)),
    lambda x, cache: scored(x, cache, lambda s, *_: s[..., ::-1]),
    lambda x, cache: scored(x, cache, lambda s, *_: s / s.shape[-1]),
]


def source(function):
    return inspect.getsource(function).split(":", 1)[1].strip(" ,\n")


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("middle", MIXERS, ids=source)
def test_mixing_tokens_is_an_error_at_the_users_line(middle, tp):
    with pytest.raises(nx.Error, match=r"tokens|keys") as error:
        toy(middle, tp=tp)
    assert error.value.location == (__file__, middle.__code__.co_firstlineno)


def test_the_line_that_shifts_tokens_is_named_and_not_the_one_where_they_meet():
    def middle(x):
        before = nx.pad(x, [(1, 0), (0, 0)])[:-1]
        return x + nn.gelu(before)

    with pytest.raises(nx.Error, match="mixes tokens") as error:
        toy(middle)
    assert error.value.location[1] == middle.__code__.co_firstlineno + 1


def test_a_head_may_not_mix_tokens_either():
    with pytest.raises(nx.Error, match="mixes tokens"):
        toy(lambda x: x, head=lambda x: x - x.mean(0))


def dense_shares(x):
    shares, chosen = nn.route(x, 2)
    places = rows(x)[:, None] * WIDTH + chosen
    return nx.scatter(nx.zeros(x.size), places, shares).reshape(x.shape)


def in_chunks(x):
    return nx.concatenate([nn.gelu(x[at : at + 8]) for at in range(0, len(x), 8)])


def per_head(x, w):
    heads = nn.linear(w["q"], x, (nx.split(3), 4))
    return nx.replicate(nn.rms_norm(None, heads.reshape(-1, 4)).reshape(len(x), WIDTH))


def remembering(x, w):
    memory = w.tensor("memory", [5, 3, 4])
    return nn.attention(x.reshape(-1, 3, 4), memory, memory, causal=False).flatten(1)


# Each comes with whether one traced graph serves every bucket.
SEPARATE = [
    (lambda x: x * x[nx.arange(len(x)), x.argmax(-1)][:, None], True),
    (lambda x: x * x[rows(x)[:, None], nx.top_k(x, 3)[1]].sum(-1, keepdims=True), True),
    (lambda x: x * x.reshape(-1)[rows(x) * WIDTH + x.argmin(-1)][:, None], True),
    (lambda x: x * nx.take_along_axis(x.T, x.argmax(-1)[None], 0).T, True),
    (lambda x, w: x * nx.take_along_axis(w.tensor("b", [1, WIDTH]), x.argmax(-1)[:, None]), True),
    (lambda x: x[rows(x)] + nx.cumsum(x, 1) + nx.zeros((len(x), WIDTH)), True),
    (lambda x, w: (w.tensor("m", [WIDTH, WIDTH]) @ x.T).T + x[::-1][::-1], True),
    (lambda x: nx.einsum("ti,tj->tij", x, x).sum(1) + x[None].squeeze(), True),
    (lambda x: nx.repeat(x, 3, 0).reshape(len(x), 3, -1).sum(1), True),
    (lambda x: nx.multiply(*nx.chunk(nn.gelu(nx.concatenate([x, 2 * x])), 2, 0)), True),
    (lambda x: nx.stack([x, -x], 1).reshape(-1, WIDTH)[1::2], True),
    (lambda x: x + (nx.arange(x.size) % WIDTH).reshape(x.shape), True),
    (lambda x: nn.attention(*[x.reshape(-1, 3, 4).swapaxes(0, 1)] * 3).swapaxes(0, 1).flatten(1), True),
    (lambda x, ids: x * x.reshape(-1)[rows(x) * WIDTH + ids % WIDTH][:, None], True),
    (lambda x, ids: x * x[rows(x), ids % WIDTH][:, None], True),
    (lambda x: nx.flip(nx.flip(x, 0) * 2, 0), True),
    (lambda x, ids: x + nx.asarray(np.ones((1031, WIDTH)))[ids], False),
    (dense_shares, True),
    (remembering, True),
    (per_head, True),
    (lambda x: x * x[np.arange(len(x)), x.argmax(-1)][:, None] + np.ones((len(x), 1)), False),
    (lambda x, w: nn.gelu(nx.concatenate([w.tensor("extra", [2, WIDTH]), x]))[2:], False),
    (lambda x, w: x + nx.stack([w.tensor("bias", [WIDTH])] * len(x)), False),
    (in_chunks, False),
    (lambda x: nx.stack([row - row.mean() for row in x]), False),
]


@pytest.mark.parametrize(("middle", "resizable"), SEPARATE)
def test_a_function_that_keeps_tokens_apart_is_accepted(middle, resizable):
    with toy(middle) as model:
        assert model.programs.model._resizable == resizable
        alone = model.hidden_states([PROMPTS[1][-1]])
        np.testing.assert_allclose(model.hidden_states(PROMPTS)[1][-1:], alone, atol=1e-5)


@pytest.mark.parametrize("middle", [per_head, lambda x: nn.gelu(nx.shard(x, 0))])
def test_tokens_may_be_split_over_devices(middle):
    with toy(middle) as whole, toy(middle, tp=2) as split:
        np.testing.assert_allclose(split.logits(PROMPTS[1]), whole.logits(PROMPTS[1]), atol=1e-5)


def test_a_width_may_equal_the_traced_number_of_tokens():
    def middle(x, w):
        return nn.linear(w["down"], nn.rms_norm(None, nn.linear(w["up"], x, 2 * 1031)), WIDTH)

    with toy(middle) as model:
        np.testing.assert_array_equal(model.logits([1, 2, 3])[2:], model.logits([3]))


def test_a_score_function_may_use_each_querys_own_values():
    def middle(x, cache):
        return scored(x, cache, lambda s, *_: s * x[:, :3, None, None])

    def scaled_queries(x, cache):
        heads = x.reshape(-1, 3, 4)
        out, cache = cache.attend(heads * x[:, :3, None], heads, heads)
        return out.flatten(1), cache

    with toy(middle, max_length=32) as ours, toy(scaled_queries) as plain:
        np.testing.assert_allclose(ours.logits(PROMPTS[1]), plain.logits(PROMPTS[1]), atol=1e-5)


def test_a_mistake_calls_the_token_axis_by_its_name():
    with pytest.raises(nx.Error, match=r"float32\[tokens, 12\]"):
        toy(lambda x: x + nx.ones(5))


def table(w, rows=8):
    return w.tensor("small", [rows, WIDTH])


@pytest.mark.parametrize(
    "middle",
    [
        lambda w, ids: nn.embedding(w["small"], ids, nx.split(100), WIDTH),
        lambda w, ids: table(w, 100)[ids],
        lambda w, ids: nx.composite(lambda rows, at: rows[at + 1])(table(w, 100), ids - 1),
        lambda w, ids: nx.take(table(w, 101), ids + 1, 0),
        lambda w, ids: nx.take_along_axis(table(w, 50), ids[:, None] // 2, 0),
        lambda w, ids: w.tensor("small", [10, 10, WIDTH])[ids // 10, ids % 10],
        lambda x, w, ids: nn.expert_linear(w["e"], x, ids[:, None], WIDTH, experts=100)[:, 0],
    ],
    ids=source,
)
@pytest.mark.parametrize("tp", [1, 2])
def test_a_table_too_small_for_the_ids_is_an_error(middle, tp):
    with pytest.raises(nx.Error, match="too few for the model's 101 token ids") as error:
        toy(middle, tp=tp)
    assert error.value.location == (__file__, middle.__code__.co_firstlineno)


def test_a_table_too_small_for_the_previous_ids_is_an_error():
    def middle(x, w, ids, cache):
        earlier, cache = cache.previous(ids, 2)
        return x + table(w, 100)[earlier].sum(1), cache

    with pytest.raises(nx.Error, match="too few for the model's 101 token ids"):
        toy(middle)


def by_distance(w, bucket):
    biases = w.tensor("biases", [3, 8])
    return lambda s, head, q_pos, k_pos: s + biases[head, bucket(q_pos - k_pos)]


@pytest.mark.parametrize(
    ("middle", "longest"),
    [
        (lambda x, w, cache: x + nn.embedding(w["p"], cache.positions, nx.split(8), WIDTH), 8),
        (lambda x, w, cache: x + table(w)[cache.positions + 2], 6),
        (lambda x, w, cache: x + table(w)[cache.positions // 200], 1600),
        (lambda x, w, cache: x + table(w)[nx.stack([cache.positions] * 2, 1).sum(1)], 4),
        (lambda x, w, cache: x + table(w)[cache.positions % 9], 8),
        (lambda x, w, cache: x + table(w)[(cache.positions / 2).astype("int32")], 16),
        (lambda x, w, ids, cache: x + table(w)[cache.positions + ids % 4], 5),
        (lambda x, w, ids, cache: x + table(w)[nx.where((ids == 0) | (ids == 100), 0, cache.positions)], 8),
        (lambda x, w, ids, cache: x + table(w)[(cache.positions + ids) % 8], 2000),
        (lambda x, cache: x + nx.asarray(np.ones((8, WIDTH)))[cache.positions], 8),
        (lambda x, w, cache: scored(x, cache, by_distance(w, abs)), 8),
        (lambda x, w, cache: scored(x, cache, by_distance(w, abs), window=8), 2000),
        (lambda x, w, cache: scored(x, cache, by_distance(w, lambda d: nx.where(d < 8, d, 7))), 2000),
        (lambda x, w, cache: x + table(w)[cache.positions % 8], 2000),
        (lambda x, w, cache: x + table(w)[cache.positions - cache.positions // 8 * 8], 2000),
        (lambda x, w, ids: x + table(w)[nx.minimum(ids, 7)] + table(w)[x.argmax(-1) // 2], 2000),
    ],
)
@pytest.mark.parametrize("tp", [1, 2])
def test_a_table_of_positions_limits_the_length(middle, longest, tp):
    config = {"max_position_embeddings": 2000}
    with toy(middle, config=config, tp=tp) as model:
        assert model.max_length == longest
    with pytest.raises(nx.Error, match=f"limit of {longest} tokens"):
        toy(middle, config=config, max_length=longest + 1)


def test_linear_rope_scaling_allows_a_longer_context(tmp_path):
    scaling = dict(max_position_embeddings=16, rope_scaling=dict(rope_type="linear", factor=4.0))
    reference, prompt = tiny.save(tmp_path, **tiny.LLAMA | scaling), tiny.prompt(64)
    with nx.load(tmp_path) as default, nx.load(tmp_path, max_length=64) as longer:
        assert default.max_length == 16
        np.testing.assert_allclose(longer.logits(prompt), tiny.logits(reference, prompt), atol=5e-5)
    with pytest.raises(nx.Error, match="limit of 64 tokens"):
        nx.load(tmp_path, max_length=65)


@pytest.mark.parametrize("options", [dict(), dict(kernels=False, tp=2)], ids=["kernels", "portable-tp2"])
def test_taps_of_any_layout_are_joined_from_chunks(options):
    def middle(x, w):
        nx.tap("plain", x), nx.tap("turned", x.T), nx.tap("flat", x.reshape(-1, 4))
        nx.tap("twice", nx.concatenate([x, -x])), nx.tap("weight", w.tensor("gain", [WIDTH]))
        return x

    prompt = tiny.prompt(600)
    with toy(middle, head=lambda x: nx.tap("in head", 2 * x), **options) as model:
        other = model.submit([1], max_new_tokens=50)  # it shares the steps
        taps, x = model.taps(prompt), model.hidden_states(prompt)
        np.testing.assert_allclose(taps.pop("logits"), model.logits(prompt), atol=1e-5)
        assert len(other.result().tokens) == 50
    assert taps.pop("weight").shape == (WIDTH,)
    expected = {"plain": x, "turned": x.T, "flat": x.reshape(-1, 4), "twice": np.concatenate([x, -x])}
    np.testing.assert_equal(taps, expected | {"in head": 2 * x})


def test_tapped_scores_hold_only_the_keys_that_each_query_sees():
    def middle(x, cache):
        return scored(nx.tap("x", x), cache, lambda s, *_: nx.tap("scores", s), scale=1)

    with toy(middle, max_length=64) as model:
        model.logits(tiny.prompt(60))  # leaves keys in the pages
        taps = model.taps(tiny.prompt(20))
    heads = taps["x"].reshape(20, 3, 4)
    np.testing.assert_allclose(taps["scores"][0], np.tril(np.einsum("qhd,khd->hqk", heads, heads)), atol=1e-5)
