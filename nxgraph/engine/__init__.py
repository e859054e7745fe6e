"""Continuous batching: requests, the scheduler, the KV-cache manager and speculation."""
