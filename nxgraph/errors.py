"""The exceptions that users catch."""

from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """A mistake in the caller's input, or a missing part. The message names the cause."""

    location: tuple[str, int] | None = None  # the file and line at fault, for a mistake in traced code

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of the whole traceback."""
        from nxgraph.display.tracebacks import render

        return render(self)


class BatchError(Error):
    """A prompt of a batch failed while running. `results` holds each prompt's result, or its error."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)
