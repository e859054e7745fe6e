"""Every built-in family against transformers, in one quick case. The files beside this hold the matrix.

A new file in models/ needs an entry in tests/support/families/.
"""

import json
import shutil

import harness
import numpy as np
import pytest
import tiny
import torch
from families import CONFIGS, REFUSED, VARIANTS, WINDOW
from safetensors import safe_open

import nxgraph as nx
from nxgraph import registry

FAMILIES = registry.built_in()


def edited(folder, copy, drop=(), **changes):
    """A copy of a checkpoint with another config.json, which transformers has not normalised."""
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    values = json.loads((folder / "config.json").read_text())
    (copy / "config.json").write_text(
        json.dumps({k: v for k, v in values.items() if k not in drop} | changes)
    )
    return copy


def test_every_built_in_family_has_a_tiny_config_and_variants():
    assert FAMILIES == sorted(CONFIGS) == sorted(VARIANTS)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_every_layer_and_decodes_a_ragged_batch(saved, family):
    folder, reference = saved(family)
    with harness.load(folder) as model:
        harness.assert_taps(model, reference, tiny.prompt(21))
        harness.assert_decodes_as(model, reference, [tiny.prompt(3), tiny.prompt(13)], 8)


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("gpt2", dict(activation_function="gelu")),
        ("mistral", dict(sliding_window=WINDOW + 1)),
        ("llama", dict(rope_parameters=dict(rope_type="default", rope_theta=10100.0))),
    ],
)
def test_the_harness_notices_a_wrong_activation_mask_or_rotation(saved, tmp_path, family, mistake):
    folder, reference = saved(family)
    edited(folder, tmp_path, **mistake)
    with harness.load(tmp_path) as model, pytest.raises(AssertionError, match="Not equal to tolerance"):
        harness.assert_matches(model, reference)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("mixtral", "model.layers.0.mlp.experts.gate_up_proj"),
        ("gemma3", "model.language_model.norm.weight"),
        ("gpt_neox", "lm_head.weight"),
    ],
)
def test_the_published_tensor_names_and_transformers_own_differ_and_both_load(saved, tmp_path, family, key):
    (folder, reference), prompt = saved(family), tiny.prompt(21)
    reference.save_pretrained(tmp_path, save_original_format=False)
    for place, has_it in ((folder, False), (tmp_path, True)):
        with safe_open(place / "model.safetensors", "numpy") as tensors:
            assert (key in set(tensors.keys())) == has_it
    with harness.load(tmp_path, tp=3) as model:
        harness.assert_close(model.logits(prompt), tiny.logits(reference, prompt))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", "mpt"])
def test_a_length_limit_counts_in_a_text_config_or_under_another_name(saved, family):
    with nx.load(saved(family)[0]) as model:
        assert model.max_length == 256


def test_mistral_with_layer_types_is_the_ministral_that_transformers_makes_of_it(saved, tmp_path):
    from transformers import AutoModelForCausalLM

    edited(saved("mistral")[0], tmp_path, layer_types=["sliding_attention", "full_attention"])
    reference, prompt = AutoModelForCausalLM.from_pretrained(tmp_path), tiny.prompt(21)
    assert reference.config.model_type == "ministral"
    with harness.load(tmp_path) as model:
        harness.assert_close(model.logits(prompt), tiny.logits(reference, prompt))


@pytest.mark.parametrize(("family", "name"), [(f, name) for f in REFUSED for name in REFUSED[f]])
def test_a_switch_that_is_not_implemented_is_refused_by_name(family, name):
    with pytest.raises(nx.Error, match=name):
        nx.from_config(harness.config(family, **REFUSED[family][name]))


@pytest.mark.parametrize(("family", "kernels"), [("mistral", True), ("gemma3_text", False)])
def test_decoding_is_right_as_a_window_wraps(saved, family, kernels):
    folder, reference = saved(family)
    with harness.load(folder, kernels=kernels) as model:
        harness.assert_decodes_as(model, reference, [tiny.prompt(n) for n in (3, 7, 8, 9, 20)], 20)


def test_decoding_is_right_on_both_sides_of_each_bucket(saved):
    folder, reference = saved("llama")
    with harness.load(folder, buckets=[16, 32, 64]) as model:
        for length in (15, 16, 17, 32):
            harness.assert_decodes_as(model, reference, [tiny.prompt(length)], 20)


