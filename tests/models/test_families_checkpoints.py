"""The matrix of families: their config switches, their tensors' names, and random weights."""

import harness
import pytest
import tiny
from families import CONFIGS, VARIANTS

import nxgraph as nx

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize(("family", "variant"), [(f, v) for f in VARIANTS for v in VARIANTS[f]])
def test_a_config_switch_matches_transformers_in_every_layer(tmp_path, family, variant):
    reference = harness.save(tmp_path, family, **VARIANTS[family][variant])
    with harness.load(tmp_path, tp=2) as model:
        harness.assert_taps(model, reference, tiny.prompt(21))
        harness.assert_decodes_as(model, reference, [tiny.prompt(13)], 5)


@pytest.mark.parametrize("family", CONFIGS)
def test_transformers_own_tensor_names_load_as_the_published_ones_do(saved, tmp_path, family):
    reference = saved(family)[1]
    reference.save_pretrained(tmp_path, save_original_format=False)
    with harness.load(tmp_path, tp=3) as model:
        harness.assert_taps(model, reference, tiny.prompt(21))


@pytest.mark.parametrize("family", CONFIGS)
def test_random_weights_are_saved_as_a_checkpoint_that_loads_and_passes_the_check(tmp_path, family):
    prompt = tiny.prompt(21)
    with nx.from_config(harness.config(family), max_length=64) as model:
        model.save(tmp_path)
        with harness.load(tmp_path) as loaded:
            harness.assert_close(loaded.logits(prompt), model.logits(prompt))
        report = nx.check(model, tp=1)
    assert report.ok and report.notes == ["sharding was not checked, as tp=1"], str(report)
