"""A feature's timing: two calls whose times are compared."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import nxgraph as nx
from benchmarks import common, text
from nxgraph.api.model import Model

# The feature's call, and its baseline's.
Pair: TypeAlias = tuple[Callable[[], object], Callable[[], object]]


def _load(source: Path | dict[str, Any], **options: Any) -> Model:
    make: Any = nx.from_config if isinstance(source, dict) else nx.load
    model: Model = make(source, **{"draft": None} | options)
    model.generation_config = {}
    return model


_load_once = functools.cache(_load)


class Setup(ExitStack):
    """Gives a case its models and prompts, and closes the models afterwards."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, self.folder = name, common.checkpoint(name)

    def load(self, source: Path | dict[str, Any] | None = None, **options: Any) -> Model:
        """The checkpoint, or random weights for a config. It has no EOS, and no draft unless one is given."""
        return self.enter_context(_load(source or self.folder, **options))

    def plain(self, draft: str | None = None) -> Model:
        """The same as `load`, but shared by all cases, which saves loading and compiling it again."""
        return _load_once(self.folder, draft=draft)

    def passages(self, rows: int, length: int) -> list[list[int]]:
        return text.passages(self.name, rows, length)

    def generating(
        self, model: Model, rows: int = 1, length: int = 17, count: int = 16, **settings: Any
    ) -> Any:
        """A call that generates `count` tokens. Its prompts are already cached."""
        prompts = self.passages(rows, length)
        model.generate(prompts, max_new_tokens=1)
        return lambda: model.generate(prompts, max_new_tokens=count, **settings)

    def prefilling(self, model: Model, rows: int, length: int) -> Any:
        """A call that prefills new prompts."""
        return lambda: model.generate(self.passages(rows, length), max_new_tokens=1)


class Case(NamedTuple):
    title: str
    against: str
    prepare: Callable[[Setup], Pair]
    collect: bool = False  # Calls that make many objects would take turns paying for a full collection.
