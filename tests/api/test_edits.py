"""`steer`, `patch`, `taps=`, embeddings as a prompt and `cache_salt`, against torch's hooks."""

import itertools

import harness
import hooks
import matrix
import numpy as np
import pytest
import tiny
import torch
from hooks import noise

import nxgraph as nx
from nxgraph import nn, registry
from nxgraph.checks import torch_module
from nxgraph.util import host

WIDTH, PROMPT, OTHER = 36, tiny.prompt(37), tiny.prompt(5)
EMBEDDING, LAYER, ATTENTION, MLP = (
    f"model.{name}" for name in ("embed_tokens", "layers.0", "layers.1.self_attn", "layers.0.mlp")
)
STEER = {LAYER: noise(WIDTH), ATTENTION: noise(WIDTH, 1)}
PATCH = {MLP: noise((len(PROMPT), WIDTH), 2), LAYER: noise((len(PROMPT), WIDTH), 3)}
# One prompt's edits each. The last has none.
MIXED = [dict(steer=STEER), dict(patch=PATCH), dict(steer={MLP: noise(WIDTH)}, patch={MLP: PATCH[MLP]}), {}]
OPTIONS = {
    "plain": dict(draft=None),
    "self": dict(draft="self"),
    "lookup": dict(draft="lookup"),
    "tp2": dict(tp=2, draft="self"),
    "tp3": dict(tp=3),
    "portable": dict(kernels=False),
    "portable tp2": dict(kernels=False, tp=2, draft="lookup"),
    "preempted": dict(kv_tokens=112, prefix_reuse=False),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny.save(folder, **tiny.LLAMA)


@pytest.fixture(scope="module")
def model(llama):
    with harness.load(llama[0], draft=None) as model:
        yield model


def columns(each):
    return {name: [edits.get(name) for edits in each] for name in ("steer", "patch")}


def assert_generates_as_hooks(model, reference, count=14, **settings):
    completions = model.generate(
        [PROMPT] * len(MIXED), max_new_tokens=count, logprobs=0, **columns(MIXED), **settings
    )
    assert len({tuple(completion.tokens) for completion in completions}) == len(MIXED)
    for edits, completion in zip(MIXED, completions, strict=True):
        read = PROMPT + completion.tokens[:-1]
        with hooks.edited(reference, **edits):
            expected = tiny.logits(reference, read)[len(PROMPT) - 1 :]
            taps = torch_module.run(reference, read, settings.get("taps", []))
        assert completion.tokens == expected.argmax(-1).tolist()
        harness.assert_close(completion.logprobs, harness.log_softmax(expected).max(-1))
        for name in settings.get("taps", []):
            harness.assert_close(completion.taps[name], taps[name].reshape(len(read), -1))


@matrix.parametrize(["plain", "self", "tp2", "portable"], options=OPTIONS)
def test_a_mixed_batch_generates_and_records_as_hooks_do(llama, options):
    with harness.load(llama[0], **OPTIONS[options]) as model:
        assert_generates_as_hooks(model, llama[1])
        assert_generates_as_hooks(model, llama[1], taps=["model.layers.1", LAYER, "logits"])


def test_a_smaller_model_drafts_for_edited_requests(llama):
    with harness.load(llama[0], draft=llama[0]) as model:
        assert_generates_as_hooks(model, llama[1], taps=[LAYER])


def test_edits_run_on_the_neuron_stand_ins(neuron, llama):
    with harness.load(llama[0], backend="neuron", tp=2, dtype="float32", max_batch=4) as model:
        assert_generates_as_hooks(model, llama[1], count=4)


def test_logits_hidden_states_scores_and_taps_take_edits(model, llama):
    prompts = [PROMPT] * len(MIXED)
    logits, scores = model.logits(prompts, **columns(MIXED)), model.score(prompts, **columns(MIXED))
    for n, edits in enumerate(MIXED):
        expected = hooks.logits(llama[1], PROMPT, **edits)
        harness.assert_close(logits[n], expected)
        harness.assert_close(scores[n], harness.log_softmax(expected)[range(len(PROMPT) - 1), PROMPT[1:]])
        harness.assert_close(model.head(model.hidden_states(PROMPT, **edits)), expected)
    taps = model.taps(PROMPT, [MLP, LAYER], steer={LAYER: STEER[LAYER]}, patch=PATCH)
    np.testing.assert_array_equal(taps[MLP], PATCH[MLP])
    np.testing.assert_array_equal(taps[LAYER], PATCH[LAYER] + STEER[LAYER])


def test_a_patch_spans_the_chunks_of_a_long_prompt(tmp_path):
    reference = tiny.save(tmp_path, **tiny.LLAMA | dict(max_position_embeddings=700))
    prompt, patch = tiny.prompt(600), {LAYER: noise((600, WIDTH))}
    with nx.load(tmp_path) as model:
        logits = model.logits([OTHER, prompt], patch=[None, patch])[1]
    harness.assert_close(logits, hooks.logits(reference, prompt, patch=patch))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_edits_change_no_bit_of_another_request(llama, dtype):
    settings = dict(max_new_tokens=9, temperature=1, seed=[4, 4], logprobs=5)
    with harness.load(llama[0], dtype=dtype, prefix_reuse=False) as model:
        steer = dict.fromkeys(model.tap_names, noise(WIDTH))
        patch = dict.fromkeys(model.tap_names, PATCH[MLP])
        plain = model.generate([PROMPT, PROMPT], **settings)
        mixed = model.generate([PROMPT, PROMPT], steer=[steer, None], patch=[patch, None], **settings)
    assert mixed[1] == plain[1] and mixed[0] != plain[0]


def test_other_values_compile_nothing(model):
    def run(seed):
        edits = dict(steer={LAYER: noise(WIDTH, seed)}, patch={MLP: noise((len(PROMPT), WIDTH), seed)})
        return model.generate(PROMPT, max_new_tokens=3, logprobs=0, **edits).logprobs

    first, programs = run(10), dict(model.engine.core.runner.compiled)
    assert run(11) != first and model.engine.core.runner.compiled == programs


def test_a_batch_does_not_compile_again_as_its_edited_requests_end(llama):
    with harness.load(llama[0], draft=None) as model:
        steer = [{name: noise(WIDTH)} for name in model.tap_names]
        lengths = list(range(3, 3 + len(steer)))
        together = model.generate([OTHER] * len(steer), max_new_tokens=lengths, steer=steer)
        model.generate(
            [OTHER] * len(steer), max_new_tokens=lengths, taps=[[name] for name in model.tap_names]
        )
        shapes = [(key.shape, bool(key.taps)) for key in model.engine.core.runner.compiled]
        assert len(shapes) == len(set(shapes))
    for edits, completion in zip(steer, together, strict=True):
        with hooks.edited(llama[1], edits):
            assert completion.tokens == tiny.greedy(llama[1], OTHER, len(completion.tokens))


def test_state_is_shared_only_between_equal_edits_and_salts(llama):
    nudged = {LAYER: np.nextafter(STEER[LAYER], np.float32(9))}
    variants = [
        {},
        dict(steer={LAYER: STEER[LAYER]}),
        dict(steer=nudged),
        dict(steer={MLP: STEER[LAYER]}),
        dict(patch={LAYER: PATCH[LAYER]}),
        dict(cache_salt="a"),
        dict(cache_salt="b"),
        dict(cache_salt=""),
        dict(cache_salt="a", steer=nudged),
    ]
    with harness.load(llama[0]) as model:
        for cached in (0, 32):
            found = [model.generate(PROMPT, max_new_tokens=1, **each).cached_tokens for each in variants]
            assert found == [cached] * len(variants)


def test_the_callers_array_may_change_after_the_call(model):
    vector = STEER[LAYER].copy()
    expected = model.generate(PROMPT, max_new_tokens=20, steer={LAYER: vector})
    running = model.submit(PROMPT, max_new_tokens=20, steer={LAYER: vector})
    vector[:] = 0
    assert running.result() == expected


def test_torch_tensors_serve_as_values(model):
    vector = torch.tensor(STEER[LAYER], dtype=torch.bfloat16, requires_grad=True)
    expected = model.logits(PROMPT, steer={LAYER: vector.detach().float().numpy()})
    np.testing.assert_array_equal(model.logits(PROMPT, steer={LAYER: vector[None, None]}), expected)


def test_taps_are_recorded_for_each_prompt_even_if_it_is_cached(model):
    model.generate(PROMPT, max_new_tokens=1)
    first, second, third = model.generate(
        [PROMPT, OTHER, OTHER], max_new_tokens=[0, 3, 3], taps=[[LAYER], [MLP], None]
    )
    np.testing.assert_array_equal(first.taps[LAYER], model.taps(PROMPT, LAYER)[LAYER])
    np.testing.assert_array_equal(second.taps[MLP], model.taps(OTHER + second.tokens[:2], MLP)[MLP])
    assert (list(first.taps), list(second.taps), third.taps) == ([LAYER], [MLP], None)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_embeddings_serve_as_a_prompt(model, llama):
    embeddings, settings = noise((20, WIDTH)), dict(max_new_tokens=12, repetition_penalty=1.5)
    expected = llama[1].generate(inputs_embeds=torch.tensor(embeddings[None]), **settings)[0].tolist()
    looked_up = model.weight(f"{EMBEDDING}.weight")[PROMPT]
    first, second, third = model.generate([embeddings, looked_up, -embeddings], **settings)
    assert first.tokens == expected != third.tokens and first.prompt_tokens == 20
    assert model.generate(looked_up, max_new_tokens=5) == model.generate(PROMPT, max_new_tokens=5)
    batch_of_one = torch.tensor(looked_up[None])
    assert model.submit(batch_of_one, max_new_tokens=5).result() == model.generate(PROMPT, max_new_tokens=5)
    np.testing.assert_array_equal(model.taps(batch_of_one, {LAYER})[LAYER], model.taps(PROMPT)[LAYER])
    np.testing.assert_array_equal(model.logits(torch.tensor(looked_up)), model.logits(PROMPT))
    np.testing.assert_array_equal(*(model.score(x, continuations=[OTHER])[0] for x in (looked_up, PROMPT)))
    assert second.cached_tokens == 0


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (PROMPT, dict(steer={"layers.0": 1}), "has no tap 'layers.0': it has model.embed_tokens"),
        (PROMPT, dict(taps=["nothing"]), "has no tap 'nothing'"),
        (PROMPT, dict(taps=3), "a name or a list of names"),
        (PROMPT, dict(steer="up"), "steer is a dict"),
        (PROMPT, dict(steer={"logits": 1}), "use logit_bias"),
        (PROMPT, dict(steer={LAYER: noise(35)}), r"shape \[35\], but one token of the tap has \[1, 36\]"),
        (PROMPT, dict(steer={LAYER: PATCH[MLP]}), "one token of the tap"),
        (PROMPT, dict(steer={LAYER: "1"}), "must be an array of numbers"),
        (PROMPT, dict(steer={LAYER: [[1], [1, 2]]}), "must be an array of numbers"),
        (PROMPT, dict(steer={LAYER: [np.nan] * WIDTH}), "holds NaN"),
        (OTHER, dict(patch=PATCH), r"for this prompt of 5 tokens the tap has \[5, 36\]"),
        (PROMPT, dict(cache_salt=3), "cache_salt is a string"),
        (noise((3, 35)), {}, r"has shape \[tokens, 36\], not \[3, 35\]"),
        (noise((0, 36)), {}, r"has shape \[tokens, 36\], not \[0, 36\]"),
        (noise((65, 36)), {}, "65 tokens, more than the limit of 64"),
        (noise((3, 36)), dict(prompt_logprobs=0), "cannot be used with a prompt of embeddings"),
    ],
)
def test_bad_edits_are_refused(model, prompt, settings, message):
    with pytest.raises(nx.Error, match=message):
        model.generate(prompt, **settings)


