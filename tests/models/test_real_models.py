"""Real checkpoints against transformers in float32."""

import numpy as np
import pytest
import tiny
import torch
import transformers

import nxgraph as nx

GPT2, PYTHIA, SMOL = "openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
# Four times the distance between transformers' own float32 and float64 logits.
BOUNDS = {GPT2: 8e-3, PYTHIA: 2.8e-2, SMOL: 2e-4}
PROMPT = "Hello, I'm a language model,"
BUCKETS = dict(buckets=[16, 32], max_length=64)


@pytest.fixture(scope="module", params=BOUNDS)
def case(request):
    """A model, transformers' own, 40 tokens that it generated, and its logits for them."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    with nx.load(request.param, **BUCKETS) as model:
        prompt = torch.tensor([model.tokenizer.encode(PROMPT)])
        options = dict(
            do_sample=False, max_length=40, eos_token_id=None, attention_mask=torch.ones_like(prompt)
        )
        tokens = reference.generate(prompt, **options)[0].tolist()
        model.generation_config["eos_token_id"] = None
        yield model, reference, tokens, tiny.logits(reference, tokens)


def assert_continues(model, tokens, logits, start):
    completion = model.generate(tokens[:start], max_new_tokens=len(tokens) - start, logprobs=0)
    assert completion.tokens == tokens[start:]
    expected = (
        torch.tensor(logits).log_softmax(-1).numpy()[np.arange(start - 1, len(tokens) - 1), tokens[start:]]
    )
    np.testing.assert_allclose(completion.logprobs, expected, atol=BOUNDS[model.name], rtol=0)


def test_logits_and_greedy_tokens_through_every_bucket(case):
    model, _, tokens, logits = case
    np.testing.assert_allclose(model.logits(tokens), logits, atol=BOUNDS[model.name], rtol=0)
    assert_continues(model, tokens, logits, len(model.encode(PROMPT)))


def test_the_portable_path(case):
    name, tokens, logits = case[0].name, *case[2:]
    with nx.load(name, kernels=False, max_length=64) as model:
        np.testing.assert_allclose(model.logits(tokens), logits, atol=BOUNDS[name], rtol=0)
        assert_continues(model, tokens, logits, 37)


@pytest.mark.parametrize("tp", [2, 3, 4])
def test_tensor_parallel_equals_one_device(case, tp):
    alone, _, tokens, logits = case
    with nx.load(alone.name, tp=tp, max_length=64) as model:
        np.testing.assert_allclose(
            model.logits(tokens), alone.logits(tokens), atol=BOUNDS[alone.name], rtol=0
        )
        assert_continues(model, tokens, logits, 34)


def test_rows_of_any_length_equal_their_solo_runs(case):
    model, _, tokens, _ = case
    prompts, settings = [tokens[:2], tokens[5:14]], dict(max_new_tokens=4, logprobs=3)
    assert model.generate(prompts, **settings) == [model.generate(prompt, **settings) for prompt in prompts]


def test_an_eos_in_the_prompt_is_not_padding(case):
    model, reference, tokens, _ = case
    eos = model.tokenizer.eos_token_id
    prompts = [[*tokens[:5], eos], [eos, *tokens[:5]]]
    if model.tokenizer.chat_template:
        turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
        chat = [{"role": role, "content": content} for role, content in turns]
        prompts.append(
            model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        )
        assert model.encode(chat) == prompts[-1]
    for prompt, logits in zip(prompts, model.logits(prompts), strict=True):
        np.testing.assert_allclose(logits, tiny.logits(reference, prompt), atol=BOUNDS[model.name], rtol=0)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_pythias_huge_scores_survive_padding_in_every_type(dtype, kernels):
    with nx.load(PYTHIA, dtype=dtype, kernels=kernels, max_length=128) as model:
        text = model.encode(" ".join([PROMPT] * 9))
        prompts = [text[:64], text[3:66], [48706]]  # " Unable", which gave NaN in float16 elsewhere
        alone = [model.logits(prompt) for prompt in prompts]
        assert all(np.isfinite(logits).all() for logits in alone)
        for other in (1, 2):
            together = model.logits([prompts[0], prompts[other]])
            np.testing.assert_array_equal(together[0], alone[0])
            np.testing.assert_array_equal(together[1], alone[other])
        # A later token must not leak through the mask, however large its score.
        np.testing.assert_array_equal(model.logits(prompts[0][:40] + [48706] * 24)[:40], alone[0][:40])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/phi-1_5", "ibm-granite/granite-4.0-350m"])
def test_a_larger_checkpoint_passes_the_check(name):
    report = nx.check(name, tp=1, draft=None)
    assert report.ok, str(report)


@pytest.mark.slow
def test_pythia_1_4b():
    with nx.load("EleutherAI/pythia-1.4b") as model:
        assert (
            model.generate(PROMPT, max_new_tokens=12).text
            == " and I'm trying to build a model that can be used"
        )
