"""`nx.neuron.export` and `compile`, their commands, and `nx.load(compiled=...)`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
from families import CONFIGS
from real_configs import WIDE

import nxgraph as nx
from nxgraph import cli
from nxgraph.backends.pjrt import hlo_text

OPTIONS = dict(tp=2, dtype="float32", max_length=64, max_batch=4)
PROMPT = tiny.prompt(7)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, tiny.save(folder, **CONFIGS["llama"])


@pytest.fixture
def compiled(stand_ins, checkpoint, tmp_path):
    nx.neuron.compile(checkpoint[0] / "config.json", "inf2", tmp_path / "built", **OPTIONS)
    return tmp_path / "built"


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_export_needs_only_a_config_and_writes_at_most_16_programs(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(WIDE))
    assert (
        cli.run(["export", str(tmp_path), "--target", "inf2", "--tp", "2", "--out", str(tmp_path / "out")])
        == 0
    )
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    paths = [tmp_path / "out" / f"{name}.hlo.pb" for name in manifest["programs"]]
    assert capsys.readouterr().out.split() == list(map(str, paths)) and 0 < len(paths) <= 16
    assert (manifest["version"], manifest["target"], manifest["options"]["dtype"]) == (2, "inf2", "bfloat16")
    text = hlo_text(paths[0].read_bytes())
    for part in ("input_output_alias", "all-reduce", "AwsNeuronRmsNorm", "AwsNeuronSilu", "neff_input_names"):
        assert part in text


def test_a_folder_from_another_process_loads_anywhere_and_compiles_nothing(
    stand_ins, checkpoint, tmp_path, monkeypatch
):
    folder, reference = checkpoint
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = [sys.executable, "-c", "from nxgraph.cli import main; main()", "compile", folder, *flags]
    monkeypatch.setenv("NXGRAPH_CACHE_DIR", str(tmp_path / "first"))
    environment = os.environ | {"PYTHONHASHSEED": "7", "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    subprocess.run([*command, "--target=inf2", "--out", tmp_path / "built"], check=True, env=environment)
    flags = json.loads((tmp_path / "built/manifest.json").read_text())["compiler"]["program_flags"]
    assert flags == {words[0]: [words[3]] for words in stand_ins.noted("start")} != {}
    moved = shutil.move(tmp_path / "built", tmp_path / "else where")
    monkeypatch.setenv("NXGRAPH_NEURONX_CC", "no-such-compiler")
    monkeypatch.setenv("NXGRAPH_CACHE_DIR", str(tmp_path / "empty"))
    with nx.load(folder, compiled=moved) as model:
        assert (model.backend, model.tp, model.max_length, model.max_batch) == ("neuron", 2, 64, 4)
        assert model.generate(PROMPT, max_new_tokens=4).tokens == tiny.greedy(reference, PROMPT, 4)
        with pytest.raises(nx.Error, match="has no program 'prefill_64x64_with_taps'"):
            model.taps(PROMPT)
        steer = [None, {"model.layers.0": 1}, None]
        prompts = [PROMPT, PROMPT[:1], PROMPT[:1]]
        first, refused, third = model.generate(prompts, max_new_tokens=4, steer=steer, return_errors=True)
        assert "has no program" in str(refused) and first.tokens == tiny.greedy(reference, PROMPT, 4)
        assert third.tokens == tiny.greedy(reference, PROMPT[:1], 4)


def test_kv_dtype_is_planned_compiled_and_recorded(stand_ins, checkpoint, compiled, tmp_path):
    plain, narrow = (
        nx.neuron.plan(checkpoint[0], "inf2", kv_dtype=each, **OPTIONS) for each in (None, "int8")
    )
    assert narrow.cache < plain.cache / 3 and narrow.room_tokens > plain.room_tokens
    nx.neuron.compile(checkpoint[0], "inf2", tmp_path / "narrow", kv_dtype="int8", **OPTIONS)
    with nx.load(checkpoint[0], compiled=tmp_path / "narrow") as model:
        expected = tiny.logits(checkpoint[1], tiny.prompt(9))
        assert model.kv_dtype == "int8"
        assert abs(model.logits(tiny.prompt(9)) - expected).max() < 0.05 * abs(expected).max()
    with pytest.raises(nx.Error, match="compiled for kv_dtype='float32', not 'int8'"):
        nx.load(checkpoint[0], compiled=compiled, kv_dtype="int8")


def test_the_options_that_compiled_a_folder_also_load_it(stand_ins, checkpoint, tmp_path):
    options = dict(max_length=64, max_batch=1, buckets=(32,), quantize="int8", kv_tokens=100, dtype="float16")
    nx.neuron.compile(checkpoint[0], "inf2.xlarge", tmp_path, **options)
    for given in ({}, options):
        with nx.load(checkpoint[0], compiled=tmp_path, **given) as model:
            assert (model.dtype, model.programs.buckets.lengths) == ("float16", (32, 64))


def test_a_mismatch_is_named(stand_ins, checkpoint, compiled, monkeypatch):
    for options, message in [
        (dict(tp=1), "compiled for tp=2, not 1"),
        (dict(dtype="bfloat16"), "compiled for dtype='float32', not 'bfloat16'"),
        (dict(quantize="int8"), "compiled for quantize=None"),
        (dict(max_length=32), "compiled for max_length=64"),
        (dict(buckets=[16]), r"compiled for buckets=\[64\], not \[16, 64\]"),
        (dict(backend="cpu"), "which backend 'cpu' cannot run"),
        (dict(draft=checkpoint[0]), "a draft model would need compiling"),
    ]:
        with pytest.raises(nx.Error, match=message):
            nx.load(checkpoint[0], compiled=compiled, **options)
    config = json.loads((checkpoint[0] / "config.json").read_text())
    for change, message in [
        (dict(model_type="qwen2"), "compiled for model_type='llama'"),
        (dict(intermediate_size=80), r"takes float32\[.*56.*\] there and float32\[.*80.*\] here"),
        (dict(num_hidden_layers=1), "tensors there and"),
        (dict(rms_norm_eps=0.5), "a value in the config"),
    ]:
        with pytest.raises(nx.Error, match=message):
            nx.from_config(config | change, compiled=compiled)
    stand_ins.become("trn2")
    with pytest.raises(nx.Error, match="compiled for target='inf2', not 'trn2'"):
        nx.load(checkpoint[0], compiled=compiled)
    edit_manifest(compiled, target="trn2", core_size=2)
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "1")
    with pytest.raises(nx.Error, match="compiled for NEURON_LOGICAL_NC_CONFIG=2, not 1"):
        nx.load(checkpoint[0], compiled=compiled)


def test_a_folder_from_an_old_compiler_is_refused_and_can_be_compiled_again(checkpoint, compiled):
    recorded = json.loads((compiled / "manifest.json").read_text())["compiler"]
    edit_manifest(compiled, compiler=recorded | {"version": "NeuronX Compiler version 2.27.5334.0+f702b353"})
    with pytest.raises(
        nx.Error, match=r"must be compiled again.*2\.27\.5334.* older than 2\.28.*stale reads"
    ):
        nx.load(checkpoint[0], compiled=compiled)
    nx.neuron.compile(checkpoint[0], "inf2", compiled, **OPTIONS)
    with nx.load(checkpoint[0], compiled=compiled) as model:
        assert model.generate(PROMPT, max_new_tokens=2).tokens == tiny.greedy(checkpoint[1], PROMPT, 2)


def test_a_damaged_folder_is_named(checkpoint, compiled):
    neff, manifest = next(compiled.glob("*.neff")), compiled / "manifest.json"
    for damage, message in [
        (lambda: neff.write_bytes(neff.read_bytes()[:-1]), "neff is damaged"),
        (neff.unlink, r"cannot read .*\.neff"),
        (lambda: edit_manifest(compiled, compiler={"flags": []}), "manifest.json is damaged"),
        (lambda: nx.neuron.export(checkpoint[0], "inf2", compiled, **OPTIONS), "exported but not compiled"),
        (lambda: edit_manifest(compiled, options={}), "manifest.json is damaged"),
        (lambda: edit_manifest(compiled, version=3), "format version 3, .* up to 2: upgrade nxgraph"),
        (lambda: edit_manifest(compiled, version="2"), "manifest.json is damaged"),
        (lambda: manifest.write_text("[]"), "was not written by nxgraph"),
        (manifest.unlink, "is not a folder from `nxgraph compile`"),
    ]:
        damage()
        with pytest.raises(nx.Error, match=message):
            nx.load(checkpoint[0], compiled=compiled)


def test_export_refuses_bad_requests_and_spares_other_files(checkpoint, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for source, target, options, message in [
        (checkpoint[0], "inf3", {}, "unknown Neuron target 'inf3'"),
        (checkpoint[0], "inf2", dict(tp=3), "choose tp from 1, 2, 4, 8, 24"),
        (checkpoint[0], "inf2", dict(draft="lookup"), "no option 'draft'"),
        (WIDE, "inf2.xlarge", dict(kv_tokens=2**22), "does not fit inf2.xlarge"),
        (checkpoint[0], "inf2", {}, "was not written by nxgraph"),
    ]:
        with pytest.raises(nx.Error, match=message):
            nx.neuron.export(source, target, tmp_path, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]
