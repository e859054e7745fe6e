"""Finds, reads and writes checkpoints. Loading shards one tensor at a time."""
