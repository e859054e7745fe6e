"""Prefix reuse, forks and drafts on a model with recurrent state, which resumes only from snapshots."""

import harness
import numpy as np
import pytest
import tiny
import torch

import nxgraph as nx

PATHS = [True, pytest.param(False, marks=pytest.mark.matrix)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, harness.save(folder, "qwen3_5_text", max_position_embeddings=2048)


def computed(model, reference, prompt, count=2):
    """Decode, compare with transformers, and return the answer and how much of the prompt was computed."""
    batches = harness.record_batches(model)
    ((tokens, logprobs),) = harness.decode(model, [prompt], count)
    expected = tiny.logits(reference, prompt + tokens[:-1])[len(prompt) - 1 :]
    harness.assert_close(logprobs, harness.log_softmax(expected))
    return tokens, len(prompt) - batches[0].chunks[0].start


@pytest.mark.parametrize("kernels", PATHS)
def test_a_second_turn_computes_little_of_the_first(saved, kernels):
    (folder, reference), first, more = saved, tiny.prompt(130), tiny.prompt(10)
    with nx.load(folder, kernels=kernels) as model:
        answer, cost = computed(model, reference, first, 40)
        assert cost == 130
        assert computed(model, reference, first + answer + more)[1] == 180 - 160
        # A template may drop the end of the first prompt, and the reasoning that followed it.
        assert computed(model, reference, first[:-4] + answer[20:] + more)[1] == 156 - 112


@pytest.mark.parametrize("kernels", PATHS)
def test_a_shared_system_prompt_is_computed_twice_and_then_no_more(saved, kernels):
    (folder, reference), system = saved, tiny.prompt(100)
    with nx.load(folder, kernels=kernels) as model:
        costs = [computed(model, reference, system + tiny.prompt(60, seed))[1] for seed in range(4)]
    assert costs == [160, 160, 64, 64]


def test_a_long_text_leaves_few_snapshots(saved):
    with nx.load(saved[0]) as model:
        model.generate(tiny.prompt(1500), max_new_tokens=100)
        (states,) = [usage for usage in model.cache_usage() if usage.is_recurrent]
    assert (states.held, states.idle) == (0, 2)


def test_without_prefix_reuse_a_sequence_uses_one_slot(saved):
    with nx.load(saved[0], prefix_reuse=False) as model:
        slots = set()
        model.engine.core.on_step = lambda batch: slots.update(batch.chunks[0].states.values())
        model.generate(tiny.prompt(600), max_new_tokens=40)
    assert len(slots) == 1


def test_beams_fork_the_state_and_compute_one_token_each(saved):
    (folder, reference), ids = saved, torch.tensor([tiny.prompt(21)])
    settings = dict(num_beams=3, num_return_sequences=3, max_new_tokens=14, do_sample=False)
    with nx.load(folder) as model:
        batches = harness.record_batches(model)
        found = model.as_transformers().generate(ids, **settings)
    np.testing.assert_array_equal(found, reference.generate(ids, **settings))
    assert {len(chunk.token_ids) for batch in batches[1:] for chunk in batch.chunks} == {1}


@pytest.mark.parametrize("draft", ["lookup", "model"])
@pytest.mark.parametrize("kernels", PATHS)
def test_rejected_drafts_leave_no_trace_in_the_state(saved, tmp_path, kernels, draft):
    (folder, reference), prompt = saved, tiny.prompt(6) * 5 + tiny.prompt(6)[:4]
    harness.save(tmp_path, "qwen3_5_text", rms_norm_eps=0.1)
    with harness.load(folder, kernels=kernels, draft=tmp_path if draft == "model" else draft) as model:
        batches = harness.record_batches(model)
        harness.assert_decodes_as(
            model, reference, [prompt + tiny.greedy(reference, prompt, 3) + prompt[-8:]], 16
        )
    assert any(len(batch.rows) > len(batch.chunks) for batch in batches)
