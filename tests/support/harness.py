"""Holding a tiny model to transformers."""

import copy

import numpy as np
import tiny
import torch
from families import CONFIGS

import nxgraph as nx
from nxgraph.checks import torch_module

# Logits reach 10 and differ from transformers' by 5e-6. The wrong GELU moves them by 1e-3.
TOLERANCE = 5e-5
VOCABULARY = 101
DEGREES = (1, 2, 3, 8)


def config(family, **changes):
    """A fresh copy, as transformers edits the dicts that it is given."""
    no_special_tokens = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None)
    return copy.deepcopy({"model_type": family} | no_special_tokens | CONFIGS[family] | changes)


def save(folder, family, **changes):
    """Save a tiny checkpoint, and return transformers' model of it."""
    return tiny.save(folder, **config(family, **changes))


def load(folder, **options):
    return nx.load(folder, **{"max_length": 64} | options)


def record_batches(model):
    """A list that gets every batch that the model runs from now on."""
    batches = []
    model.engine.core.on_step = batches.append
    return batches


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE, rtol=0, equal_nan=False)


def log_softmax(logits):
    return torch.as_tensor(logits).log_softmax(-1).numpy()


def decode(model, prompts, count):
    """For each prompt of one batch: its greedy tokens, and all the log-probabilities of each cached step."""
    completions = model.generate(prompts, max_new_tokens=count, temperature=0, logprobs=VOCABULARY)
    assert [len(completion.tokens) for completion in completions] == [count] * len(prompts)
    return [
        (c.tokens, np.array([[step[n] for n in range(VOCABULARY)] for step in c.top_logprobs]))
        for c in completions
    ]


def assert_logits(model, reference, prompts):
    for prompt, logits in zip(prompts, model.logits(prompts), strict=True):
        assert_close(logits, tiny.logits(reference, prompt))


def assert_decodes_as(model, reference, prompts, count):
    for prompt, (tokens, logprobs) in zip(prompts, decode(model, prompts, count), strict=True):
        expected = tiny.logits(reference, prompt + tokens[:-1])[len(prompt) - 1 :]
        assert_close(logprobs, log_softmax(expected))
        assert tokens == expected.argmax(-1).tolist()


def assert_matches(model, reference, lengths=(3, 13), count=8):
    """A ragged batch: its logits at every position, then cached decoding past a window and a page."""
    prompts = [tiny.prompt(length) for length in lengths]
    assert_logits(model, reference, prompts)
    assert_decodes_as(model, reference, prompts, count)


def assert_taps(model, reference, prompt):
    """The embedding, each layer and its halves are tapped, and equal transformers' modules of those names."""
    taps = model.taps(prompt)
    theirs = torch_module.run(reference, prompt, list(taps))
    assert set(theirs) == set(taps), "a tap is named after no module that transformers runs"
    for name, tapped in taps.items():
        expected = theirs[name].reshape(tapped.shape)
        bound = TOLERANCE * max(1, np.abs(expected).max() / 10)
        np.testing.assert_allclose(tapped, expected, atol=bound, rtol=0, equal_nan=False, err_msg=name)
    layers = [name for name in taps if name.rpartition(".")[2].isdigit()]
    assert len(layers) == reference.config.get_text_config().num_hidden_layers
    assert all(any(name.startswith(f"{layer}.") for name in taps) for layer in layers)
    assert any(
        reference.get_submodule(name) is reference.get_input_embeddings()
        for name in theirs
        if name != "logits"
    )


def rounded(reference, largest):
    """transformers' model, with each row of a matrix rounded to integers up to `largest`."""
    model = copy.deepcopy(reference)
    for x in model.parameters():
        if x.ndim > 1 and x.numel():
            step = x.data.abs().amax(-1, keepdim=True) / largest
            x.data = (x.data / step).round() * step
    return model
