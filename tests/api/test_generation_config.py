"""What a checkpoint's generation config asks for, against transformers' `generate`."""

import contextlib
import json
import math
import shutil

import matrix
import numpy as np
import pytest
import tiny
import torch
import transformers
from folders import CONFIG, write_json, write_tokenizer

import nxgraph as nx
from nxgraph.api import settings
from nxgraph.checkpoint import generation_config
from nxgraph.checkpoint.config import parse_config
from nxgraph.engine import host_sampling

PROMPT = [1, 2, 3, 1, 2]
PROMPTS = [PROMPT, [7], tiny.prompt(30)]
LETTERS = "".join(chr(0x100 + n) for n in range(1, 101))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation_config")
    return folder, tiny.save(folder, **tiny.LLAMA)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


@pytest.fixture(scope="module")
def shared(saved):
    with nx.load(saved[0]) as model:
        yield model


@pytest.fixture
def model(shared):
    yield shared
    shared.generation_config.clear()


@pytest.fixture(scope="module")
def greedy(saved):
    return tiny.greedy(saved[1], PROMPT, 12)


def theirs(reference, prompt, **values):
    ids = torch.tensor([prompt])
    return reference.generate(ids, attention_mask=torch.ones_like(ids), **values)[0, len(prompt) :].tolist()


GREEDY = {
    "no_repeat_ngram_size 1": lambda g: dict(no_repeat_ngram_size=1, max_new_tokens=40),
    "no_repeat_ngram_size 2": lambda g: dict(no_repeat_ngram_size=2, sequence_bias=[[[1], 9.0], [[2], 8.0]]),
    "encoder_no_repeat": lambda g: dict(
        encoder_no_repeat_ngram_size=2, sequence_bias=[[[1], 9.0], [[2], 8.0]]
    ),
    "encoder_repetition_penalty": lambda g: dict(encoder_repetition_penalty=3.0, repetition_penalty=1.2),
    "bad_words_ids": lambda g: dict(bad_words_ids=[[g[5]], g[1:3], [*PROMPT, g[0]]], eos_token_id=g[5]),
    "sequence_bias": lambda g: dict(sequence_bias=[[[g[0], 9], 20.0], [[9], 1.5]], repetition_penalty=2.0),
    "min_length": lambda g: dict(min_length=9, eos_token_id=g[1]),
    "min_new_tokens outranks it": lambda g: dict(min_length=40, min_new_tokens=1, eos_token_id=g[1]),
    "max_length": lambda g: dict(max_length=33, max_new_tokens=None),
    "max_new_tokens outranks it": lambda g: dict(max_length=33, max_new_tokens=4),
    "begin_suppress_tokens": lambda g: dict(begin_suppress_tokens=g[:3], suppress_tokens=g[3:6]),
    "forced_bos_token_id": lambda g: dict(forced_bos_token_id=1, begin_suppress_tokens=list(range(90))),
    "forced_eos_token_id": lambda g: dict(forced_eos_token_id=[8, 5], eos_token_id=5, min_new_tokens=12),
    "decay": lambda g: dict(exponential_decay_length_penalty=[2, 1.6], eos_token_id=[4, 5], min_new_tokens=5),
}


@pytest.mark.parametrize("case", GREEDY)
def test_greedy_tokens_are_those_of_transformers(saved, model, greedy, case):
    values = dict(max_new_tokens=12) | GREEDY[case](greedy)
    model.generation_config.update(values)
    found = [completion.tokens for completion in model.generate(PROMPTS)]
    assert found == [theirs(saved[1], prompt, **values) for prompt in PROMPTS]
    assert found != [tiny.greedy(saved[1], prompt, 12) for prompt in PROMPTS]


