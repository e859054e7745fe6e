"""`model.weight`, `model.head` and `model.attention`."""

import harness
import numpy as np
import pytest
import tiny
import torch

import nxgraph as nx
from nxgraph import nn, registry

PROMPT = tiny.prompt(40)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    reference = tiny.save(folder, **tiny.LLAMA, tie_word_embeddings=True)
    with harness.load(folder, tp=2) as model:
        yield model, reference


def test_a_weight_is_whole_and_the_callers_own(tied):
    model, reference = tied
    for name, expected in reference.state_dict().items():
        model.weight(name)[:] = 0
        np.testing.assert_array_equal(model.weight(name), expected.numpy())
    with pytest.raises(nx.Error, match=r"no weight 'model.norm': the nearest are model.norm.weight"):
        model.weight("model.norm")


def test_the_logit_lens_takes_any_leading_axes(tied):
    model, reference = tied
    taps = model.taps(PROMPT)
    states = np.stack([taps["model.layers.0"], taps["model.layers.1"]])  # more rows than one head program has
    with torch.no_grad():
        normed = reference.model.norm(torch.tensor(states))
        expected = reference.lm_head(normed).numpy()
    harness.assert_close(model.head(states, norm=True), expected)
    harness.assert_close(model.head(normed[0, 3]), expected[0, 3])
    with pytest.raises(nx.Error, match=r"last size is 36, not one of shape \[40, 101\]"):
        model.head(taps["logits"])


@pytest.mark.parametrize("ends_with_norm", [True, False])
def test_the_lens_starts_at_the_last_layers_output_whatever_else_is_tapped(monkeypatch, ends_with_norm):
    monkeypatch.setattr(registry, "_users", {})

    @nx.architecture("normed")
    def normed(cfg, w, ids, cache):
        x = nx.tap("half", nn.embedding(w["embed"], ids, 101, 8))
        x = nx.tap("layer", nn.rms_norm(None, x + nn.linear(w["mlp"], x, 8)) * 3)
        x = nx.tap("norm", nn.rms_norm(None, x)) if ends_with_norm else x
        return x * 0.5, lambda x: nn.head(w["head"], x, 101), cache

    with nx.from_config({"model_type": "normed"}) as model:
        taps = model.taps(PROMPT)
        harness.assert_close(model.head(taps["layer"], norm=True), taps["logits"])


def test_attention_weights_of_chosen_layers(tied):
    model, _ = tied
    both = model.attention(PROMPT)
    assert [x.shape for x in both] == [(6, 40, 40)] * 2
    np.testing.assert_array_equal(model.attention(PROMPT, [-1]), both[1:])
    assert model.attention([5])[0].tolist() == [[[1.0]]] * 6
    for layers in ([2], 0, [], ["0"], [[0], [0, 1]]):
        with pytest.raises(nx.Error, match="layers is a list of numbers from 0 to 1"):
            model.attention(PROMPT, layers)
