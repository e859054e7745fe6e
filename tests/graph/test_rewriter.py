"""The rewriter visits each node once."""

import nxgraph as nx
from nxgraph.graph.node import ordered


def test_a_lowering_that_looks_through_a_conversion_repeats_no_layer():
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=32, num_attention_heads=2)
    config = dict(model_type="mixtral", num_hidden_layers=3, num_key_value_heads=2, **sizes)
    with nx.from_config(config, dtype="bfloat16", max_length=64, draft=None) as model:
        module, target = model.lower().module, model.programs.platform.target
    nodes = ordered(target.rewrite(list(module.graph), 1))
    assert sum(node.attrs.get("calls", []).count("attention") for node in nodes) == 3
