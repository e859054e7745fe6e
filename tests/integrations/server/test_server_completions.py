"""/v1/completions gives the library's results."""

import json

import numpy as np
import pytest
from chats import new_tokenizer
from serving import serving

import nxgraph as nx


def complete(server, prompt, model="tiny", **fields):
    """The response, once it is shown that the stream adds up to it."""
    create = server.client.completions.create
    whole = create(model=model, prompt=prompt, extra_body=fields)
    options = {"include_usage": True}
    *chunks, last = create(model=model, prompt=prompt, extra_body=fields, stream=True, stream_options=options)
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for n, choice in enumerate(whole.choices):
        parts = [part for chunk in chunks for part in chunk.choices if part.index == n == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs or ():
            assert [x for part in parts if part.logprobs for x in getattr(part.logprobs, name)] == values
    return whole


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(temperature=1.5, top_p=0.9, seed=1),
        dict(top_k=5, min_p=0.1, seed=2),
        dict(frequency_penalty=-2, presence_penalty=1, repetition_penalty=1.5),
        dict(logit_bias={"70": 100}, stop_token_ids=[70]),
        dict(logit_bias={"263": 100}),
        dict(logit_bias={"263": 100}, ignore_eos=True),
        dict(logit_bias={"64": 100}, stop="aaa"),
        dict(regex="[0-9]{5}"),
        dict(choices=["yes", "no"]),
        dict(grammar='start: "a" ("b" | "c")'),
        dict(json_schema={"type": "boolean"}),
    ],
)
def test_settings_apply(model, server, settings):
    expected = model.generate("Once", max_new_tokens=16, **settings)
    assert not settings or expected != model.generate("Once", max_new_tokens=16)
    response = complete(server, "Once", **settings)
    assert [(c.text, c.finish_reason) for c in response.choices] == [(expected.text, expected.finish_reason)]
    assert response.usage.completion_tokens == len(expected.tokens)
    assert response.usage.prompt_tokens == expected.prompt_tokens


def test_settings_with_other_spellings(model, server):
    settings = dict(logit_bias={model.tokenizer.eos_token_id: 100}, temperature=1)
    expected = model.generate("a", min_new_tokens=3, top_k=0, seed=2**64 - 1, **settings)
    response = complete(server, "a", min_tokens=3, top_k=-1, seed=-1, **settings)
    assert (response.choices[0].text, response.usage.completion_tokens) == (expected.text, 4)


def test_each_choice_has_the_seed_of_its_place_in_a_batch(model, server):
    prompts = ["Once", [5, 6, 7]]
    expected = model.generate([p for p in prompts for _ in range(3)], seed=7, temperature=1, max_new_tokens=9)
    response = complete(server, prompts, n=3, best_of=3, seed=7, temperature=1, max_tokens=9)
    assert [choice.text for choice in response.choices] == [each.text for each in expected]
    assert len({each.text for each in expected}) == 6
    assert response.usage.prompt_tokens == len(model.encode("Once")) + 3


def test_adapters_are_models(model, server):
    assert [each.id for each in server.client.models.list()] == ["tiny", "lora"]
    assert server.client.models.retrieve("lora").parent == "tiny"
    response = complete(server, "Once", "lora")
    assert response.model == "lora"
    assert response.choices[0].text == model.generate("Once", adapter="lora", max_new_tokens=16).text
    assert response.choices[0].text != complete(server, "Once").choices[0].text


def test_logprobs(model, server):
    expected = model.generate("Once", max_new_tokens=16, logprobs=3, temperature=2, seed=0)
    (choice,) = complete(server, "Once", logprobs=3, temperature=2, seed=0).choices
    scores = choice.logprobs
    assert (scores.tokens, scores.token_logprobs) == (expected.token_texts, expected.logprobs)
    for token, top, theirs in zip(scores.tokens, scores.top_logprobs, expected.top_logprobs, strict=True):
        assert token in top and max(top.values()) == max(theirs.values())


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("prompt", ["A 🔥 and</s> é", [40, 41, 42], [40]])
def test_echo_scores_the_prompt(model, server, prompt, max_tokens):
    text = prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt)
    expected = model.generate(prompt, max_new_tokens=max_tokens, logprobs=1, regex="[a-z]{9}")
    fields = dict(echo=True, max_tokens=max_tokens, regex="[a-z]{9}")
    assert complete(server, prompt, **fields).choices[0].text == text + expected.text
    (choice,) = complete(server, prompt, logprobs=1, **fields).choices
    scores = choice.logprobs
    assert choice.text == text + expected.text
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    np.testing.assert_allclose(
        scores.token_logprobs[1:], [*model.score(prompt), *expected.logprobs], atol=1e-5
    )
    ends = [*scores.text_offset[1:], len(choice.text)]
    pieces = [choice.text[a:b] for a, b in zip(scores.text_offset, ends, strict=True)]
    assert pieces == ["" if token == "<s>" else token for token in scores.tokens]


@pytest.mark.parametrize("kind", ["metaspace", "prepend"])
def test_offsets_allow_for_the_spaces_that_a_tokenizer_adds(checkpoint, kind):
    config = json.loads((checkpoint / "config.json").read_text()) | {"vocab_size": 400}
    with (
        nx.from_config(config, tokenizer=new_tokenizer(kind), max_length=64) as model,
        serving(model) as server,
    ):
        for prompt in ("x y z", " x y z", "x</s>y z"):
            scores = (
                complete(server, prompt, model.name, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
            )
            assert scores.text_offset[scores.tokens.index("z")] == prompt.index("z")


def test_an_impossible_token_has_a_finite_logprob(model, server, monkeypatch):
    monkeypatch.setattr("nxgraph.nn.sampler.token_logprobs", lambda _, ids: [-np.inf] * len(ids))
    text = server.http.post("/v1/completions", json=dict(prompt="a", max_tokens=1, logprobs=1)).text
    assert json.loads(text, parse_constant=pytest.fail)["choices"][0]["logprobs"]["token_logprobs"] == [-9999]


def test_usage_and_metrics_count_tokens(model):
    with serving(model) as server:
        first, second = (
            server.client.completions.create(model="tiny", prompt=[9] * 200, max_tokens=2).usage
            for _ in range(2)
        )
        assert first.prompt_tokens_details.cached_tokens == 0 < second.prompt_tokens_details.cached_tokens
        assert server.metric('tokens_total{kind="cached"}') == second.prompt_tokens_details.cached_tokens
        assert server.metric('tokens_total{kind="prompt"}') == 400
        assert server.metric('tokens_total{kind="completion"}') == 4
        assert server.metric("time_to_first_token_seconds_count") == 2
        assert server.metric('cache_pages{pool="0",state="idle"}') == model.cache_usage()[0].idle
