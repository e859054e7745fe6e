"""`NxgraphLM` against lm-evaluation-harness's Hugging Face model on the same checkpoint."""

import json
import os
import random
import subprocess
import sys

import chats
import datasets
import eval_tasks
import lm_eval
import numpy as np
import peft_adapters
import pytest
import tiny
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM, hash_args
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import nxgraph as nx
from nxgraph.integrations.lm_eval import NxgraphLM

LIMIT = 96  # The longest document, and most few-shot prompts, are past it.
WITHOUT_TORCH = """
import runpy, sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *others):
        return None if name in ("torch", "accelerate", "peft") else super().find_spec(name, *others)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
runpy.run_module("nxgraph.integrations.lm_eval", run_name="__main__")
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("evaluation")


@pytest.fixture(scope="module")
def reference(folder):
    tokenizer = chats.new_tokenizer("metaspace")
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    tokenizer.save_pretrained(folder / "model")
    reference = tiny.save(folder / "model", **tiny.LLAMA | sizes)
    # It writes no invalid bytes, as transformers would then miss a stop string beside them.
    invalid = tokenizer.convert_tokens_to_ids([f"<0x{n:02X}>" for n in range(128, 256)])
    reference.lm_head.weight.data[invalid] = 0
    reference.save_pretrained(folder / "model")
    return reference


@pytest.fixture(scope="module")
def model(folder, reference):
    with nx.load(folder / "model", max_length=LIMIT) as model:
        yield model
        assert not any(pool.held for pool in model.cache_usage())


@pytest.fixture(scope="module")
def theirs(folder, reference):
    def make(pretrained=reference, **options):
        return HFLM(pretrained, tokenizer=str(folder / "model"), **{"max_length": LIMIT} | options)

    return make


def evaluate(lm, config, **options):
    """The metrics and every response."""
    tasks = TaskManager(include_defaults=False).load([dict(config)])
    tasks["tasks"][config["task"]].set_fewshot_seed(0)
    found = lm_eval.evaluate(lm, tasks, bootstrap_iters=0, **options)
    return found["results"][config["task"]], [each["resps"] for each in found["samples"][config["task"]]]


def flat(value):
    return [x for item in value for x in flat(item)] if isinstance(value, list | tuple) else [value]


def assert_same(ours, theirs):
    assert flat(ours) == [pytest.approx(x, rel=1e-5) if type(x) is float else x for x in flat(theirs)]


def assert_same_task(ours, theirs, config, **options):
    (metrics, responses), expected = evaluate(ours, config, **options), evaluate(theirs, config, **options)
    assert_same(responses, expected[1])
    assert_same(sorted(metrics.items()), sorted(expected[0].items()))


def ask(lm, method, *arguments):
    return getattr(lm, method)([Instance(method, {}, args, n) for n, args in enumerate(arguments)])


def generate(lm, context="A cat is", copies=1, **kwargs):
    return ask(lm, "generate_until", *[(context, {"max_gen_toks": 12} | kwargs)] * copies)


@pytest.mark.parametrize("name", eval_tasks.TASKS)
def test_each_kind_of_task(model, theirs, folder, name):
    assert_same_task(NxgraphLM(model), theirs(), eval_tasks.config(folder, name))


@pytest.mark.parametrize("name", ["choice", "generation"])
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"num_fewshot": 2}, {}),
        ({}, {"apply_chat_template": True, "system_instruction": "Be brief."}),
        ({"num_fewshot": 1}, {"apply_chat_template": True, "fewshot_as_multiturn": True}),
        ({"gen_prefix": "It is"}, {"apply_chat_template": True}),
    ],
    ids=["few-shot", "chat", "multi-turn", "gen_prefix"],
)
def test_prompt_formats(model, theirs, folder, name, changes, options):
    config = eval_tasks.config(folder, name, doc_to_text="Q: {{question}}", **changes)
    assert_same_task(NxgraphLM(model), theirs(), config, **options)


@pytest.mark.parametrize("options", [{"add_bos_token": False}, {"prefix_token_id": 7}, {"max_length": 17}])
def test_options_that_change_the_tokens(model, theirs, options):
    for method, *arguments in [
        ("loglikelihood", ("", "No context"), ("", "<s>BOS"), ("A cat, a dog and a", " bird")),
        ("loglikelihood_rolling", ("A text of some length, in several windows.",), ("",)),
        ("generate_until", ("A cat, a dog and a", {"max_gen_toks": 5})),
    ]:
        assert_same(*(ask(lm, method, *arguments) for lm in (NxgraphLM(model, **options), theirs(**options))))


def test_the_results_record_the_length_of_the_windows(model):
    assert NxgraphLM(model).get_model_info()["max_length"] == LIMIT
    assert NxgraphLM(model, max_length=17).get_model_info()["max_length"] == 17


def test_a_bos_is_added_on_request_where_the_tokenizer_adds_none(model, monkeypatch):
    tokenizer = chats.new_tokenizer("metaspace")
    tokenizer.backend_tokenizer.post_processor = None
    monkeypatch.setattr(model, "tokenizer", tokenizer)
    plain, with_bos = NxgraphLM(model), NxgraphLM(model, add_bos_token=True)
    expected = [tokenizer.bos_token_id, *plain.tok_encode("cat")]
    assert with_bos.tok_encode("cat") == expected and with_bos.tok_encode("<s>cat").count(expected[0]) == 1
    assert generate(plain, "") == generate(plain, "<s>")
    assert_same(*(ask(plain, "loglikelihood", (context, text)) for context, text in [(" ", "b"), ("", " b")]))


def test_the_likeliest_continuation_is_greedy(model, theirs):
    context = model.encode("A cat is")
    best = model.generate(context, max_new_tokens=3).tokens
    requests = [(("", ""), context, ids) for ids in (best, best[:1], [*best[:2], best[2] + 1])]
    ours = NxgraphLM(model)._loglikelihood_tokens(requests)
    assert [greedy for _, greedy in ours] == [True, True, False]
    assert_same(ours, theirs()._loglikelihood_tokens(requests))


def test_a_context_is_computed_once(model):
    context, batches = "Nobody has asked this before: " * 2, []
    with model.engine.watching(batches.append):
        ask(NxgraphLM(model), "loglikelihood", *[(context, f" {n}{n}") for n in range(8)])
    computed = sum(len(chunk.token_ids) for batch in batches for chunk in batch.chunks)
    assert 0 < computed <= len(model.encode(context)) + 8 * 3


def test_the_checkpoints_penalty_applies_but_not_its_sampling(model, theirs, reference, monkeypatch):
    greedy = generate(NxgraphLM(model), max_gen_toks=40)
    settings = {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "repetition_penalty": 5.0}
    monkeypatch.setattr(
        model, "generation_config", model.generation_config | settings | {"max_new_tokens": 2}
    )
    config = transformers.GenerationConfig(**settings, eos_token_id=model.tokenizer.eos_token_id)
    monkeypatch.setattr(reference, "generation_config", config)
    assert generate(NxgraphLM(model), max_gen_toks=40) == generate(theirs(), max_gen_toks=40) != greedy
    assert generate(NxgraphLM(model), max_gen_toks=40, repetition_penalty=1.0) == greedy
    model.generation_config["num_beams"] = 4
    with pytest.raises(nx.Error, match="4 beams"):
        generate(NxgraphLM(model))
    assert generate(NxgraphLM(model), max_gen_toks=40, repetition_penalty=1.0, num_beams=1) == greedy


def test_stop_strings(model, theirs):
    [whole] = generate(lm := NxgraphLM(model))
    stop = next(x for x in whole[2:] if x.isalpha() and x not in whole[:2])
    assert generate(lm, until=stop) == generate(theirs(), until=stop) == [whole[: whole.index(stop)]]
    assert generate(lm, stop=[stop]) == generate(lm, until=["", stop]) == [whole[: whole.index(stop)]]
    thinking = NxgraphLM(model, think_end_token=stop)
    assert generate(thinking, until=[stop]) == [whole.split(stop)[-1].lstrip()]


def test_stop_tokens_and_a_special_token_that_ends_the_reasoning(model):
    [think_end, eos, letter] = model.tokenizer.convert_tokens_to_ids(["<|close|>", "</s>", "x"])

    def forced(*tokens, lm=None, **kwargs):
        start = len(model.encode("A cat is"))

        def force(ids, logits):
            return np.where(np.arange(len(logits)) == tokens[len(ids) - start], 0, -np.inf)

        kwargs |= {"logits_processor": force, "max_gen_toks": len(tokens)}
        return generate(lm or NxgraphLM(model), **kwargs)

    assert forced(letter, eos, letter) == ["x"]
    assert forced(letter, eos, letter, ignore_eos=True) == ["xx"]
    assert forced(letter + 1, letter, letter + 1, stop_token_ids=[letter]) == ["y"]
    space = model.tokenizer.convert_tokens_to_ids("▁")  # Decoding drops the first, so it is no stop.
    assert forced(space, letter, space, letter, until=[" "]) == ["x"]
    thinking = NxgraphLM(model, think_end_token="<|close|>")
    assert forced(letter, think_end, letter + 1, letter, letter + 1, lm=thinking, until=["x"]) == ["y"]
    bos = model.tokenizer.bos_token_id  # Decoding skips it, so it cannot cut the answer afterwards.
    assert forced(think_end, letter, bos, letter, lm=thinking, until=["<s>", "<|close|>"]) == ["x"]


def test_samples_follow_the_harness_seed_and_repeats_differ(model):
    def sample(seed, **kwargs):
        random.seed(seed)
        return generate(NxgraphLM(model), copies=3, **kwargs)

    first = sample(0, temperature=1.0)
    assert first == sample(0, do_sample=True) != sample(1, temperature=1.0) and len(set(first)) == 3
    assert sample(0, temperature=1.0, top_k=1) == sample(0, do_sample=False, temperature=1.0) == sample(0)
    assert len({*generate(NxgraphLM(model), copies=3, do_sample=True, seed=5)}) == 3


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"num_beams": 2}, "2 beams"),
        ({"max_length": 20}, "max_length"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "hot"),
        ({"top_p": 3}, "top_p"),
        ({"until": [3]}, "stop"),
        ({"max_gen_toks": LIMIT}, "max_gen_toks"),
    ],
)
def test_generation_kwargs_that_cannot_apply_are_refused(model, kwargs, cause):
    with pytest.raises(nx.Error, match=cause):
        ask(
            NxgraphLM(model),
            "generate_until",
            ("A", {"max_gen_toks": 9}),
            ("B", {"max_gen_toks": 9} | kwargs),
        )


def test_other_mistakes_are_named(model, folder):
    for call, cause in [
        (lambda: NxgraphLM(), "pretrained="),
        (lambda: NxgraphLM(model, tp=2), "already loaded.*tp"),
        (lambda: NxgraphLM(model, max_length=LIMIT + 1), "max_length"),
        (lambda: NxgraphLM(model, think_end_token="7"), "a string such as"),
        (lambda: NxgraphLM(model, adapter="sql"), "no adapter 'sql'"),
        (lambda: NxgraphLM(folder / "model", quantise="int8"), "did you mean quantize"),
        (lambda: ask(NxgraphLM(model), "loglikelihood", ("A", "")), "0 tokens"),
        (lambda: ask(NxgraphLM(model), "loglikelihood", ("", "")), "both empty"),
        (lambda: ask(NxgraphLM(model), "loglikelihood", ("A", "x" * 200)), "200 tokens"),
    ]:
        with pytest.raises(nx.Error, match=cause):
            call()


def test_template_variables_reach_the_prompt_and_its_cache_key(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "chat_template", "{{ mood }}" + chats.PLAIN)
    calm, glad = (NxgraphLM(model, chat_template_kwargs={"mood": mood}) for mood in ("calm", "glad"))
    assert calm.apply_chat_template([{"role": "user", "content": "Hi"}]).startswith("calm<|open|>user\nHi")
    assert calm.tokenizer_name != glad.tokenizer_name


def test_results_are_cached_as_they_come(model, tmp_path):
    cache = CachingLM(lm := NxgraphLM(model), str(tmp_path / "cache.db"))
    for method, args in [
        ("loglikelihood", ("A cat", " is")),
        ("loglikelihood_rolling", ("A cat is",)),
        ("generate_until", ("A cat", {"until": ["x"], "max_gen_toks": 4})),
    ]:
        [result] = ask(lm, method, args)  # The wrapper, which stores only at the end, takes no part.
        assert cache.dbdict[hash_args(method, args)] == result
    cache.dbdict.close()


def test_an_adapter(theirs, reference, folder):
    tuned = theirs(peft_adapters.save(folder / "lora", reference).merge_and_unload())
    ours = NxgraphLM(folder / "model", adapters={"a": folder / "lora"}, adapter="a", max_length=LIMIT)
    with ours.model:
        for name in eval_tasks.TASKS:
            assert_same_task(ours, tuned, eval_tasks.config(folder, name))


def test_steering_applies_to_scores_and_to_generation(model):
    steer = {"model.layers.0": np.linspace(-2, 2, model.config.hidden_size)}
    steered, plain = NxgraphLM(model, steer=steer), NxgraphLM(model)
    [expected] = model.score("A cat", continuations=[" is"], steer=steer)
    [(logprob, _)], [(unsteered, _)] = (ask(lm, "loglikelihood", ("A cat", " is")) for lm in (steered, plain))
    assert logprob == pytest.approx(expected.sum()) != unsteered
    assert generate(steered) == generate(plain, steer=steer) != generate(plain)


def test_a_task_may_constrain_its_answers(model):
    [answer] = generate(NxgraphLM(model), regex="[0-9]{3}")
    assert len(answer) == 3 and answer.isdigit()


def test_the_harness_truncates_for_the_transformers_adapter(model, theirs, folder):
    ours = theirs(model.as_transformers(), max_length=None, batch_size=2)
    assert ours.max_length == LIMIT < len(model.tokenizer.encode(eval_tasks.DOCS[3]["question"]))
    for name in eval_tasks.TASKS:
        assert_same_task(ours, theirs(batch_size=2), eval_tasks.config(folder, name))
    assert model.config.max_position_embeddings == 256


def test_the_command_line_needs_no_torch(model, folder, tmp_path):
    for name in eval_tasks.TASKS:
        (tmp_path / f"{name}.yaml").write_text(json.dumps(eval_tasks.config(folder, name)))
    arguments = ["--model", "nxgraph", "--model_args", f"pretrained={folder / 'model'},max_length={LIMIT}"]
    run = subprocess.run(
        [
            sys.executable,
            "-c",
            WITHOUT_TORCH,
            *arguments,
            "--tasks",
            tmp_path,
            "--output_path",
            tmp_path / "out",
        ],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    found = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())["results"]
    for name, metric in ("choice", "acc"), ("perplexity", "bits_per_byte"), ("generation", "exact_match"):
        expected, _ = evaluate(NxgraphLM(model), eval_tasks.config(folder, name))
        assert found[name][f"{metric},none"] == pytest.approx(expected[f"{metric},none"])
