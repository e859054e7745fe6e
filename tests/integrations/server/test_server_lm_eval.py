"""lm-evaluation-harness's `local-completions` gets the library's scores."""

import datasets
import lm_eval
import numpy as np
import pytest
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

QUESTIONS = ["Which is wet?", "Café ou thé?", "One and one is"]


@pytest.fixture(params=[1, 4], ids=["one", "batched"])
def evaluate(request, server, checkpoint, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    lm = LocalCompletionsAPI(
        base_url=f"http://127.0.0.1:{server.port}/v1/completions",
        model="tiny",
        tokenizer=str(checkpoint),
        tokenizer_backend="huggingface",
        batch_size=request.param,
        max_retries=1,
    )

    def evaluate(docs, **config):
        """The task's metrics, and the responses for each document."""
        shared = dict(task="t", test_split="test", doc_to_text="question", target_delimiter="")
        shared["custom_dataset"] = lambda **_: {"test": datasets.Dataset.from_list(docs)}
        found = lm_eval.evaluate(
            lm, TaskManager(include_defaults=False).load([shared | config]), bootstrap_iters=0
        )
        return found["results"]["t"], [
            [each for (each,) in sample["resps"]] for sample in found["samples"]["t"]
        ]

    return evaluate


def ids(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def test_multiple_choice(model, evaluate):
    docs, expected = [], []
    for question in QUESTIONS:
        context = ids(model, question)
        likeliest = model.generate(context, max_new_tokens=1).text
        choices = ["Water", "Sand", likeliest if likeliest.isalpha() else "X"]
        docs.append({"question": question, "choices": choices, "answer": 2})
        for choice in choices:
            whole = context + ids(model, choice)
            is_greedy = (
                model.logits(whole)[len(context) - 1 : -1].argmax(-1).tolist() == whole[len(context) :]
            )
            expected.append((model.score(whole)[len(context) - 1 :].sum(), is_greedy))
    metrics, responses = evaluate(
        docs,
        output_type="multiple_choice",
        doc_to_choice="choices",
        doc_to_target="answer",
        metric_list=[{"metric": "acc"}],
    )
    expected = np.reshape(expected, (3, 3, 2))
    np.testing.assert_allclose(responses, expected, rtol=1e-5)
    assert expected[..., 1].any()
    assert metrics["acc,none"] == np.mean(expected[..., 0].argmax(-1) == 2)


def test_generation(model, evaluate):
    texts = [model.generate(ids(model, each), max_new_tokens=12, stop="w").text for each in QUESTIONS]
    metrics, responses = evaluate(
        [{"question": question, "answer": text} for question, text in zip(QUESTIONS, texts, strict=True)],
        output_type="generate_until",
        doc_to_target="answer",
        generation_kwargs={"until": ["w"], "max_gen_toks": 12, "do_sample": False},
        metric_list=[{"metric": "exact_match"}],
    )
    assert responses == [[text] for text in texts] and metrics["exact_match,none"] == 1
