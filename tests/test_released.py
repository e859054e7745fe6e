"""What users stored with a release still opens. test_docs.py runs the examples of that release's manual."""

import json
import shutil
from pathlib import Path

import numpy as np

import nxgraph as nx
from nxgraph import cli

V0_1 = Path(__file__).parent / "released/v0_1"
EXPECTED = json.loads((V0_1 / "expected.json").read_text())


def assert_is_the_saved_model(model):
    assert model.encode(EXPECTED["text"]) == EXPECTED["prompt"]
    assert model.generate(EXPECTED["prompt"], max_new_tokens=8).tokens == EXPECTED["tokens"]
    np.testing.assert_allclose(model.logits(EXPECTED["prompt"])[-1], EXPECTED["last_logits"], atol=1e-5)


def test_a_saved_checkpoint_opens():
    with nx.load(V0_1 / "checkpoint") as model:
        assert_is_the_saved_model(model)


def test_a_compiled_folder_opens_and_is_left_as_it_was(stand_ins, tmp_path):
    folder = shutil.copytree(V0_1 / "compiled", tmp_path / "compiled")
    with nx.load(V0_1 / "checkpoint", compiled=folder) as model:
        assert (model.backend, model.tp, model.max_length, model.max_batch) == ("neuron", 2, 32, 2)
        assert_is_the_saved_model(model)
    before, after = ({f.name: f.read_bytes() for f in each.iterdir()} for each in (V0_1 / "compiled", folder))
    assert after == before


def test_a_file_of_prompts_gives_the_same_results(tmp_path):
    job = ["generate", V0_1 / "checkpoint", "--prompts", V0_1 / "prompts.jsonl", "--output", tmp_path / "out"]
    assert cli.run([*map(str, job), "--seed=1", "--max-new-tokens=6"]) == 1  # one line is bad on purpose
    now, then = (file.read_text().splitlines() for file in (tmp_path / "out", V0_1 / "results.jsonl"))
    for new, old in zip(map(json.loads, now), map(json.loads, then), strict=True):
        assert {key: new[key] for key in old} == old
