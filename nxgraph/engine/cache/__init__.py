"""The KV-cache manager, which decides what each page holds."""
