"""Layers that depend on a sequence's earlier tokens through state other than keys and values."""