@pytest.mark.parametrize(
    "values",
    [
        dict(typical_p=0.5),
        dict(epsilon_cutoff=0.02),
        dict(epsilon_cutoff=0.99),
        dict(eta_cutoff=0.03),
        dict(top_h=0.4, top_p=0.9),
        dict(temperature=1.7, top_k=40, top_p=0.9, min_p=0.1, typical_p=0.8, eta_cutoff=0.1),
        dict(temperature=0.7, no_repeat_ngram_size=2, repetition_penalty=1.4, suppress_tokens=[4]),
    ],
    ids=str,
)
def test_sampling_has_the_distribution_of_transformers(saved, values):
    values = dict(do_sample=True, top_k=0, max_new_tokens=4) | values
    output = saved[1].generate(
        torch.tensor([PROMPT]), return_dict_in_generate=True, output_scores=True, output_logits=True, **values
    )
    (own,) = settings.for_prompts([{}], values, [9], len(PROMPT) + 9)
    for n, (raw, scores) in enumerate(zip(output.logits, output.scores, strict=True)):
        logits = raw[0].numpy().copy()
        for process in own.processors:
            logits = process(output.sequences[0, : len(PROMPT) + n].numpy(), logits)
        np.testing.assert_allclose(torch.tensor(logits).softmax(-1), scores[0].softmax(-1), rtol=1e-4)


def test_the_host_draws_as_the_graph_does(model):
    options = dict(temperature=[1.3, 0, 0.8], top_k=30, top_p=0.9, min_p=0.02, repetition_penalty=1.2)
    options |= dict(seed=4, max_new_tokens=20, logprobs=[2, None, None])
    expected = model.generate(PROMPTS, **options)
    model.generation_config["no_repeat_ngram_size"] = 200
    assert model.generate(PROMPTS, **options) == expected


@matrix.parametrize(["lookup", "model"], how=["lookup", "model", "portable"])
def test_batches_drafts_and_backends_change_no_result(saved, model, how):
    values = dict(no_repeat_ngram_size=6, typical_p=0.9, sequence_bias=[[[1], 7.0]], forced_eos_token_id=3)
    model.generation_config.update(values)
    temperatures = [0, 0.5, 1]
    alone = [
        model.generate(prompt, temperature=temperature, seed=5, max_new_tokens=30)
        for prompt, temperature in zip(PROMPTS, temperatures, strict=True)
    ]
    options = dict(
        lookup=dict(draft="lookup"), model=dict(draft=saved[0]), portable=dict(kernels=False, tp=2)
    )
    with nx.load(saved[0], **options[how]) as other:
        other.generation_config.update(values)
        assert other.generate(PROMPTS, temperature=temperatures, seed=[5] * 3, max_new_tokens=30) == alone


def test_settings_that_are_off_stay_in_the_graph(model, greedy, monkeypatch):
    monkeypatch.setattr(host_sampling, "choose", None)
    model.generation_config.update(transformers.GenerationConfig().to_dict())
    model.generation_config.update(transformers.GenerationConfig._get_default_generation_params())
    model.generation_config.update(typical_p=0.5, guidance_scale=1.0, bad_words_ids=[], chat_format="chatml")
    assert model.generate(PROMPT, max_new_tokens=12).tokens == greedy


def test_a_prompt_past_the_configs_max_length_gets_the_default(model):
    model.generation_config["max_length"] = 3
    assert len(model.generate(PROMPT).tokens) == model.max_length - len(PROMPT)


@pytest.mark.parametrize("temperature", [0, 1])
def test_settings_that_allow_no_token_fail_that_prompt(model, temperature):
    model.generation_config["no_repeat_ngram_size"] = 1
    options = dict(max_new_tokens=3, temperature=temperature, top_k=5, top_p=0.9, return_errors=True)
    bad, good = model.generate([list(range(101)), PROMPT], **options)
    assert "allow no token" in str(bad) and len(good.tokens) == 3


def test_without_a_generation_config_the_settings_are_those_of_config_json(folder):
    (folder / "generation_config.json").unlink()
    values = dict(no_repeat_ngram_size=1, max_new_tokens=30, forced_eos_token_id=9)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | values)
    with nx.load(folder) as model:
        found = model.generate(PROMPT).tokens
    assert len(found) == 30
    assert found == theirs(transformers.AutoModelForCausalLM.from_pretrained(folder), PROMPT)


