"""A tokenizer's output and float arrays as prompts."""

import numpy as np
import pytest
import torch
from chats import make_tokenizer

import nxgraph as nx
from nxgraph.api.text.prompts import PromptEncoder, split_batch

TEXTS = ["a longer one", "short</s>"]  # The second ends with the token that also pads it.


@pytest.mark.parametrize("tensors", [None, "np", "pt"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_tokenizers_output_loses_its_padding(tensors, side):
    tokenizer = make_tokenizer()
    expected = [tokenizer.encode(text) for text in TEXTS]
    padded = tokenizer(TEXTS, padding=True, padding_side=side, return_tensors=tensors)
    each = [tokenizer(text, return_tensors=tensors) for text in TEXTS]
    assert split_batch(padded) == split_batch(dict(padded)) == split_batch(each) == (expected, True)
    assert split_batch(each[0]) == (expected[:1], tensors is not None)  # An array always has a batch axis.
    assert PromptEncoder(tokenizer, len(tokenizer), 99).encode(each[0]) == expected[0]


@pytest.mark.parametrize(
    ("more", "cause"), [({"attention_mask": [1]}, "attention_mask"), ({"pixel_values": 0}, "text models")]
)
def test_output_that_cannot_be_read_is_refused(more, cause):
    with pytest.raises(nx.Error, match=cause):
        split_batch({"input_ids": [1, 2]} | more)


@pytest.mark.parametrize(
    "zeros",
    [np.zeros, lambda shape: np.zeros(shape, nx.bfloat16), lambda shape: torch.zeros(shape).bfloat16()],
)
def test_embeddings_stay_arrays(zeros):
    one = zeros((3, 4))
    for given, shapes, is_batch in [
        (one, [(3, 4)], False),
        (zeros((2, 3, 4)), [(3, 4)] * 2, True),
        ([one], [(3, 4)], True),
    ]:
        prompts, came_as_batch = split_batch(given)
        assert ([prompt.shape for prompt in prompts], came_as_batch) == (shapes, is_batch)
    assert split_batch([one, "text"])[0][0] is one


def test_submit_takes_a_tokenizers_batch_of_one():
    tokenizer = make_tokenizer()
    with nx.from_config({"model_type": "gpt2", "n_layer": 1, "n_embd": 24, "vocab_size": 400}) as model:
        ours = model.submit(tokenizer(TEXTS[0], return_tensors="np"), max_new_tokens=3).result()
        assert ours == model.generate(tokenizer.encode(TEXTS[0]), max_new_tokens=3)
        with pytest.raises(nx.Error, match="take one prompt"):
            model.submit(tokenizer(TEXTS))
