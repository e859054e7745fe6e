"""The rewriter visits each node once."""

import nxgraph as nx


def test_a_lowering_that_looks_through_a_conversion_repeats_no_layer():
    sizes = dict(vocab_size=50, hidden_size=32, intermediate_size=32, num_attention_heads=2)
    config = dict(model_type="mixtral", num_hidden_layers=3, num_key_value_heads=2, **sizes)
    with nx.from_config(config, dtype="bfloat16", max_length=64, draft=None) as model:
        assert model.lower().text().count('"nxgraph_attention"') == 3