def test_stop_strings(folder, greedy):
    write_json(folder / "generation_config.json", {"stop_strings": LETTERS[greedy[2] - 1]})
    with nx.load(folder) as model, pytest.raises(nx.Error, match=r"generation_config\.json: stop_strings"):
        model.generate(PROMPT)
    with nx.load(write_tokenizer(folder, LETTERS)) as model:
        stopped = model.generate(PROMPT)
        assert (stopped.tokens, stopped.finish_reason) == (greedy[:3], "stop")
        assert "".join(model.stream(PROMPT)) == stopped.text
        assert model.generate(PROMPT, stop=[], max_new_tokens=12).tokens == greedy


@pytest.mark.parametrize(
    "values",
    [
        dict(do_sample=True, top_k=-1, top_p=1e-9),
        dict(do_sample=True, top_k=1.0, temperature=2, top_p=1.5),
        dict(pad_token_id=-1, eos_token_id=-1, min_length=0.0, repetition_penalty=1, suppress_tokens=[]),
        dict(do_sample=None, top_k=None, eos_token_id=[None], bad_words_ids=[], stop_strings=[]),
    ],
    ids=str,
)
def test_odd_values_that_people_publish(model, greedy, values):
    model.generation_config.update(values, max_new_tokens=12.0)
    assert model.generate(PROMPT).tokens == theirs(model.as_transformers(), PROMPT) == greedy


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("do_sample", "false"),
        ("repetition_penalty", math.nan),
        ("eos_token_id", "</s>"),
        ("bad_words_ids", [1, 2]),
        ("sequence_bias", {"(1, 2)": 1.0}),
        ("exponential_decay_length_penalty", [5]),
        ("guidance_scale", 0),
        ("penalty_alpha", 0.6),
        ("token_healing", True),
        ("max_time", 1),
        ("watermarking_config", {}),
        ("dola_layers", "high"),
        ("force_words_ids", [[1]]),
    ],
)
def test_a_refusal_names_the_file_and_an_override_that_works(model, greedy, name, value):
    model.generation_config[name] = value
    with pytest.raises(nx.Error, match=rf"generation_config\.json: .*{name}.*\['{name}'\] = None"):
        model.generate(PROMPT)
    model.generation_config[name] = None
    assert model.generate(PROMPT, max_new_tokens=12).tokens == greedy


def test_a_bad_value_matters_only_to_calls_that_use_it(model, greedy):
    model.generation_config.update(do_sample=True, top_k="many", max_new_tokens=12)
    assert model.generate(PROMPT, temperature=0).tokens == model.generate(PROMPT, top_k=1).tokens == greedy


def test_a_key_that_transformers_gains_is_refused(model, monkeypatch):
    monkeypatch.setattr(generation_config, "_known_keys", lambda: {"top_z"})
    model.generation_config["top_z"] = 0.5
    with pytest.raises(nx.Error, match="top_z"):
        model.generate(PROMPT)


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", None])
def test_a_chat_model_stops_at_its_tokenizers_eos(folder, greedy, tmp_path, template):
    write_tokenizer(folder, LETTERS, eos_token=LETTERS[greedy[2] - 1], chat_template=template)
    write_json(folder / "generation_config.json", {"eos_token_id": 0, "max_new_tokens": 12})
    expected = greedy[:3] if template else greedy
    with nx.load(folder) as model:
        assert model.generate(PROMPT).tokens == theirs(model.as_transformers(), PROMPT) == expected
        model.save(tmp_path / "copy")
    assert theirs(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy"), PROMPT) == expected


@pytest.mark.parametrize(
    ("values", "refused"),
    [
        (dict(rope_theta=math.inf), "rope_theta"),
        (dict(rms_norm_eps=math.nan), "rms_norm_eps"),
        (dict(rope_scaling={"type": "linear", "factor": math.inf}), "factor"),
        (dict(rope_parameters={"rope_theta": {"__float__": "Infinity"}}), "rope_theta"),
        (dict(best_loss=math.inf), None),
    ],
)
def test_numbers_that_a_model_reads_must_be_finite(values, refused):
    with pytest.raises(nx.Error, match=refused) if refused else contextlib.nullcontext():
        parse_config(CONFIG | values)
