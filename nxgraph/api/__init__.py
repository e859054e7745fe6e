"""What users call: `nx.load`, `Model`, `Generation` and `nx.jit`."""
