"""The one exception that users catch."""


class Error(Exception):
    """A mistake in the caller's input, or a missing part. The message names the cause."""
