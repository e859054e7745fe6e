"""The numpy-like operations and the collectives."""
