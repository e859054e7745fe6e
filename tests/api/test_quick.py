"""One pass over everything that leans on jaxlib. It needs no torch, so it runs in any environment."""

import numpy as np
import pytest
from folders import CONFIG, IDS

import nxgraph as nx


def test_jit_equals_numpy():
    x, w = np.random.default_rng(0).standard_normal((2, 5, 5), np.float32)
    f = nx.jit(lambda x, w: nx.tanh(x @ w))
    np.testing.assert_allclose(f(x, w), np.tanh(x @ w), atol=1e-5)
    assert "tanh" in f.lower(x, w).text()


@pytest.fixture(scope="module")
def tuned():
    with nx.from_config(CONFIG) as model:
        return model.generate(IDS, max_new_tokens=20).tokens, model.logits(IDS)


@pytest.mark.parametrize(("tp", "kernels"), [(1, False), (2, True), (3, False)])
def test_every_path_agrees(tuned, tp, kernels):
    with nx.from_config(CONFIG, tp=tp, kernels=kernels) as model:
        assert model.generate(IDS, max_new_tokens=20).tokens == tuned[0]
        np.testing.assert_allclose(model.logits(IDS), tuned[1], atol=1e-4)


def test_a_real_model_generates():
    with nx.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        assert model.generate("The capital of France is", max_new_tokens=1, temperature=0).text == " Paris"
