"""Places a directed graph in rows, top to bottom, so that its edges pass between its boxes."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, TypeAlias

Slot: TypeAlias = tuple[int, int]  # (box, row): the box itself, or a row that its edges pass through
_GAP, _SWEEPS = 12, 4


class Layout(NamedTuple):
    rows: list[int]  # the row of each box
    centres: dict[Slot, float]
    links: list[tuple[Slot, Slot]]  # each from one row to the next
    width: float


def arrange(operands: Sequence[Sequence[int]], widths: Sequence[float]) -> Layout:
    """Place the boxes, which must be numbered in topological order."""
    rows = _rows(operands)
    links = {
        ((source, row), (user if row + 1 == rows[user] else source, row + 1)): None
        for user, sources in enumerate(operands)
        for source in sources
        for row in range(rows[source], rows[user])
    }
    slots = dict.fromkeys([*enumerate(rows), *(slot for link in links for slot in link)])
    half = {(box, row): (widths[box] if row == rows[box] else 0) / 2 + _GAP / 2 for box, row in slots}
    levels = [[slot for slot in slots if slot[1] == row] for row in range(max(rows) + 1)]
    above: dict[Slot, list[Slot]] = {slot: [] for slot in slots}
    below: dict[Slot, list[Slot]] = {slot: [] for slot in slots}
    for upper, lower in links:
        above[lower].append(upper)
        below[upper].append(lower)
    centres = dict.fromkeys(slots, 0.0)
    for _ in range(_SWEEPS):
        for neighbours, order in ((above, levels), (below, levels[::-1])):
            for level in order:
                targets = {slot: fmean(centres[n] for n in neighbours[slot] or [slot]) for slot in level}
                centres.update(_without_overlap(targets, half))
    left = min(centres[slot] - half[slot] for slot in slots)
    centres = {slot: x - left for slot, x in centres.items()}
    return Layout(rows, centres, list(links), max(centres[slot] + half[slot] for slot in slots))


def _rows(operands: Sequence[Sequence[int]]) -> list[int]:
    """Put each box as low as its users allow, so that a weight sits beside the layer that reads it."""
    rows: list[int] = []
    for sources in operands:
        rows.append(1 + max((rows[source] for source in sources), default=-1))
    lowest: dict[int, int] = {}
    for box in reversed(range(len(rows))):
        rows[box] = lowest.get(box, rows[box])
        for source in operands[box]:
            lowest[source] = min(lowest.get(source, rows[box]), rows[box] - 1)
    return rows


def _without_overlap(targets: Mapping[Slot, float], half: Mapping[Slot, float]) -> dict[Slot, float]:
    """Find the centres in one row that are nearest to `targets` and do not overlap."""
    order = sorted(targets, key=targets.__getitem__)
    offsets = {order[0]: 0.0}
    for left, right in pairwise(order):
        offsets[right] = offsets[left] + half[left] + half[right]

    def start(run: list[Slot]) -> float:
        return fmean(targets[slot] - offsets[slot] for slot in run)

    runs: list[list[Slot]] = []  # The slots of a run touch, and so move together.
    for slot in order:
        runs.append([slot])
        while len(runs) > 1 and start(runs[-2]) > start(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    return {slot: start(run) + offsets[slot] for run in runs for slot in run}
