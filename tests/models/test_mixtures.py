"""The families with experts, in each layout of their checkpoints."""

import os
import resource

import harness
import pytest
import tiny
from safetensors import safe_open

import nxgraph as nx

# A tensor that only the published checkpoints have.
PUBLISHED = {
    "glm4_moe": "mlp.experts.0.up_proj.weight",
    "granitemoe": "block_sparse_moe.input_linear.weight",
    "lfm2_moe": "feed_forward.experts.0.w3.weight",
    "minimax_m2": "block_sparse_moe.e_score_correction_bias",
    "mixtral": "block_sparse_moe.experts.0.w3.weight",
    "qwen3_moe": "mlp.experts.0.up_proj.weight",
}


@pytest.mark.parametrize("family", PUBLISHED)
def test_both_layouts_match_transformers_in_both_splits(tmp_path, family):
    reference, prompt = harness.save(tmp_path / "published", family), tiny.prompt(13)
    reference.save_pretrained(tmp_path / "stacked", save_original_format=False)
    parallel = list(PUBLISHED).index(family) % 2 == 0
    for layout in ("published", "stacked"):
        with safe_open(tmp_path / layout / "model.safetensors", "numpy") as tensors:
            assert (f"model.layers.1.{PUBLISHED[family]}" in set(tensors.keys())) == (layout == "published")
        with harness.load(
            tmp_path / layout, tp=2, expert_parallel=parallel == (layout == "stacked")
        ) as model:
            harness.assert_close(model.logits(prompt), tiny.logits(reference, prompt))


@pytest.mark.parametrize(
    ("parallel", "shape"), [(None, (7, 10, 60)), (False, (7, 10, 60)), (True, (4, 19, 60))]
)
def test_the_load_option_chooses_the_split(parallel, shape):
    with nx.from_config(harness.config("qwen3_moe"), tp=2, expert_parallel=parallel) as model:
        assert shape in [spec.shape for spec in model.engine.core.runner.programs.model.weights.values()]


@pytest.mark.parametrize(
    "family",
    [pytest.param(f, marks=() if f == "gpt_oss" else pytest.mark.matrix) for f in [*PUBLISHED, "gpt_oss"]],
)
def test_random_weights_have_a_layout_that_transformers_loads(family):
    assert nx.check(harness.config(family), tp=1).ok


def test_a_layer_may_have_more_experts_than_the_process_may_open_files(tmp_path):
    sizes = dict(num_experts=80, moe_intermediate_size=280, num_hidden_layers=1)  # large enough to be mapped
    reference, prompt = harness.save(tmp_path, "qwen3_moe", **sizes), tiny.prompt(5)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40, limits[1]))
    try:
        model = harness.load(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with model:
        harness.assert_close(model.logits(prompt), tiny.logits(reference, prompt))
