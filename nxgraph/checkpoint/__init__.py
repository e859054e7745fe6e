"""From checkpoint files to device shards, one tensor at a time."""
