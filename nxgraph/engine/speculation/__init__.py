"""Speculative decoding. A draft token is kept only if the model chooses it too, so results never change."""
