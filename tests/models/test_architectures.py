"""Defining an architecture: registering it, giving it weights, reading its tensors and saving it."""

import functools
import importlib
import json
import sys

import harness
import novel
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import nxgraph as nx
from nxgraph import registry
from nxgraph.checkpoint import save

SOURCE = """
import nxgraph as nx

@nx.architecture("bigram")
def bigram(cfg, w, ids, cache):
    x = FACTOR * nx.nn.embedding(w["table"], ids, nx.split(cfg.vocab_size), 8)
    return x, lambda x: nx.nn.head(w["head"], x, cfg.vocab_size), cache

FACTOR = 1
"""
BIGRAM = dict(model_type="bigram", vocab_size=11)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    registry.built_in()
    monkeypatch.setattr(registry, "_built_in", dict(registry._built_in))
    monkeypatch.setattr(registry, "_users", {})


def run_cell(source):
    exec(source, {"__name__": "__main__"})


def bigram_logits():
    with nx.from_config(BIGRAM) as model:
        return model.logits([1, 2, 3])


def test_registering_again_from_a_cell_never_reuses_a_stale_program():
    run_cell(SOURCE)
    with nx.from_config(BIGRAM) as first:
        run_cell(SOURCE.replace("FACTOR = 1", "FACTOR = 2"))
        np.testing.assert_allclose(bigram_logits(), 2 * first.logits([1, 2, 3]), atol=1e-6)
        assert len(first.generate([1], max_new_tokens=3).tokens) == 3


def test_a_new_type_may_name_its_keys_like_generation_settings():
    run_cell(SOURCE.replace("FACTOR *", "cfg.top_k *"))
    with nx.from_config(BIGRAM | {"top_k": 2}) as doubled, nx.from_config(BIGRAM | {"top_k": 1}) as plain:
        np.testing.assert_allclose(doubled.logits([1, 2]), 2 * plain.logits([1, 2]), atol=1e-6)


def test_a_key_that_only_the_head_needs_is_named():
    run_cell(SOURCE.replace("x, cfg.vocab_size)", "x, cfg.labels)"))
    with pytest.raises(nx.Error, match="bigram needs 'labels'"):
        nx.from_config(BIGRAM)


def test_settings_for_single_layers_are_refused():
    with pytest.raises(nx.Error, match="per_layer_config"):
        nx.from_config({"model_type": "llama", "per_layer_config": {"1": {"rms_norm_eps": 0.5}}})


def test_a_users_function_replaces_a_built_in_one():
    run_cell(SOURCE.replace('"bigram"', '"llama"'))
    with nx.from_config(harness.config("llama")) as model:
        assert model.hidden_states([1, 2, 3]).shape == (3, 8)


def test_a_built_in_function_replaces_a_family_that_is_imported_later(monkeypatch):
    llama = registry.lookup("llama")
    del registry._built_in["qwen3"]
    monkeypatch.delitem(sys.modules, "nxgraph.models.qwen3")
    nx.architecture("qwen3")(llama)
    assert registry.lookup("qwen3") is llama


