"""A lowered function: its cost, its graph, and its HLO beside the lines that wrote it."""

import itertools
import re
from collections.abc import Sequence

from markupsafe import Markup

from nxgraph.backends.pjrt import hlo_text
from nxgraph.display import graph, source
from nxgraph.display.costs import cost
from nxgraph.display.markup import (
    BLUE,
    card,
    code,
    counted,
    faded,
    folded,
    note,
    scrolling,
    shortened,
    table,
    tag,
)
from nxgraph.graph.node import Spec, total_bytes
from nxgraph.graph.recipes import weights_of
from nxgraph.hlo import Module
from nxgraph.util.units import format_amount, format_bytes

MOST_INSTRUCTIONS = 300
_ID = re.compile(r"\.(\d+) = ")
_CLUTTER = re.compile(r"(?<=\])\{[\d,]*\}|, frontend_attributes=\{.*?\}|/\*index=\d+\*/")


def html(module: Module) -> str:
    total = cost(module.graph)
    signature = f"({_listed(module.inputs)}) → {_listed(module.outputs)}"
    sizes = [
        total_bytes(specs) for specs in (module.inputs, weights_of(module.graph).values(), module.outputs)
    ]
    figures = [format_amount(total.flops, "FLOP"), *(format_bytes(n) for n in sizes), total.traffic]
    return card(
        code(module.name),
        f"on each of {module.tp} devices" if module.tp > 1 else "on one device",
        code(signature),
        table(["Matrix products", "Inputs", "Weights", "Outputs", "Collectives"], [figures], 0),
        folded("Graph", graph.picture(module.graph), open=True),
        _listing(module),
    )


def _listed(specs: Sequence[Spec]) -> str:
    runs = [(spec, len(list(run))) for spec, run in itertools.groupby(specs)]
    names = [f"{count} × {spec}" if count > 1 else str(spec) for spec, count in runs[:4]]
    return ", ".join(names + [f"and {sum(count for _, count in runs[4:])} more"] * (len(runs) > 4))


def _listing(module: Module) -> Markup:
    instructions = hlo_text(module.proto).partition("\nENTRY ")[2].strip().splitlines()[1:-1]
    lines, last = [], None
    for instruction in instructions[:MOST_INSTRUCTIONS]:
        id = _ID.search(instruction)
        location = module.locations.get(int(id[1])) if id else None
        if location != last:
            heading = source.quoted(location) if location else "(no source line)"
            lines.append(tag("div", heading, style=f"background-color:{faded(BLUE, 0.15)};margin-top:4px"))
        lines.append(tag("div", shortened(_CLUTTER.sub("", instruction), 200)))
        last = location
    rest = len(instructions) - MOST_INSTRUCTIONS
    return folded(
        f"HLO, {counted(len(instructions), 'instruction')}, by source line",
        scrolling(*lines),
        note(f"{rest:,} more are in ", code(".text()"), ".") if rest > 0 else "",
        open=len(instructions) <= 30,
    )
