"""The in-graph sampler against transformers' logits processors, on a model whose logits the test chooses."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import nxgraph as nx
from nxgraph.nn import sampler

VOCABULARY = 299


def table_of_logits():
    """Row t holds the logits that follow token t."""
    table = np.random.default_rng(0).normal(0, 2, (VOCABULARY, VOCABULARY)).astype(np.float32)
    table[:3] = -100
    table[0, :3] = np.log([0.1, 0.2, 0.7])
    table[1, :2] = np.log([0.25, 0.75])
    table[2] = 0
    return table


LOGITS = table_of_logits()


@nx.architecture("test_logit_table")
def logit_table(cfg, w, ids, cache):
    return nx.take(LOGITS, ids, 0), lambda x: nx.shard(x, 1), cache


@pytest.fixture(scope="module", params=[dict(), dict(kernels=False, tp=2)], ids=["kernels", "portable-tp2"])
def model(request):
    with nx.from_config({"model_type": "test_logit_table"}, max_batch=16, **request.param) as model:
        yield model


def frequencies(model, token, draws=2000, **options):
    completions = model.generate([[token]] * draws, max_new_tokens=1, seed=0, **options)
    return np.bincount([completion.tokens[0] for completion in completions], minlength=VOCABULARY) / draws


def warped(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = torch.tensor(logits)[None] / temperature
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = transformers.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores
    return transformers.MinPLogitsWarper(min_p)(None, scores)[0].softmax(-1).numpy()


def assert_drawn_from(found, expected, draws=2000):
    assert not found[expected == 0].any()
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / draws) + 2 / draws).all()


def test_top_p_keeps_the_token_that_crosses_it(model):
    assert_drawn_from(frequencies(model, 0, top_p=0.8), np.pad([0, 2 / 9, 7 / 9], (0, VOCABULARY - 3)))


def test_temperature_applies_once(model):
    assert_drawn_from(frequencies(model, 1, temperature=0.5), np.pad([0.1, 0.9], (0, VOCABULARY - 2)))


@pytest.mark.parametrize("options", [dict(top_k=0), dict(temperature=1.5, top_k=150, top_p=0.9, min_p=0.03)])
def test_frequencies_follow_transformers(model, options):
    assert_drawn_from(frequencies(model, 7, **options), warped(LOGITS[7], **options))


@pytest.mark.parametrize(
    "options",
    [dict(top_k=1, top_p=0.8, temperature=0.01), dict(top_p=0), dict(min_p=1), dict(temperature=1e-45)],
)
def test_extreme_settings_give_the_best_token(model, options):
    assert frequencies(model, 7, draws=16, **options)[LOGITS[7].argmax()] == 1


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "portable"])
def choose(request):
    return nx.jit(
        lambda logits, *randomness: sampler.choose(
            logits, nx.zeros(logits.shape, "uint8"), nx.ones(len(logits)), *randomness
        ),
        kernels=request.param,
    )


@settings(max_examples=40)
@given(
    row=st.integers(3, VOCABULARY - 1),
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
    top_k=st.integers(0, VOCABULARY),
    top_p=st.sampled_from([0.1, 0.5, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.01, 0.3]),
)
def test_exactly_the_tokens_that_transformers_keeps_can_be_drawn(
    choose, row, temperature, top_k, top_p, min_p
):
    """Row n's draws favour token n so much that it wins unless it is filtered out."""
    tokens, side = np.arange(VOCABULARY), sampler.block_size(VOCABULARY)
    waits = np.ones((VOCABULARY, 2, side), np.float32)
    waits[tokens, 0, tokens // side] = waits[tokens, 1, tokens % side] = 1e-30
    options = np.tile([temperature, top_k, top_p, min_p], (VOCABULARY, 1))
    drawn = choose(np.tile(LOGITS[row], (VOCABULARY, 1)), options, waits)
    np.testing.assert_array_equal(drawn == tokens, warped(LOGITS[row], temperature, top_k, top_p, min_p) > 0)


@pytest.mark.parametrize("penalty", [0.7, 3.0])
def test_the_repetition_penalty_equals_that_of_transformers(model, penalty):
    tokens, processor = [int(LOGITS[9].argmax()), 9], transformers.RepetitionPenaltyLogitsProcessor(penalty)
    found = model.generate(tokens, max_new_tokens=40, repetition_penalty=penalty).tokens
    for _ in range(40):
        tokens.append(int(processor(torch.tensor([tokens]), torch.tensor(LOGITS[tokens[-1]])[None]).argmax()))
    assert found == tokens[2:]


def test_seeds(model):
    def draw(prompts, **options):
        return model.generate(prompts, max_new_tokens=12, temperature=3, **options)

    assert draw([2]) != draw([2])
    first, second = draw([[2], [2]], seed=5)
    assert draw([2], seed=5) == first != second
    assert draw([[8, 9], [2]], seed=[4, 5])[1] == first


@pytest.mark.parametrize("count", [0, 1, 7, 60, 101, 500])
def test_the_likeliest_tokens_come_in_order_and_ties_by_id(count):
    logits = np.random.default_rng(0).integers(-20, 20, 101).astype(np.float32)
    logits[:30] = -np.inf
    assert sampler.likeliest(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()
