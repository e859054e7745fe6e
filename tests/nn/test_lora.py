"""Adapters that each request chooses, held to peft."""

import functools
import shutil

import harness
import matrix
import numpy as np
import peft_adapters
import peft_targets
import pytest
import quantised
import safetensors.numpy
import tiny
import torch
from families import CONFIGS

import nxgraph as nx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPTS = [tiny.prompt(19), tiny.prompt(3), tiny.prompt(19), tiny.prompt(7), tiny.prompt(19)]
NAMES = ["one", "two", None, "one", "two"]
PATHS = {
    "kernels": {},
    "kernels-tp2": dict(tp=2),
    "portable": dict(kernels=False),
    "portable-tp3": dict(kernels=False, tp=3),
}
KINDS = ("llama", "phi3", "gpt2", "gpt_neox", "qwen3_moe", "qwen3_next", "deepseek_v3")


@pytest.fixture(scope="module")
def adapted(saved, tmp_path_factory):
    """A function from a family to its folder, its adapters' folders, and the reference for each name."""

    def write(family, configs):
        (folder, base), root = saved(family), tmp_path_factory.mktemp("adapters")
        references = {
            name: peft_adapters.save(root / name, base, seed=seed, **config)
            for seed, (name, config) in enumerate(configs.items())
        }
        return folder, {name: root / name for name in configs}, references | {None: base}

    @functools.cache
    def usual(family):
        return write(family, {"one": {}, "two": dict(r=9, use_rslora=True, rank_pattern={r".*\.1\..*": 2})})

    return lambda family, **configs: write(family, configs) if configs else usual(family)


def decoded(model, prompts, names, count=5, **settings):
    settings = dict(max_new_tokens=count, temperature=0, logprobs=0) | settings
    return [(c.tokens, c.logprobs) for c in model.generate(prompts, adapter=names, **settings)]


def assert_as_peft(model, references, names=NAMES):
    prompts, batches = PROMPTS[: len(names)], harness.record_batches(model)
    results = zip(model.logits(prompts, adapter=names), decoded(model, prompts, names), strict=True)
    for prompt, name, (logits, (tokens, logprobs)) in zip(prompts, names, results, strict=True):
        expected = tiny.logits(references[name], prompt + tokens[:-1])
        harness.assert_close(logits, expected[: len(prompt)])
        harness.assert_close(logprobs, harness.log_softmax(expected[len(prompt) - 1 :]).max(-1))
        assert not name or np.abs(logits - tiny.logits(references[None], prompt)).max() > 0.01
    assert max(len({chunk.adapter for chunk in batch.chunks}) for batch in batches) == len(set(names))


@matrix.parametrize(
    [*((kind, "kernels") for kind in KINDS), ("phi3", "kernels-tp2"), ("gpt2", "portable")],
    family=KINDS,
    path=PATHS,
)
def test_a_batch_of_several_adapters_equals_peft(adapted, family, path):
    folder, adapters, references = adapted(family)
    with harness.load(folder, adapters=adapters, **PATHS[path]) as model:
        assert_as_peft(model, references)


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in CONFIGS if family not in KINDS])
def test_every_other_family_equals_peft(adapted, saved, family):
    own = peft_targets.every_layer(saved(family)[1])
    folder, adapters, references = adapted(family, one=own, two=own | dict(r=9))
    with harness.load(folder, adapters=adapters) as model:
        assert_as_peft(model, references)


