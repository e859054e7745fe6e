"""The matrix of families, on the CPU kernels. To run one family: pytest tests/models -m matrix -k gemma2"""

import harness
import numpy as np
import pytest
import tiny
import torch
from families import CONFIGS

pytestmark = [pytest.mark.matrix, pytest.mark.parametrize("family", CONFIGS)]


@pytest.mark.parametrize("tp", harness.DEGREES)
def test_ragged_batches_match_transformers_across_buckets(saved, family, tp):
    folder, reference = saved(family)
    with harness.load(folder, tp=tp, buckets=[16], max_length=32) as model:
        harness.assert_matches(model, reference)


@pytest.mark.parametrize(("tp", "kernels"), [(1, True), (2, True), (3, False)])
def test_int8_stays_close_to_the_unquantised_model(saved, family, tp, kernels):
    (folder, reference), prompt = saved(family), tiny.prompt(16)
    with harness.load(folder, quantize="int8", tp=tp, kernels=kernels) as model:
        ours, theirs = model.logits(prompt), tiny.logits(reference, prompt)
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    # Each matrix is off by about 0.5%. The median, as rounding may send a token to another expert.
    assert 1e-3 < np.median(errors) < 0.05


def test_transformers_drives_it_on_both_paths(saved, family):
    (folder, reference), prompt = saved(family), [20, 31, 42, 53]
    with harness.load(folder) as model:
        lm, ids = model.as_transformers(), torch.tensor([prompt])
        for options in ({}, dict(output_scores=True)):
            output = lm.generate(ids, max_new_tokens=3, return_dict_in_generate=True, **options)
            assert output.sequences[0, 4:].tolist() == tiny.greedy(reference, prompt, 3)
