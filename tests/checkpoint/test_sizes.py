"""Limits on the sizes in every built-in family's config."""

import dataclasses
import re

import pytest
import transformers

import nxgraph as nx
from nxgraph import registry
from nxgraph.checkpoint import sizes
from nxgraph.checkpoint.config import parse_config

# Numbers and lists that size nothing in a text model.
NOT_SIZES = re.compile(
    r".*(token_id|token_index|dropout|pdrop|multiplier|scaling|scaling_factor)|id2label|label2id|layerdrop"
    r"|architectures|chunk_size_feed_forward|pretraining_tp|num_ln_in_parallel_attn|num_logits_to_keep"
    r"|time_step_limit|mm_tokens_per_image|spatial_merge_size|vision_feature_layer"
)


@pytest.fixture(autouse=True)
def any_family(monkeypatch):
    """Parsing does not depend on the model function."""
    monkeypatch.setattr(registry, "lookup", lambda model_type: None)
    monkeypatch.setattr(registry, "built_in", lambda: list(transformers.CONFIG_MAPPING.keys()))


@pytest.mark.parametrize("family", registry.built_in())
def test_every_size_of_a_family_has_a_limit_that_its_defaults_meet(family):
    config = parse_config({"model_type": family}).get_text_config()
    numbers = [f.name for f in dataclasses.fields(config) if re.search(r"\b(int|list)\b", str(f.type))]
    found = [name for name in numbers if not NOT_SIZES.fullmatch(name)]
    assert found and not set(found) - sizes.LIMITS.keys() - sizes.LAYER_LISTS
    for name in set(found) & sizes.LIMITS.keys():
        with pytest.raises(nx.Error, match=name):
            sizes.check_config(_with(config, name, sizes.LIMITS[name] + 1))


def _with(config, name, value):
    changed = object.__new__(type(config))
    vars(changed).update(vars(config) | {config.attribute_map.get(name, name): value})
    return changed


@pytest.mark.parametrize(
    ("family", "values", "message"),
    [
        ("deepseek_v3", dict(n_routed_experts=10**6), "n_routed_experts"),
        ("deepseek_v3", dict(n_routed_experts=1024, num_hidden_layers=99), "experts in all"),
        ("qwen3_moe", dict(decoder_sparse_step=0), "decoder_sparse_step"),
        (
            "qwen3_5",
            dict(text_config=dict(linear_num_value_heads=10**6)),
            "text_config.linear_num_value_heads",
        ),
        ("qwen3_5_moe", dict(text_config=dict(num_hidden_layers=1000)), "experts in all"),
        ("nemotron_h", dict(hybrid_override_pattern="M" * 2000), "2000 layers"),
        ("nemotron_h", dict(mamba_d_conv=10**6), "conv_kernel"),
        ("kimi_linear", dict(num_experts_per_token=10**6), "num_experts_per_tok"),
        ("kimi_linear", dict(linear_attn_config=dict(short_conv_kernel_size=10**6)), "conv_kernel_dim"),
        ("kimi_linear", dict(model_max_length=10**12), "max_position_embeddings"),
        ("lfm2", dict(block_ff_dim=10**9), "intermediate_size"),
        ("gemma4_text", dict(global_head_dim=10**9), "per_layer_config.5.head_dim"),
        ("gemma4_text", dict(per_layer_config={"1": dict(skip=["mlp"])}), "per_layer_config"),
        ("gemma3", dict(text_config=dict(per_layer_config={"1": dict(head_dim=8)})), "per_layer_config"),
    ],
)
def test_another_spelling_or_place_does_not_escape_a_limit(family, values, message):
    with pytest.raises(nx.Error, match=message):
        parse_config({"model_type": family} | values)


def test_a_key_that_a_family_does_not_declare_has_no_limit():
    assert parse_config(dict(model_type="llama", state_size=-1, expand=True)).state_size == -1


@pytest.mark.parametrize("family", ["gemma4", "gemma4_text"])
def test_gemma4_keeps_the_per_layer_config_that_transformers_saves(family):
    values = transformers.AutoConfig.for_model(family).to_dict()
    assert values.get("text_config", values)["per_layer_config"]
    layers = parse_config(values).get_text_config().per_layer_config
    assert (layers[0].head_dim, layers[5].head_dim) == (256, 512)
