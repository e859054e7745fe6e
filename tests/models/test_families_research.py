"""Every family's edits, embeddings, logit lens and attention weights, against transformers."""

import harness
import hooks
import matrix
import numpy as np
import pytest
import tiny
import torch
from families import CONFIGS

import nxgraph as nx

PROMPT = tiny.prompt(19)


@matrix.parametrize([("gpt_oss", 1), ("bloom", 2), ("qwen3_5_text", 1)], family=CONFIGS, tp=[1, 2])
def test_a_family_is_steered_patched_and_read_as_transformers_is(saved, family, tp):
    folder, reference = saved(family)
    with harness.load(folder, tp=tp) as model:
        taps = model.taps(PROMPT)
        names = model.tap_names
        steer = {name: 0.3 * hooks.noise(taps[name].shape[1], n) for n, name in enumerate(names)}
        edits = dict(steer=steer, patch={name: taps[name][::-1].copy() for name in names[1:3]})
        completion = model.generate(PROMPT, max_new_tokens=4, prompt_logprobs=0, logprobs=0, **edits)
        tokens = PROMPT + completion.tokens
        expected = harness.log_softmax(hooks.logits(reference, tokens[:-1], **edits))
        harness.assert_close(
            completion.prompt_logprobs + completion.logprobs, expected[range(len(tokens) - 1), tokens[1:]]
        )
        harness.assert_close(model.head(taps[names[-1]], norm=True), taps["logits"])

        embeddings = taps[names[0]] * 0.9
        if getattr(reference.config.get_text_config(), "hidden_size_per_layer_input", 0):
            with pytest.raises(nx.Error, match="nothing else may read the token ids"):
                model.logits(embeddings)
        else:
            with torch.no_grad():
                theirs = reference(inputs_embeds=torch.tensor(embeddings[None]), use_cache=False)
            harness.assert_close(model.logits(embeddings), theirs.logits[0].numpy())

        with torch.no_grad():
            theirs = reference(torch.tensor([PROMPT]), output_attentions=True, use_cache=False)
        weights = [x[0].numpy() for x in getattr(theirs, "attentions", None) or () if x is not None]
        if weights:
            np.testing.assert_allclose(
                *(np.concatenate(x) for x in (model.attention(PROMPT), weights)), atol=1e-5
            )
        else:
            with pytest.raises(nx.Error, match="no attention layers"):
                model.attention(PROMPT)
