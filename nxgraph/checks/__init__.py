"""`nx.check`: a model against torch layer by layer, cached against uncached, and sharded against whole."""