def test_an_edit_that_overflows_fails_alone(model):
    huge = dict.fromkeys(model.tap_names, 3e38)
    bad, good = model.generate([PROMPT, PROMPT], max_new_tokens=3, steer=[huge, None], return_errors=True)
    assert "not finite" in str(bad) and good == model.generate(PROMPT, max_new_tokens=3)


def test_the_memory_for_taps_counts_the_answer(model, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 20_000)
    assert len(model.generate([1], max_new_tokens=3, taps="logits").taps["logits"]) == 3
    with pytest.raises(nx.Error, match="the results need"):
        model.generate([1], max_new_tokens=60, taps="logits")


def test_one_name_cannot_tap_both_the_body_and_the_head(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})

    @nx.architecture("twice")
    def twice(cfg, w, ids, cache):
        return nx.tap("x", nn.embedding(w, ids, 9, 9)), lambda x: nx.tap("x", x * 2), cache

    with pytest.raises(nx.Error, match="twice and its head both tap a tensor as 'x'"):
        nx.from_config({"model_type": "twice"})


def tapped(changes):
    """A model with taps of odd layouts. It applies `changes` itself, as the oracle for edits."""

    def tap(name, x):
        return changes[name](x) if name in changes else nx.tap(name, x)

    def score(scores, head, q_pos, k_pos):
        return tap("scores", scores * 0.5)

    def function(cfg, w, ids, cache):
        nx.tap("ids", ids)
        x = nn.embedding(w["embed"], ids, 101, 12) + nx.tap("bias", w.tensor("bias", [12]))
        nx.tap("unused", x.astype(nx.float32))  # The cast changes nothing, but its result is not `x`.
        q = tap("split", nn.linear(w["q"], x, (nx.split(3), 4)))
        q = tap("heads first", nx.replicate(q).swapaxes(0, 1)).swapaxes(0, 1)
        q = tap("flat", q.reshape(-1, 4)).reshape(-1, 3, 4)
        out, cache = cache.attend(nx.shard(q, 1), q, q, score=score)
        x = x + nx.replicate(out).flatten(1) + (ids % 2)[:, None]
        return x, lambda x: nn.head(w["head"], tap("in head", x * 2), 101), cache

    return function


