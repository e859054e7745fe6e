"""Steering and patching. The values are one more input of a program, so only the taps' names choose it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.graph.dtypes import Array, float32
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.taps import PARTIAL, REST
from nxgraph.graph.tensor import Tensor
from nxgraph.ops import collectives
from nxgraph.ops.broadcasting import broadcast_to
from nxgraph.ops.elementwise import where
from nxgraph.programs.taps import Tap

_NOTHING = -0.0  # Adding this changes no bit of any number, as adding 0.0 would of -0.0.


@dataclasses.dataclass(eq=False)
class Edits:
    """One request's float32 values for each tap, by token. A tap with both is patched and then steered."""

    steer: Mapping[str, Array]  # one token's, which is added at every token
    patch: Mapping[str, Array]  # the first `length` tokens'
    length: int
    lines: dict[EditLayout, Array] = dataclasses.field(default_factory=dict)  # its packed steering


class Span(NamedTuple):
    """`size` of a program's tokens from `offset` on, whose first is at `position` in its sequence."""

    edits: Edits
    offset: int
    position: int
    size: int


def picked(spans: Iterable[Span], indices: Sequence[int]) -> list[Span]:
    """The spans of a program that has only these of the tokens."""
    return [
        Span(edits, n, position + index - offset, 1)
        for edits, offset, position, count in spans
        for n, index in enumerate(indices)
        if offset <= index < offset + count
    ]


class Edited(NamedTuple):
    """The taps that a program can edit."""

    steered: tuple[str, ...] = ()
    patched: tuple[str, ...] = ()

    @staticmethod
    def by(spans: Iterable[Span]) -> Edited:
        steered, patched = set[str](), set[str]()
        for edits, _, position, _ in spans:
            steered.update(edits.steer)
            patched.update(edits.patch if position < edits.length else ())
        return Edited(tuple(sorted(steered)), tuple(sorted(patched)))

    def __bool__(self) -> bool:
        return bool(self.steered or self.patched)

    def within(self, taps: Mapping[str, Tap], *, in_head: bool) -> Edited:
        return Edited(*(tuple(name for name in names if taps[name].in_head == in_head) for names in self))


UNEDITED = Edited()


class EditLayout:
    """Where each value lies in a table with a line for each token. A patch also has a flag there."""

    def __init__(self, taps: Mapping[str, Tap], edited: Edited, tokens: int, keys: int) -> None:
        self._taps, self._keys, self._width = taps, keys, 0
        self._steered = {name: self._field(name) for name in edited.steered}
        self._patched = {name: self._field(name) for name in edited.patched}
        self._flags = {name: self._width + n for n, name in enumerate(edited.patched)}
        self.spec = Spec((tokens, self._width + len(self._flags)), float32)

    def _field(self, name: str) -> slice:
        tap = self._taps[name]
        size = tap.entries * (self._keys if tap.has_keys else 1)
        self._width += size
        return slice(self._width - size, self._width)

    def _steering(self, edits: Edits) -> Array:
        line = np.full(self.spec.shape[1], _NOTHING, float32)
        for name, values in edits.steer.items():
            if field := self._steered.get(name):
                line[field].reshape(values.shape[1], -1)[:] = values[0]
        return line

    def pack(self, spans: Iterable[Span], real: int | None = None) -> Array:
        """The lines from `real` on are padding that repeats the last token, and so its edits."""
        table = np.full(self.spec.shape, _NOTHING, float32)
        for edits, offset, position, count in spans:
            lines = table[offset : offset + count]
            if self not in edits.lines:
                edits.lines[self] = self._steering(edits)
            lines[:] = edits.lines[self]
            for name, values in edits.patch.items() if position < edits.length else ():
                if field := self._patched.get(name):
                    own = values[position : position + count, :, : self._keys or None]
                    lines[: len(own), field].reshape(*own.shape[:2], -1)[..., : own.shape[2]] = own
                    lines[: len(own), self._flags[name]] = 1
        if real:
            table[real:] = table[real - 1]
        return table

    def apply(self, table: Tensor, mark: Node, x: Tensor) -> Tensor:
        """Edit each device's `x`, which is the operand of a tap's `mark`."""
        name, term, sharding = (mark.attrs[key] for key in ("name", "term", "sharding"))

        def local(rows: Tensor) -> Tensor:
            return collectives.resharded(self._taps[name].in_step(rows, self._keys), sharding).local

        def values(field: slice) -> Tensor:
            """The terms of a partial sum must hold the value once between them."""
            own = local(table[:, field]).astype(x.dtype)
            return where(collectives.rank() == 0, own, _NOTHING) if term == PARTIAL else own

        if field := self._patched.get(name):
            flags = broadcast_to(table[:, self._flags[name], None], table[:, field].shape)
            x = where(local(flags) > 0, 0 if term == REST else values(field), x)
        if term != REST and (field := self._steered.get(name)):
            x = x + values(field)
        return x
