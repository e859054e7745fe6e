"""The only mutable state: the KV cache, the weights on the devices, and the requests under way."""
