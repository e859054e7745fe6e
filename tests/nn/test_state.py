"""State other than keys and values: `cache.previous`, `nn.causal_conv`, and LFM2, which uses them."""

import harness
import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph import nn, registry

PATHS = [dict(), dict(tp=2), dict(kernels=False), dict(kernels=False, tp=3)]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def model_of(body, **options):
    @nx.architecture("stateful")
    def function(cfg, w, ids, cache):
        x, cache = body(w, ids, cache)
        return x.astype("float32"), lambda x: nn.head(w["head"], x, 101), cache

    return nx.from_config({"model_type": "stateful"}, max_length=640, **options)


def shifted(values, count):
    """For each entry, the `count` before it."""
    padded = np.concatenate([np.zeros((count, *np.shape(values)[1:])), values])
    return np.stack([padded[n : n + count] for n in range(len(values))])


@pytest.mark.parametrize("options", [dict(), dict(kernels=False)], ids=str)
@pytest.mark.parametrize("count", [1, 20])
def test_previous_ids_stay_within_their_sequence(count, options):
    prompts = [tiny.prompt(n) for n in (1, 600, 33)]
    with model_of(lambda w, ids, cache: cache.previous(ids, count), **options) as model:
        for prompt, found in zip(prompts, model.hidden_states(prompts), strict=True):
            np.testing.assert_array_equal(found, shifted(prompt, count))
        (usage,) = model.cache_usage()
        assert (usage.window, usage.held) == (count + 1, 0)


@pytest.mark.parametrize("options", [dict(tp=2), dict(dtype="bfloat16")], ids=str)
def test_previous_keeps_a_tensors_shape_type_and_split(options):
    def body(w, ids, cache):
        x = nx.tap("x", nn.linear(w["in"], nn.embedding(w["table"], ids, 101, 8), (3, nx.split(5))))
        earlier, cache = cache.previous(x, 2)
        assert (earlier.dtype, bool(earlier.sharding)) == (x.dtype, bool(x.sharding))
        return nx.replicate(nx.tap("earlier", earlier)).flatten(1), cache

    with model_of(body, **options) as model:
        taps = model.taps(tiny.prompt(19))
    np.testing.assert_array_equal(taps["earlier"].astype("float32"), shifted(taps["x"].astype("float32"), 2))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda w, ids, cache: cache.previous(ids, 0), "at least 1"),
        (lambda w, ids, cache: cache.previous(nx.ones((3, 2)), 1), "a row for each token"),
        (lambda w, ids, cache: (cache.previous(ids, 1)[0], cache), "out of date"),
        (lambda w, ids, cache: cache.previous(ids[::-1], 1), "mixes tokens"),
        (lambda w, ids, cache: cache.previous(ids[:, None][:, :0], 1), "no entries"),
        (lambda w, ids, cache: nx.composite(lambda x: cache.previous(x, 1)[0])(ids), "not in its head or in"),
        (lambda w, ids, cache: nn.causal_conv(w["conv"], ids, cache, size=2), r"takes \[tokens, channels\]"),
    ],
)
def test_mistakes_are_named(body, message):
    with pytest.raises(nx.Error, match=message):
        model_of(body)


@pytest.mark.parametrize("use", [lambda c, x: c.previous(x, 1), lambda c, x: c.attend(*[x[:, None]] * 3)])
def test_the_head_cannot_use_the_cache(use):
    @nx.architecture("stateful")
    def function(cfg, w, ids, cache):
        return nn.embedding(w["table"], ids, 8, 8), lambda x: use(cache, x)[0][:, 0], cache

    with pytest.raises(nx.Error, match=r"not in its head.*test_state\.py"):
        nx.from_config({"model_type": "stateful"})


def test_previous_keeps_values_of_every_type():
    kinds = ["bool", "int8", "uint8", "uint32", "float16", "bfloat16"]

    def body(w, ids, cache):
        results = []
        for kind in kinds:
            earlier, cache = cache.previous((x := (ids % 7).astype(kind)), 2)
            assert earlier.dtype == x.dtype
            results.append(earlier.astype("float32"))
        return nx.concatenate(results, 1), cache

    prompt = np.array(tiny.prompt(19))
    with model_of(body) as model:
        expected = [shifted(prompt % 7 > 0 if kind == "bool" else prompt % 7, 2) for kind in kinds]
        np.testing.assert_array_equal(model.hidden_states(prompt), np.concatenate(expected, 1))


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2")
    return folder, harness.save(folder, "lfm2", conv_bias=True, num_hidden_layers=3)


@pytest.mark.parametrize("options", PATHS, ids=str)
def test_lfm2_reuses_a_prefix(lfm2, options):
    first, second = (tiny.prompt(35) + tiny.prompt(3, seed) for seed in (1, 2))
    with harness.load(lfm2[0], **options) as model:
        model.generate(first, max_new_tokens=2)
        batches = harness.record_batches(model)
        harness.assert_decodes_as(model, lfm2[1], [second], 6)
    assert batches[0].chunks[0].start == 32


@pytest.mark.parametrize("options", PATHS[1:3], ids=str)
def test_lfm2_rolls_wrong_drafts_back(lfm2, tmp_path, options):
    harness.save(tmp_path, "lfm2", seed=1)
    for draft in (tmp_path, lfm2[0]):
        with harness.load(lfm2[0], draft=draft, **options) as model:
            batches = harness.record_batches(model)
            harness.assert_decodes_as(model, lfm2[1], [tiny.prompt(13)], 12)
        assert len(batches[1].rows) == 5 and (len(batches) < 6) == (draft == lfm2[0])
