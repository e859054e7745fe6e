"""Penalties, `logit_bias`, stop tokens and a user's logits processor."""

import math
import sys
import threading
from collections import Counter

import matrix
import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph.api import logits_processors, settings

PROMPT = [1, 2, 3, 1, 2]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("controls")
    return folder, tiny.save(folder, **tiny.LLAMA)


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


def by_the_formula(reference, logit_bias=None, repetition_penalty=1, frequency_penalty=0, presence_penalty=0):
    """Greedy tokens under OpenAI's formula, in vLLM's order."""
    new = []
    for _ in range(30):
        logits = tiny.logits(reference, PROMPT + new)[-1]
        for token, bias in (logit_bias or {}).items():
            logits[int(token)] += bias
        for token in set(PROMPT + new):
            logits[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
        for token, count in Counter(new).items():
            logits[token] -= count * frequency_penalty + presence_penalty
        new.append(int(logits.argmax()))
    return new


def test_penalties_and_biases_follow_the_formula_in_one_batch(saved, model, greedy):
    cases = [
        {},
        dict(frequency_penalty=0.7),
        dict(presence_penalty=-1.5),
        dict(logit_bias={greedy[0]: -math.inf, "7": 2.5}),
        dict(logit_bias={1: 6, 2: 5}, repetition_penalty=1.6, frequency_penalty=0.3, presence_penalty=0.5),
    ]
    lists = {name: [case.get(name) for case in cases] for name in cases[-1]}
    found = [each.tokens for each in model.generate([PROMPT] * len(cases), max_new_tokens=30, **lists)]
    assert found == [by_the_formula(saved[1], **case) for case in cases]
    assert len(set(map(tuple, found))) == len(cases)


def test_logprobs_are_the_models_own(saved, model):
    completion = model.generate(PROMPT, logit_bias={9: 100}, logprobs=0, max_new_tokens=1)
    logits = tiny.logits(saved[1], PROMPT)[-1]
    assert completion.tokens == [9]
    assert completion.logprobs == pytest.approx([logits[9] - np.log(np.exp(logits).sum())], abs=1e-4)


def test_stop_tokens_and_ignore_eos(model, greedy):
    eos, stop = greedy[1], greedy[2]
    assert greedy.index(eos) == 1 and greedy.index(stop) == 2
    model.generation_config["eos_token_id"] = eos
    found = model.generate(
        [PROMPT] * 4,
        max_new_tokens=12,
        ignore_eos=[False, True, True, None],
        stop_token_ids=[[stop], [stop], None, [greedy[0]]],
    )
    assert [each.tokens for each in found] == [greedy[:2], greedy[:3], greedy, greedy[:1]]
    assert [each.finish_reason for each in found] == ["stop", "stop", "length", "stop"]
    both = model.generate([PROMPT] * 2, stop_token_ids=np.array([stop, greedy[0]]))
    assert [each.tokens for each in both] == [greedy[:1]] * 2


@pytest.mark.parametrize("least", [3, 6])
def test_min_new_tokens_holds_back_stop_tokens_and_an_ignored_eos(model, least):
    model.generation_config["eos_token_id"] = 8
    options = dict(min_new_tokens=least, max_new_tokens=6, ignore_eos=True)
    for token, more in ((8, {}), (9, dict(stop_token_ids=[9]))):
        tokens = model.generate(PROMPT, logit_bias={token: 100}, **options, **more).tokens
        assert token not in tokens[:least] and set(tokens[least:]) == ({token} if least < 6 else set())


def test_neutral_values_stay_in_the_graph():
    given = dict(frequency_penalty=0, presence_penalty=0.0, logit_bias={3: 0}, stop_token_ids=[4])
    given |= dict(ignore_eos=True, min_new_tokens=9, max_new_tokens=9, regex="a")
    assert settings.for_prompts([given], {"eos_token_id": 2}, [9])[0].processors == ()


@matrix.parametrize(["lookup", "model"], how=["lookup", "model", "self", "preempted", "portable"])
def test_a_processor_is_called_once_for_each_token(saved, model, how):
    def run(model):
        calls = [[], [], []]

        def recorder(seen):
            def process(tokens, logits):
                seen.append(list(tokens))
                tokens.clear()
                logits[len(seen) // 9] += 6
                return logits

            return process

        options = dict(temperature=[0, 0.5, 1], top_p=0.9, seed=3, frequency_penalty=-0.1, max_new_tokens=40)
        found = model.generate([PROMPT] * 3, logits_processor=list(map(recorder, calls)), **options)
        assert calls == [[PROMPT + each.tokens[:n] for n in range(40)] for each in found]
        return [each.tokens for each in found]

    options = dict(
        lookup=dict(draft="lookup"),
        model=dict(draft=saved[0]),
        self=dict(draft="self"),
        preempted=dict(max_length=64, kv_tokens=64),
        portable=dict(kernels=False, tp=2),
    )
    with nx.load(saved[0], **options[how]) as other:
        assert run(other) == run(model)


def test_processors_see_no_ids_of_a_prompt_of_embeddings(saved, model):
    seen = []
    embeddings = saved[1].get_input_embeddings().weight.detach().numpy()[PROMPT]
    options = dict(logits_processor=lambda tokens, logits: seen.append(tokens) or logits, max_new_tokens=30)
    tokens = model.generate(embeddings, frequency_penalty=0.7, **options).tokens
    assert tokens == by_the_formula(saved[1], frequency_penalty=0.7)
    assert seen == [tokens[:n] for n in range(30)]


def test_a_processor_may_keep_its_array_and_return_infinity(model):
    kept = np.zeros(model.vocab_size, np.float32)
    kept[5] = np.inf
    options = dict(logits_processor=lambda tokens, logits: kept, frequency_penalty=1, max_new_tokens=3)
    assert model.generate(PROMPT, temperature=1, **options).tokens == [5, 5, 5]
    assert kept[5] == np.inf and not kept[6:].any()


FAULTS = {
    "raised ZeroDivisionError": lambda tokens, logits: 1 / 0,
    "raised SystemExit": lambda tokens, logits: sys.exit(),
    "shape (101,), not None": lambda tokens, logits: None,
    "not float32 of shape (1, 101)": lambda tokens, logits: logits[None],
    "returned NaN": lambda tokens, logits: np.where(np.arange(101) == 50, np.nan, logits),
    "allow no token": lambda tokens, logits: logits - np.inf,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_processor_fails_only_its_own_request(model, greedy, message):
    options = dict(logits_processor=[FAULTS[message], None], max_new_tokens=12, return_errors=True)
    failed, other = model.generate([PROMPT] * 2, **options)
    assert isinstance(failed, nx.Error) and message in str(failed)
    assert other.tokens == greedy


@pytest.mark.parametrize("use", ["generate", "logits", "cache_usage", "close", "result", "iterate"])
def test_a_processor_that_uses_its_own_model_gets_an_error(model, greedy, use):
    submitted, pending = threading.Event(), []
    uses = dict(
        generate=lambda: model.generate(PROMPT),
        logits=lambda: model.logits(PROMPT),
        cache_usage=model.cache_usage,
        close=model.close,
        result=lambda: pending[0].result(),
        iterate=lambda: list(pending[0].deltas()),
    )
    faulty = model.submit(PROMPT, logits_processor=lambda *_: submitted.wait() and uses[use]())
    pending.append(model.submit(PROMPT, max_new_tokens=12))
    submitted.set()
    with pytest.raises(nx.Error, match="cannot be used from its own logits_processor"):
        faulty.result()
    assert pending[0].result().tokens == greedy


@pytest.mark.filterwarnings("error")
def test_a_request_that_bans_every_token_leaves_the_draft_model_working(saved):
    with nx.load(saved[0], draft=saved[0]) as model:
        model.generation_config["no_repeat_ngram_size"] = 1
        with pytest.raises(nx.Error, match="allow no token"):
            model.generate(PROMPT, logit_bias=dict.fromkeys(range(7, 101), -math.inf))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dict(frequency_penalty=2.5), "frequency_penalty must be a number from -2 to 2"),
        (dict(presence_penalty=math.nan), "presence_penalty must be"),
        (dict(logit_bias={101: 1}), "an id in logit_bias must be a whole number from 0 to 100"),
        (dict(logit_bias={"-1": 1}), "an id in logit_bias"),
        (dict(logit_bias={1: 1, "1": 2}), "the id 1 twice"),
        (dict(logit_bias={1: math.inf}), r"logit_bias\[1\] must be"),
        (dict(logit_bias="1"), "must be a dict"),
        (dict(stop_token_ids=[101]), "an id in stop_token_ids"),
        (dict(stop_token_ids="5"), "must be a list"),
        (dict(ignore_eos="no"), "True or False"),
        (dict(logits_processor="f"), "must be a function"),
    ],
    ids=str,
)
def test_bad_values_are_refused(model, given, message):
    with pytest.raises(nx.Error, match=message):
        model.generate(PROMPT, **given)


@pytest.mark.parametrize("spread", [0, 0.1, 1, 4, 30])
@pytest.mark.parametrize("mass", [0, 1e-9, 0.5, 0.9, 0.999])
def test_top_p_keeps_what_a_full_sort_would(spread, mass):
    logits = (spread * np.random.default_rng(0).normal(size=5000)).round(1).astype(np.float32)
    logits[::7] = -np.inf
    descending = np.sort(logits)[::-1]
    totals = np.exp(descending - descending[0], dtype=np.float64).cumsum()
    expected = np.where(logits >= descending[np.searchsorted(totals, mass * totals[-1])], logits, -np.inf)
    np.testing.assert_array_equal(logits_processors._top_p(mass, None, logits), expected)
