"""The matrix of families, on the CPU kernels. To run one family: pytest tests/models -m matrix -k gemma2"""

import harness
import numpy as np
import pytest
import tiny
import torch
from families import CONFIGS, first

pytestmark = [pytest.mark.matrix, pytest.mark.parametrize("family", CONFIGS)]


@pytest.mark.parametrize("tp", harness.DEGREES)
def test_ragged_batches_match_transformers_across_buckets(saved, family, tp):
    folder, reference = saved(family)
    with harness.load(folder, tp=tp, buckets=[16], max_length=32) as model:
        harness.assert_matches(model, reference)


@pytest.mark.parametrize(("tp", "kernels"), [(1, True), (2, True), (3, False)])
def test_int8_errs_no_more_than_rounding_transformers_weights_does(saved, family, tp, kernels):
    (folder, reference), prompts = saved(family), [tiny.prompt(16, seed) for seed in range(8)]
    exact = np.concatenate([tiny.logits(reference, prompt) for prompt in prompts])

    def error(logits):  # The median, as rounding may send a token to another expert.
        return np.median(
            np.linalg.norm(np.concatenate(logits) - exact, axis=1) / np.linalg.norm(exact, axis=1)
        )

    with harness.load(folder, quantize="int8", tp=tp, kernels=kernels) as model:
        ours, coarse = error(model.logits(prompts)), harness.rounded(reference, 127)
    assert 1e-3 < ours < 1.5 * error([tiny.logits(coarse, prompt) for prompt in prompts])
    assert ours < 0.05 or family not in first.CONFIGS


def test_transformers_drives_it_on_both_paths(saved, family):
    (folder, reference), prompt = saved(family), [20, 31, 42, 53]
    with harness.load(folder) as model:
        lm, ids = model.as_transformers(), torch.tensor([prompt])
        for options in ({}, dict(output_scores=True)):
            output = lm.generate(ids, max_new_tokens=3, return_dict_in_generate=True, **options)
            assert output.sequences[0, 4:].tolist() == tiny.greedy(reference, prompt, 3)
