"""A traced tensor: its type, and what each device holds of it."""

import itertools

from markupsafe import Markup

from nxgraph.display.markup import BLUE, GREY, ORANGE, card, code, faded, note, svg, table, tag
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.graph.sharding import PADDING
from nxgraph.graph.tensor import Tensor
from nxgraph.util.units import format_bytes

_WIDTH, _HEIGHT = 320, 16
_MOST_DEVICES, _MOST_RUNS, _NAMED_RUNS = 16, 48, 4


def html(x: Tensor) -> str:
    # Reading `x.node` would add a pending all-reduce to the graph.
    local = Spec(x.sharding.local_shape(x.shape) if x.sharding else x.shape, x.dtype)
    tp, title = x.trace.tp, code(Spec(x.shape, x.dtype))
    if tp == 1:
        return card(title, f"a traced tensor of {format_bytes(local.nbytes)}")
    each = f"each holds {local}, {format_bytes(local.nbytes)}"
    if x.sharding:
        axis, partition = x.sharding
        runs = [_runs(entries) for entries in partition.index[:_MOST_DEVICES]]
        rows = [
            (held, _named(held, int((partition.index[n] == PADDING).sum()))) for n, held in enumerate(runs)
        ]
        return card(
            title, f"axis {axis} is split over {tp} devices; {each}", _bars(rows, partition.size, tp, BLUE)
        )
    if x.partial:
        rows = [([range(1)], "one term of the sum")] * min(tp, _MOST_DEVICES)
        explanation = note("An all-reduce adds the terms up once the value is needed.")
        return card(
            title, f"a partial sum over {tp} devices; {each}", _bars(rows, 1, tp, ORANGE), explanation
        )
    rows = [([range(1)], "all of it")] * min(tp, _MOST_DEVICES)
    return card(title, f"replicated on {tp} devices; {each}", _bars(rows, 1, tp, BLUE))


def _runs(entries: Array) -> list[range]:
    """Find the runs of consecutive indices among one device's entries."""
    real = enumerate(entries[entries != PADDING].tolist())
    groups = ([index for _, index in run] for _, run in itertools.groupby(real, lambda at: at[1] - at[0]))
    return [range(run[0], run[-1] + 1) for run in groups]


def _named(runs: list[range], padding: int) -> str:
    names = [f"{run.start}:{run.stop}" for run in runs[:_NAMED_RUNS]] + ["…"] * (len(runs) > _NAMED_RUNS)
    return ", ".join(names + [f"{padding} of padding"] * (padding > 0))


def _bars(rows: list[tuple[list[range], str]], length: int, tp: int, colour: str) -> Markup:
    cells = [(f"device {rank}", _bar(runs, length, colour), label) for rank, (runs, label) in enumerate(rows)]
    return table([], cells, 3) + (note(f"and {tp - len(rows)} more devices") if tp > len(rows) else "")


def _bar(runs: list[range], length: int, colour: str) -> Markup:
    scale = _WIDTH / max(length, 1)
    if len(runs) > _MOST_RUNS:  # too fine to tell apart
        runs = [range(runs[0].start, runs[-1].stop)]
    whole = tag("rect", width=_WIDTH, height=_HEIGHT, fill=faded(GREY, 0.2))
    held = (tag("rect", x=r.start * scale, width=len(r) * scale, height=_HEIGHT, fill=colour) for r in runs)
    return svg(_WIDTH, _HEIGHT, "The part that this device holds", whole, *held)
