"""`score` with continuations, and `prompt_logprobs`."""

import signal

import chats
import harness
import matrix
import numpy as np
import pytest
import tiny

import nxgraph as nx
from nxgraph.api import continuations, scoring
from nxgraph.api.scoring import score_continuations
from nxgraph.api.text.prompts import PromptEncoder
from nxgraph.engine.request import Request

PROMPT = tiny.prompt(41)
ENDINGS = [tiny.prompt(1), tiny.prompt(7), [], tiny.prompt(20), tiny.prompt(7)]


def expected(reference, prompt, ending):
    logprobs = harness.log_softmax(tiny.logits(reference, prompt + ending[:-1]))
    return logprobs[len(prompt) - 1 :][range(len(ending)), ending]


@matrix.parametrize(
    [("llama", {}), ("qwen3_5_text", {}), ("mistral", dict(kernels=False))],
    family=["llama", "mistral", "qwen3_5_text", "mamba2", "lfm2"],
    options=[{}, dict(kernels=False), dict(tp=2), dict(prefix_reuse=False)],
)
def test_the_prompt_is_computed_once(saved, family, options):
    folder, reference = saved(family)
    with harness.load(folder, **options) as model:
        batches = harness.record_batches(model)
        scores = model.score(PROMPT, continuations=ENDINGS)
        assert sum(batch.num_tokens for batch in batches) == len(PROMPT) - 1 + sum(map(len, ENDINGS))
        assert sum(len(batch.rows) for batch in batches) == sum(map(len, ENDINGS))
        assert not any(usage.held for usage in model.cache_usage())
    for ours, ending in zip(scores, ENDINGS, strict=True):
        assert (ours.shape, ours.dtype) == ((len(ending),), np.float32)
        harness.assert_close(ours, expected(reference, PROMPT, ending))


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_many_prompts_fit_a_small_cache(saved, family):
    folder, reference = saved(family)
    prompts = [tiny.prompt(length) for length in (1, 2, 16, 17, 40, 33, 44)]
    endings = [ENDINGS[: 1 + n % 5] for n in range(len(prompts))]
    with harness.load(folder, kv_tokens=64, max_batch=2) as model:
        own, shared = (model.score(prompts, continuations=each) for each in (endings, ENDINGS))
    for n, prompt in enumerate(prompts):
        for scores, given in ((own[n], endings[n]), (shared[n], ENDINGS)):
            for ours, ending in zip(scores, given, strict=True):
                harness.assert_close(ours, expected(reference, prompt, ending))


def test_an_interrupted_batch_keeps_the_scores_of_its_finished_rounds(saved, monkeypatch):
    def run_once(*arguments):
        monkeypatch.setattr(scoring, "_run_round", lambda *_: signal.raise_signal(signal.SIGINT))
        return run_round(*arguments)

    (folder, reference), run_round = saved("llama"), scoring._run_round
    monkeypatch.setattr(scoring, "_run_round", run_once)
    with harness.load(folder, kv_tokens=64) as model, pytest.raises(KeyboardInterrupt) as caught:
        model.score([PROMPT, PROMPT], continuations=ENDINGS)
    first, second = caught.value.results
    harness.assert_close(first[1], expected(reference, PROMPT, ENDINGS[1]))
    assert second is None


def test_a_continuation_past_a_rotary_threshold_scores_as_the_joined_text(tmp_path):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 5, long_factor=[3.0] * 5, factor=2.0)
    tiny.save(tmp_path, **tiny.LLAMA, rope_parameters=rope | dict(original_max_position_embeddings=47))
    with harness.load(tmp_path) as model:
        for ours, ending in zip(model.score(PROMPT, continuations=ENDINGS), ENDINGS, strict=True):
            harness.assert_close(ours, model.score(PROMPT + ending)[len(PROMPT) - 1 :])


def test_greedy_continuations_are_marked_and_may_pass_the_limit_by_one(saved):
    folder, reference = saved("llama")
    best = tiny.greedy(reference, PROMPT, 24)
    with harness.load(folder) as model:
        (scores,) = score_continuations(model.engine, [(Request(PROMPT), [best, best[:2] + [best[2] ^ 1]])])
    assert [each.is_greedy for each in scores] == [True, False]
    harness.assert_close(scores[0].logprobs, expected(reference, PROMPT, best))


@pytest.mark.parametrize("options", [dict(draft="self"), dict(kernels=False), dict(kv_tokens=96)], ids=str)
def test_prompt_logprobs_come_with_an_answer_or_without(saved, options):
    folder, reference = saved("llama")
    logprobs = harness.log_softmax(tiny.logits(reference, PROMPT))[:-1]
    with harness.load(folder, **options) as model:
        plain = model.generate(PROMPT, max_new_tokens=20)
        completions = model.generate([PROMPT] * 3, max_new_tokens=[20, 20, 0], prompt_logprobs=2)
        assert model.generate(PROMPT[:1], max_new_tokens=1, prompt_logprobs=1).prompt_logprobs == []
    assert [each.tokens for each in completions] == [plain.tokens, plain.tokens, []]
    assert plain.prompt_logprobs is None
    for each in completions:
        harness.assert_close(each.prompt_logprobs, logprobs[range(len(logprobs)), PROMPT[1:]])
        assert [list(top) for top in each.prompt_top_logprobs] == (-logprobs).argsort()[:, :2].tolist()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("text", "is a list of strings"),
        ([], "is a list of strings"),
        ([1, 2], "continuation 0: it must be a string or a list of token ids"),
        ([[1], [101]], "continuation 1: 101 is not a token id"),
        (["text"], "continuations must be token ids"),
        ([tiny.prompt(24)], "longest continuation has 65 tokens, more than the limit of 64"),
    ],
)
def test_bad_continuations_are_refused(saved, given, message):
    with harness.load(saved("llama")[0]) as model, pytest.raises(nx.Error, match=message):
        model.score(PROMPT, continuations=given)


@pytest.mark.parametrize("kind", chats.KINDS)
def test_text_continues_the_prompt_with_no_space_added(kind):
    tokenizer = chats.make_tokenizer(kind)
    encoder = PromptEncoder(tokenizer, len(tokenizer), 99)
    texts, start = ["a", " a", "  a b", "\na", ""], encoder.encode("b")
    for text, ids in zip(texts, continuations.encode(encoder, "b", texts), strict=True):
        assert tokenizer.decode(start + ids) == tokenizer.decode(start) + text


def test_a_special_tokens_text_stays_text_after_a_chat():
    tokenizer = chats.make_tokenizer()
    encoder, special = PromptEncoder(tokenizer, len(tokenizer), 99), "<|close|>"
    (raw,), (ids,) = (
        continuations.encode(encoder, prompt, [special])
        for prompt in ("a", [{"role": "user", "content": "a"}])
    )
    assert raw == [tokenizer.convert_tokens_to_ids(special)]
    assert raw[0] not in ids and tokenizer.decode(ids) == special