def test_a_new_file_in_models_is_found(tmp_path, monkeypatch):
    models = importlib.import_module("nxgraph.models")
    (tmp_path / "bigram.py").write_text(SOURCE)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    try:
        assert bigram_logits().shape == (3, 11)
        assert "bigram" in registry.built_in()
    finally:
        sys.modules.pop("nxgraph.models.bigram", None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source, target):
        (tmp_path / "plugin.py").write_text(source)
        (info := tmp_path / "plugin-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[nxgraph.architectures]\nbigram = {target}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("plugin", None)


@pytest.mark.parametrize(
    ("source", "target"),
    [(SOURCE, "plugin"), (SOURCE.replace('@nx.architecture("bigram")', ""), "plugin:bigram")],
    ids=["module", "function"],
)
def test_an_entry_point_is_found_and_imported_only_when_needed(install, source, target):
    install(source, target)
    registry.lookup("llama")
    assert "bigram" in registry.registered() and "plugin" not in sys.modules
    assert bigram_logits().shape == (3, 11)


@pytest.mark.parametrize(
    ("source", "message"), [("import no_such_thing", "no_such_thing"), ("", "registers nothing")]
)
def test_a_broken_entry_point_is_not_called_an_unknown_type(install, source, message):
    install(source, "plugin")
    with pytest.raises(nx.Error, match=f"plugin.*{message}"):
        nx.from_config(BIGRAM)


def test_importing_a_plugin_leaves_a_cells_function_in_place(install):
    install(SOURCE.replace('("bigram")', '("bigram", "other")'), "plugin")
    mine = nx.architecture("other")(novel.novel)
    assert registry.lookup("bigram") is not mine and registry.lookup("other") is mine


def test_mistakes_in_defining_a_model_are_named():
    with pytest.raises(nx.Error, match=r"unknown model type 'bigram'.*llama.*@nx.architecture"):
        nx.from_config(BIGRAM)
    with pytest.raises(nx.Error, match="name the model type"):
        nx.architecture(novel.novel)
    run_cell(SOURCE)
    with pytest.raises(nx.Error, match="vocab_size"):
        nx.from_config({"model_type": "bigram"})


@pytest.mark.parametrize("score", [novel.score, None])
def test_scores_and_kv_shapes_of_ones_own_work_with_the_cache_and_with_taps(tmp_path, score):
    nx.architecture("novel")(functools.partial(novel.novel, score=score))
    twin, prompts = novel.Novel().eval().requires_grad_(False), [tiny.prompt(3), tiny.prompt(13)]
    twin.layers[1].scored = score is not None
    with nx.from_config(novel.CONFIG, tp=4, max_length=32) as model:
        model.save(tmp_path)
        twin.load_state_dict(load_file(tmp_path / "model.safetensors"))
        for prompt, (tokens, logprobs) in zip(prompts, harness.decode(model, prompts, 8), strict=True):
            expected = twin(torch.tensor([prompt + tokens[:-1]]))[0, len(prompt) - 1 :]
            harness.assert_close(logprobs, harness.log_softmax(expected))
        taps = model.taps(prompts[0], "layers.0.q")
        with pytest.raises(nx.Error, match=r"no tap 'layers.9'.*layers.0"):
            model.taps(prompts[0], ["layers.9"])
    assert list(taps) == ["layers.0.q", "logits"]
    harness.assert_close(taps["layers.0.q"], twin.layers[0].q(twin.embed.weight[prompts[0]]).view(3, 6, 8))


def test_a_head_may_use_the_bodys_weights_but_not_its_activations():
    def tied(cfg, w, ids, cache):
        table = 2 * w.tensor("table", [nx.split(cfg.vocab_size), 8])
        hidden = table[ids]
        return hidden, lambda x: (hidden if cfg.leaks else x) @ table.T, cache

    nx.architecture("bigram")(tied)
    with nx.from_config(BIGRAM | {"leaks": False}, tp=2) as model:
        table = model.hidden_states(list(range(11)))
        harness.assert_close(model.logits([1, 2, 3]), table[1:4] @ table.T)
    with pytest.raises(nx.Error, match="escaped"):
        nx.from_config(BIGRAM | {"leaks": True})


def test_a_type_of_ones_own_may_keep_its_rotation_in_the_old_spelling():
    nx.architecture("relative")(registry.lookup("llama"))
    config = harness.config("llama", rope_theta=500.0, hidden_act="silu", tie_word_embeddings=False)
    with nx.from_config(config) as known, nx.from_config(config | {"model_type": "relative"}) as own:
        assert own.lower().module.proto == known.lower().module.proto


def test_a_random_model_of_an_unknown_type_saves_a_checkpoint_that_loads(tmp_path, monkeypatch):
    run_cell(SOURCE)
    monkeypatch.setattr(save, "FILE_BYTES", 400)
    with nx.from_config(BIGRAM | {"eos_token_id": 4}, seed=3, tp=2) as model:
        model.save(tmp_path / "new" / "folder")
        with nx.load(tmp_path / "new" / "folder") as loaded, nx.from_config(model.config, seed=3) as again:
            harness.assert_close(loaded.logits([1, 2, 3]), model.logits([1, 2, 3]))
            harness.assert_close(again.logits([1, 2, 3]), model.logits([1, 2, 3]))
            assert loaded.generation_config["eos_token_id"] == 4
    assert len(list(tmp_path.glob("new/folder/model-0000?-of-00002.safetensors"))) == 2


def test_a_saved_model_keeps_its_stored_weights_tokenizer_and_settings(tmp_path):
    from tokenizers import Tokenizer, models

    source, copy = tmp_path / "source", tmp_path / "copy"
    harness.save(source, "gpt2").to(torch.bfloat16).save_pretrained(source)
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="hello").save_pretrained(source)
    (source / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 7}))
    with nx.load(source, quantize="int8") as model:
        model.save(copy)
    reopened, problems = AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)
    assert not any(problems.values()) and reopened.generation_config.top_k == 7
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (source, copy)), atol=0, rtol=0)
    tokenizer = AutoTokenizer.from_pretrained(copy)
    assert (tokenizer.encode("hello"), tokenizer.chat_template) == ([1], "hello")


def test_saving_overwrites_nothing_and_a_failure_leaves_nothing(tmp_path, monkeypatch):
    harness.save(source := tmp_path / "source", "llama")
    (tmp_path / "link").symlink_to(source)
    before = {file: file.read_bytes() for file in source.iterdir()}
    with nx.load(source) as model:
        for place in (source, tmp_path / "link", source / "config.json"):
            with pytest.raises(nx.Error, match=r"not empty|cannot save"):
                model.save(place)

        def full(*_):
            raise OSError("No space left on device")

        monkeypatch.setattr(save, "write_config", full)
        with pytest.raises(nx.Error, match="No space left"):
            model.save(tmp_path / "new")
    assert {file: file.read_bytes() for file in source.iterdir()} == before
    assert not list((tmp_path / "new").iterdir())