@pytest.mark.parametrize("spelling", ["longrope", "su", "yarn"])
def test_longrope_follows_each_sequences_own_length_across_its_threshold(tmp_path, spelling):
    factors = dict(short_factor=np.linspace(1, 2, 6).tolist(), long_factor=np.linspace(3, 9, 6).tolist())
    scaling = dict(original_max_position_embeddings=16, rope_scaling=dict(type="longrope", **factors))
    reference = harness.save(tmp_path / "saved", "phi3", **scaling)
    folder = edited(
        tmp_path / "saved", tmp_path / "old", ["rope_parameters"], rope_scaling=dict(type=spelling, **factors)
    )
    prompts = [tiny.prompt(length) for length in (3, 12, 20)]
    with harness.load(folder) as model:
        for prompt, (tokens, logprobs) in zip(prompts, harness.decode(model, prompts, 10), strict=True):
            expected = [tiny.logits(reference, prompt + tokens[:n])[-1] for n in range(10)]
            harness.assert_close(logprobs, harness.log_softmax(np.stack(expected)))


def test_dynamic_rope_follows_transformers_cached_generate_on_each_sequence_alone(tmp_path):
    scaling = dict(max_position_embeddings=16, rope_scaling=dict(rope_type="dynamic", factor=4.0))
    reference = harness.save(tmp_path, "llama", **scaling)
    prompts = [tiny.prompt(length) for length in (3, 12, 20)]
    with nx.load(tmp_path) as model:
        assert model.max_length == 64
        decoded = harness.decode(model, prompts, 10)
    for prompt, (tokens, logprobs) in zip(prompts, decoded, strict=True):
        tiny.logits(
            reference, [0]
        )  # transformers keeps the last call's frequencies until it sees a short one
        expected = reference.generate(
            torch.tensor([prompt]), max_new_tokens=10, output_logits=True, return_dict_in_generate=True
        )
        assert tokens == expected.sequences[0, len(prompt) :].tolist()
        harness.assert_close(logprobs, harness.log_softmax(torch.cat(expected.logits)))


@pytest.mark.parametrize(
    "scaling",
    [dict(type="yarn", factor=4.0), dict(type="longrope", short_factor=[2] * 7, long_factor=[5] * 7)],
)
def test_an_original_length_beside_the_scaling_counts(saved, tmp_path, scaling):
    from transformers import AutoModelForCausalLM

    changes = dict(original_max_position_embeddings=16, rope_scaling=scaling)
    folder, prompt = edited(saved("llama")[0], tmp_path, ["rope_parameters"], **changes), tiny.prompt(21)
    with harness.load(folder) as model:
        harness.assert_close(
            model.logits(prompt), tiny.logits(AutoModelForCausalLM.from_pretrained(folder), prompt)
        )


def test_yarn_lengthens_the_context():
    scaling = dict(type="yarn", factor=4.0, original_max_position_embeddings=256)
    with nx.from_config(harness.config("qwen2", rope_scaling=scaling)) as model:
        assert model.max_length == 1024


def test_every_spelling_of_rope_gives_the_same_logits(tmp_path):
    newest = dict(rope_parameters=dict(rope_type="linear", factor=2.0, rope_theta=500000.0))
    reference, prompt = harness.save(tmp_path / "saved", "llama", **newest), tiny.prompt(200)
    older = [
        dict(rope_theta=500000, rope_scaling={key: "linear", "factor": 2.0}) for key in ("type", "rope_type")
    ]
    for spelling in [newest, *older]:
        with nx.load(edited(tmp_path / "saved", tmp_path / "copy", ["rope_parameters"], **spelling)) as model:
            harness.assert_close(model.logits(prompt), tiny.logits(reference, prompt))


def test_a_wrapper_takes_its_type_from_its_text_config():
    config = harness.config("qwen3_5")
    config["text_config"]["dtype"] = "bfloat16"
    assert nx.neuron.plan(config, "inf2.xlarge").dtype == "bfloat16"


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_llama3_scaling_with_equal_factors_is_a_step(tmp_path):
    scaling = dict(rope_type="llama3", factor=16.0, low_freq_factor=1.0, high_freq_factor=1.0)
    reference = harness.save(
        tmp_path, "llama", rope_scaling=scaling | {"original_max_position_embeddings": 32}
    )
    with harness.load(tmp_path) as model:
        harness.assert_logits(model, reference, [tiny.prompt(40)])
