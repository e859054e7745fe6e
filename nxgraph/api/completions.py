"""The results of generating for a batch."""

from typing import TypeVar

T = TypeVar("T")


class Completions(list[T]):
    """A list with a `Completion` for each prompt, or its error, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        from nxgraph.display.completions import html

        return html(self)
