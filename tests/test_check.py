"""`nx.check` passes sound models, and finds the faults of models broken on purpose."""

import functools

import harness
import novel
import pytest
from nxgraph.models import llama

import nxgraph as nx
from nxgraph import nn, registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def check_novel(mistake, **options):
    nx.architecture("novel")(functools.partial(novel.novel, score=None, mistake=mistake))
    return nx.check(novel.CONFIG, prompt=[5, 1, 4, 2], **options)


def test_a_sound_checkpoint_passes_in_every_layer(tmp_path):
    harness.save(tmp_path, "gemma2")
    report = nx.check(tmp_path)
    names = ["model.layers.0", "model.layers.1", "logits"]
    assert report.ok and report and report.first_departure is None and not report.notes
    assert [c.name for c in report.layers] == [c.name for c in report.sharded] == names
    assert all(0 < c.error < c.tolerance < 1e-4 for c in report.layers)
    assert str(report).count(": ok") == 4


def test_the_wrong_gelu_in_one_layer_is_named():
    def mlp(cfg, layer, x):
        name = "gelu_new" if layer.path == "model.layers.1" else cfg.hidden_act
        return llama.gated(layer["mlp"], x, cfg.intermediate_size, name)

    nx.architecture("llama")(functools.partial(llama.llama, mlp=mlp))
    with nx.from_config(harness.config("llama", hidden_act="gelu", num_hidden_layers=3)) as model:
        report = nx.check(model, tp=1)
        assert len(model.generate([1], max_new_tokens=2).tokens) == 2  # it is left open
        with pytest.raises(nx.Error, match="already loaded, so dtype"):
            nx.check(model, dtype="float16")
    assert not report.ok and not report and report.first_departure == "model.layers.1"
    assert report.cached[0].ok and not report.sharded
    assert "MISMATCH" in str(report) and "model.layers.1 departs first" in str(report)


def test_forgotten_biases_are_found_with_random_weights_too():
    nx.architecture("qwen2")(llama.llama)
    report = nx.check(harness.config("qwen2"), prompt=[5, 1, 4, 2], tp=1)
    assert report.first_departure == "model.layers.0"
    assert "does not declare the reference's model.layers.0.self_attn.q_proj.bias and 5 more" in str(report)


def test_an_ignored_part_raises_no_alarm_and_a_window_out_of_reach_is_noted():
    report = nx.check(harness.config("gemma3"), prompt=[5, 1, 4, 2], tp=1)
    assert report.ok and "declare" not in str(report) and "past 8 tokens" in str(report), str(report)


def test_a_users_torch_module_is_the_reference_and_is_left_as_it_was():
    nx.architecture("novel")(novel.novel)
    module = novel.Novel()  # in training mode, where its dropout is on
    report = nx.check(novel.CONFIG, reference=module, prompt=[5, 1, 4, 2], tp=1)
    assert report.ok, str(report)
    assert [c.name for c in report.layers] == ["layers.0.q", "layers.0", "layers.1.q", "layers.1", "logits"]
    assert all(part.training and not part._forward_hooks for part in module.modules())
    with pytest.raises(nx.Error, match="reference is a torch module"):
        nx.check(novel.CONFIG, reference="gpt2")


def test_positions_that_ignore_the_cache_fail_only_when_cached():
    report = check_novel(lambda n, x, cache: x + 0.1 * nx.arange(len(x))[:, None], tp=1)
    assert not report.ok and not report.layers
    assert "cached against uncached: logits departs" in str(report) and "has no 'novel'" in str(report)


def test_a_layer_that_is_wrong_only_when_sharded_is_named():
    def forgets_the_other_devices(n, x, cache):
        return x + nx.shard(x, 1).local.mean(-1, keepdims=True) if n else x

    report = check_novel(forgets_the_other_devices)
    assert report.cached[0].ok and report.first_departure == "layers.1"
    assert "tp=2 against tp=1: layers.1 departs first" in str(report)


def test_a_model_that_cannot_be_sharded_fails_with_the_reason():
    report = check_novel(lambda n, x, cache: nx.shard(x, 0) + nx.shard(x, 1))
    assert report.cached[0].ok and not report.ok and "ambiguous" in str(report)


def test_nan_is_a_mismatch():
    report = check_novel(lambda n, x, cache: nx.log(-1 - nn.relu(x)), reference=novel.Novel(), tp=1)
    assert report.first_departure == "layers.0" and "not finite" in str(report)


def test_rotations_that_depend_on_length_and_rounded_weights_raise_no_false_alarm():
    scaling = dict(max_position_embeddings=16, rope_scaling=dict(rope_type="dynamic", factor=4.0))
    report = nx.check(harness.config("llama", **scaling), tp=1)
    assert report.ok, str(report)
    report = nx.check(harness.config("llama"), tp=1, quantize="int8")
    assert report.ok and report.layers[-1].error > 1e-3, str(report)


@pytest.mark.parametrize(
    "name",
    [
        "EleutherAI/pythia-70m",  # the noisiest
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow),
    ],
)
def test_real_checkpoints_pass(name):
    report = nx.check(name)
    assert report.ok and report.layers[-1].tolerance < 1e-3, str(report)
