import json

import pytest
import tiny

import nxgraph as nx
from nxgraph import cli
from nxgraph.cli import workloads as bench


@pytest.fixture(scope="module")
def model():
    with nx.from_config({"model_type": "llama", **tiny.LLAMA, "num_hidden_layers": 1}, draft=None) as model:
        model.generation_config["eos_token_id"] = list(range(model.vocab_size))
        yield model


def test_decode_counts_only_tokens_after_the_prefill_although_every_token_is_an_eos(model):
    assert bench.time_once(model, bench.Workload("", rows=2, prompt=4, steps=5)).tokens == 10
    assert len(model.generate([1], max_new_tokens=5).tokens) == 1


def test_prefill_counts_the_prompt(model):
    assert bench.time_once(model, bench.Workload("", rows=1, prompt=8, steps=0)).tokens == 8


def test_prompts_are_fresh():
    assert bench.WORKLOADS["decode"].prompts(101) != bench.WORKLOADS["decode"].prompts(101)


def test_a_workload_beyond_the_model_has_no_figure(model):
    decode, long = bench.measure(model, ["decode", "long"], rounds=1)
    assert decode.tokens_per_second > 0
    assert long == ("long", "decode at 2,000 tokens of context", None)


@pytest.mark.parametrize(("options", "cause"), [({"names": ["fast"]}, "'fast'"), ({"rounds": 0}, "rounds")])
def test_bad_arguments_are_named(model, options, cause):
    with pytest.raises(nx.Error, match=cause):
        bench.measure(model, **options)


def test_the_command_measures_with_no_draft(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **tiny.LLAMA}))
    arguments = [
        "bench",
        str(config),
        "--random-weights",
        "--workload=long",
        f"--draft={tmp_path / 'missing'}",
    ]
    with pytest.warns(UserWarning, match="ignores --draft"):
        assert cli.run(arguments) == 0
