"""The matrix of families, on the portable path."""

import harness
import pytest
from families import CONFIGS


@pytest.mark.matrix
@pytest.mark.parametrize("tp", harness.DEGREES)
@pytest.mark.parametrize("family", CONFIGS)
def test_ragged_batches_match_transformers(saved, family, tp):
    folder, reference = saved(family)
    with harness.load(
        folder, tp=tp, kernels=False, buckets=[16] if tp == 1 else None, max_length=32
    ) as model:
        harness.assert_matches(model, reference)
