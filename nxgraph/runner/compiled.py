"""A model's compiled programs, each with its weights."""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from nxgraph.backends.protocol import Backend, Buffer, Executable
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.graph.recipes import Source
from nxgraph.hlo import Module
from nxgraph.programs.edits import UNEDITED, Edited
from nxgraph.runner.draft_weights import Activity
from nxgraph.runner.weights import WeightStore

_MOST_WITH_TAPS = 256  # Of the programs for taps and edits, only the newest are kept.


class MissingProgram(Exception):
    """A program for taps or edits could not be built, and the step has not run. Its cause says why."""


class Key(NamedTuple):
    shape: Hashable  # a bucket, or a tuple that starts with the kind of program
    taps: tuple[str, ...] = ()
    edited: Edited = UNEDITED

    @property
    def uses(self) -> set[tuple[int, str]]:
        """What the program does with each tap."""
        return {(kind, name) for kind, names in enumerate((self.taps, *self.edited)) for name in names}


class Program(NamedTuple):
    executable: Executable
    weights: list[Buffer]
    recipes: Mapping[Source, Spec]
    activity: Activity

    def __call__(self, *inputs: Buffer | Array) -> list[Buffer]:
        self.activity.last_run = math.inf
        try:
            return self.executable([*inputs, *self.weights])
        finally:
            self.activity.last_run = time.perf_counter()


class Compiled(dict[Key, Program]):
    def __init__(self, backend: Backend, weights: WeightStore, activity: Activity) -> None:
        self._backend, self._weights, self._activity = backend, weights, activity

    def build(self, modules: Sequence[Module], *, keep: bool = True) -> list[Program]:
        return [
            Program(run, self._weights.place(module.weights), module.weights, self._activity)
            for run, module in zip(self._backend.compile(modules, keep=keep), modules, strict=True)
        ]

    def covering(self, key: Key) -> Key:
        """The key of a compiled program that has these taps and edits and perhaps others, or else `key`.

        Otherwise a batch whose requests use different taps would compile again whenever one of them ends.
        """
        if key in self or not (wanted := key.uses):
            return key
        wider = [each for each in self if each.shape == key.shape and each.uses >= wanted]
        return min(wider, key=lambda each: len(each.uses), default=key)

    def program(self, key: Key, write: Callable[[], Module]) -> Program:
        """The program of `key`, which is written and compiled on first use."""
        if not (program := self.get(key)):
            try:
                program = self[key] = self.build([write()])[0]
            except Error as error:
                if key.uses:
                    raise MissingProgram from error
                raise
            for old in [each for each in self if each.taps or each.edited][:-_MOST_WITH_TAPS]:
                del self[old]
        return program
