"""Constrained output: from a schema, pattern or grammar to the tokens that may come next."""