SAVED = {
    "llama": dict(
        one=dict(target_modules=["q_proj", "embed_tokens", "lm_head"], modules_to_save=["input_layernorm"]),
        two=dict(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head", "down_proj"]),
    ),
    "gpt2": dict(  # Its head is tied to its embedding.
        one=dict(target_modules=["c_attn", "wte"], bias="all"),
        two=dict(target_modules=["c_proj"], bias="lora_only", modules_to_save=["lm_head", "ln_f", "c_fc"]),
    ),
}


@matrix.parametrize([("llama", "kernels"), ("gpt2", "kernels-tp2")], family=SAVED, path=PATHS)
def test_tables_saved_modules_and_biases_equal_peft(adapted, family, path):
    folder, adapters, references = adapted(family, **SAVED[family])
    with harness.load(folder, adapters=adapters, **PATHS[path]) as model:
        assert_as_peft(model, references)


@matrix.parametrize([("kernels-tp2", True)], path=PATHS, whole=[False, True])
def test_adapters_on_experts_and_routers_equal_peft(adapted, path, whole):
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    folder, adapters, references = adapted(
        "qwen3_moe",
        one=dict(target_modules=[], target_parameters=experts),
        two=dict(target_modules=["q_proj"], target_parameters=[experts[1], "mlp.gate.weight"], r=2),
    )
    with harness.load(folder, adapters=adapters, expert_parallel=whole, **PATHS[path]) as model:
        assert_as_peft(model, references)


@matrix.parametrize([("gptq-desc-act", 2)], format=["fp8", "awq", "gptq-desc-act"], tp=[1, 2])
def test_adapters_over_a_quantised_base_equal_peft(tmp_path, format, tp):
    harness.save(tmp_path / "source", "phi3", **quantised.WIDE["phi3"])
    folder, base = quantised.with_reference(tmp_path / "source", tmp_path, quantised.FORMATS[format](32))
    references = {name: peft_adapters.save(tmp_path / name, base, seed=n) for n, name in enumerate(NAMES[:2])}
    adapters = {name: tmp_path / name for name in references}
    with harness.load(folder, adapters=adapters, tp=tp) as model:
        for prompt, name, logits in zip(PROMPTS, NAMES, model.logits(PROMPTS, adapter=NAMES), strict=True):
            harness.assert_close(logits, tiny.logits(references.get(name, base), prompt))


@matrix.parametrize(["llama"], family=["llama", "gpt2", "qwen3_moe", "deepseek_v3"])
def test_adapters_run_on_neuron(neuron, adapted, family):
    folder, adapters, references = adapted(family, **SAVED.get(family, {}))
    small = dict(dtype="float32", max_batch=4, tp=2)
    with harness.load(folder, adapters=adapters, backend="neuron", **small) as model:
        assert_as_peft(model, references, NAMES[:4])


@pytest.fixture(scope="module")
def llama(adapted):
    folder, adapters, references = adapted("llama")
    with harness.load(folder, adapters=adapters) as model:
        yield model, references


def test_every_method_takes_an_adapter(llama):
    (model, references), prompt = llama, PROMPTS[0]
    expected = tiny.logits(references["two"], prompt)
    assert model.adapters == ("one", "two")
    harness.assert_close(model.logits(prompt, adapter="two"), expected)
    harness.assert_close(model.taps(prompt, adapter="two")["logits"], expected)
    scores = harness.log_softmax(expected)[np.arange(len(prompt) - 1), prompt[1:]]
    harness.assert_close(model.score([prompt, prompt], adapter=[None, "two"])[1], scores)
    head = references["two"].get_output_embeddings().weight.detach().numpy()
    harness.assert_close(model.hidden_states(prompt, adapter="two") @ head.T, expected)
    completion = model.submit(prompt, adapter="two", max_new_tokens=4, temperature=0).result()
    assert completion.tokens == tiny.greedy(references["two"], prompt, 4)


def test_transformers_drives_the_base_model(llama):
    (model, references), prompt = llama, PROMPTS[1]
    ids = model.as_transformers().generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
    assert ids[0, len(prompt) :].tolist() == tiny.greedy(references[None], prompt, 4)


def test_choosing_an_adapter_compiles_nothing(llama):
    model, _ = llama
    decoded(model, PROMPTS[1:2], None)
    before = dict(model.engine.core.runner.compiled)
    decoded(model, PROMPTS[1:2], "one")
    assert model.engine.core.runner.compiled == before


def test_a_bad_adapter_setting_is_refused(llama, saved):
    model, _ = llama
    for method in (model.generate, model.submit, model.logits, model.score, model.hidden_states, model.taps):
        for name in ("three", 1, b"one", [["one"]]):
            with pytest.raises(nx.Error, match=r"the model has no adapter .*: it has 'one', 'two'"):
                method([1, 2], adapter=name)
        with pytest.raises(nx.Error, match="adapter has 2 values for 1 prompts"):
            method([1, 2], adapter=["one", "two"])
    with harness.load(saved("llama")[0]) as plain, pytest.raises(nx.Error, match="load some with adapters="):
        plain.generate([1], adapter="one")


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_only_requests_with_one_adapter_share_a_prefix(adapted, family):
    folder, adapters, references = adapted(family)
    prompt = tiny.prompt(40)
    with harness.load(folder, adapters=adapters) as model:
        batches = harness.record_batches(model)
        for name, reuses in [("one", False), (None, False), ("two", False), ("one", True), (None, True)]:
            batches.clear()
            ((tokens, _),) = decoded(model, [prompt], name, 3)
            assert tokens == tiny.greedy(references[name], prompt, 3)
            assert (batches[0].chunks[0].start > 0) == reuses


def test_a_parent_with_another_adapter_is_not_forked(llama):
    (model, references), prompt = llama, tiny.prompt(11)
    parent = nx.engine.request.Request(prompt[:10], reads="logits", keep=True, adapter=1)
    child = nx.engine.request.Request(prompt, reads="logits", read_from=10, parent=parent, adapter=2)
    with model.engine.running([parent]):
        parent.join()
        with model.engine.running([child]):
            harness.assert_close(child.take_result(), tiny.logits(references["two"], prompt)[10:])


@matrix.parametrize(
    [("llama", "int4")],
    family=["llama", "gpt2", "qwen3_moe"],
    form=["float32", "bfloat16", "float16", "int8", "int4"],
)
def test_the_kernels_give_each_request_the_bits_that_it_has_alone(adapted, family, form):
    folder, adapters, _ = adapted(family, **SAVED.get(family, {}))
    options = dict(quantize=form) if "int" in form else dict(dtype=form)
    with harness.load(folder, adapters=adapters, prefix_reuse=False, **options) as model:
        together = decoded(model, PROMPTS, NAMES)
        assert together == [decoded(model, [p], name)[0] for p, name in zip(PROMPTS, NAMES, strict=True)]
    with harness.load(folder, **options) as plain:
        assert together[2:3] == decoded(plain, PROMPTS[2:3], None)
    with harness.load(folder, adapters={"one": adapters["one"]}, **options) as single:
        assert together[:1] == decoded(single, PROMPTS[:1], "one")


@matrix.parametrize([("kernels", "lora_B")], path=PATHS, factor=["lora_A", "lora_B"])
def test_an_adapter_with_nan_fails_only_its_own_requests(adapted, tmp_path, path, factor):
    folder, adapters, references = adapted("llama")
    file = shutil.copytree(adapters["two"], tmp_path / "bad") / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    for name, tensor in tensors.items():
        tensor[0] = np.nan if factor in name else 1e30
    safetensors.numpy.save_file(tensors, file)
    with harness.load(folder, adapters=adapters | {"two": file.parent}, **PATHS[path]) as model:
        outcomes = model.generate(PROMPTS, adapter=NAMES, max_new_tokens=4, temperature=0, return_errors=True)
    for prompt, name, outcome in zip(PROMPTS, NAMES, outcomes, strict=True):
        if name == "two":
            assert "not finite" in str(outcome)
        else:
            assert outcome.tokens == tiny.greedy(references[name], prompt, 4)


@pytest.mark.parametrize("draft", ["self", "model"])
def test_drafts_change_no_result(adapted, draft):
    folder, adapters, _ = adapted("llama", **SAVED["llama"])
    settings = dict(count=40, temperature=[0, 0.7, 0], seed=1)
    with harness.load(folder, adapters=adapters, draft=None) as model:
        expected = decoded(model, PROMPTS[:3], NAMES[:3], **settings)
    with harness.load(folder, adapters=adapters, draft=folder if draft == "model" else draft) as model:
        batches = harness.record_batches(model)
        assert decoded(model, PROMPTS[:3], NAMES[:3], **settings) == expected
    assert any(len(chunk.token_ids) > 1 and chunk.adapter for b in batches[2:] for chunk in b.chunks)