@matrix.parametrize([(1, True), (2, False)], tp=[1, 2], kernels=[True, False])
def test_a_tap_of_any_layout_can_be_edited(monkeypatch, tp, kernels):
    monkeypatch.setattr(registry, "_users", {})

    def load(changes):
        nx.architecture("odd")(tapped(changes))
        return nx.from_config({"model_type": "odd"}, tp=tp, kernels=kernels, max_length=64)

    vector = noise((3, 4))
    steer = {"split": vector, "heads first": vector[:, None], "flat": vector, "in head": noise(12)}
    changes = {name: lambda x, value=value: x + value for name, value in steer.items()}
    changes["flat"] = lambda x: (x.reshape(-1, 3, 4) + vector).reshape(-1, 4)
    settings = dict(max_new_tokens=5, logprobs=2)
    with load({}) as model, load(changes) as changed:
        harness.assert_close(model.logits(PROMPT, steer=steer), changed.logits(PROMPT))
        ours = model.generate([OTHER, PROMPT], steer=[None, steer], **settings)[1]
        harness.assert_close(ours.logprobs, changed.generate(PROMPT, **settings).logprobs)

        # Each tap of another prompt, patched in, carries that prompt's value to the next tap.
        theirs, names = model.taps(PROMPT[::-1]), ["split", "heads first", "flat", "scores"]
        for name, later in [*itertools.pairwise(names), ("in head", "logits")]:
            harness.assert_close(model.taps(PROMPT, later, patch={name: theirs[name]})[later], theirs[later])
        weights = model.attention(PROMPT, patch={"scores": theirs["scores"]})
        harness.assert_close(weights, model.attention(PROMPT[::-1]))
        recorded = model.generate(OTHER, taps=[*names, "in head"], max_new_tokens=4)
        whole = model.taps(OTHER + recorded.tokens[:-1])
        for name, array in recorded.taps.items():
            harness.assert_close(array, whole[name])

        for name in ("ids", "bias", "unused"):
            with pytest.raises(nx.Error, match="a tap must hold floats that follow from"):
                model.logits(PROMPT, steer={name: 1})
        with pytest.raises(nx.Error, match="takes no embeddings"):
            model.logits(noise((3, 12)))
        with pytest.raises(nx.Error, match="needs a tap on the output"):
            model.head(noise(12), norm=True)
