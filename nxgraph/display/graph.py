"""A graph as a picture."""

from collections.abc import Sequence

from markupsafe import Markup

from nxgraph.display import source
from nxgraph.display.costs import COLLECTIVES
from nxgraph.display.layout import Layout, Slot, arrange
from nxgraph.display.markup import (
    BLUE,
    GREEN,
    GREY,
    MONOSPACE,
    ORANGE,
    PURPLE,
    Hint,
    faded,
    legend,
    note,
    scrolling,
    shortened,
    svg,
    tag,
)
from nxgraph.graph.node import Node, Spec, ordered
from nxgraph.graph.recipes import Derived, Shard, Source, Stored

MOST_BOXES = 48
_HEIGHT, _PITCH, _LETTER = 32, 50, 6.7
_HIDDEN_OPS = ("broadcast", "constant", "get-tuple-element", "reshape")
_KINDS = {GREEN: "input", PURPLE: "weight", BLUE: "layer or matrix product", ORANGE: "collective"}


def picture(outputs: Sequence[Node]) -> Markup:
    operands = _simplified(outputs)
    if not operands:
        return note("The result is a constant.")
    nodes = list(operands)[:MOST_BOXES]
    numbers = {node: n for n, node in enumerate(nodes)}
    widths = [max(map(len, _labels(node))) * _LETTER + 14 for node in nodes]
    layout = arrange([[numbers[operand] for operand in operands[node]] for node in nodes], widths)
    edges = "".join(_edge(layout, *link) for link in layout.links)
    frames = [
        Hint(layout.centres[n, row] - widths[n] / 2, row * _PITCH + 1, widths[n], _HEIGHT, _origin(node))
        for n, (node, row) in enumerate(zip(nodes, layout.rows, strict=True))
    ]
    boxes = tag("g", *map(_box, nodes, frames), font_family=MONOSPACE, text_anchor="middle", fill="#1a1a1a")
    lines = tag("path", d=edges, fill="none", stroke=GREY, stroke_width=1.2)
    height = max(layout.rows) * _PITCH + _HEIGHT + 2
    drawing = svg(layout.width, height, "The graph", lines, boxes, hints=frames)
    used = {_colour(node) for node in nodes}
    cut = f"The first {len(nodes)} of {len(operands):,} operations. " if len(nodes) < len(operands) else ""
    return (
        legend((colour, kind) for colour, kind in _KINDS.items() if colour in used)
        + scrolling(drawing)
        + note(cut, "Constants, broadcasts and reshapes are left out. Point at a box for its source line.")
    )


def _simplified(outputs: Sequence[Node]) -> dict[Node, list[Node]]:
    """Map each node to draw, in topological order, to the drawn nodes that feed it."""
    drawn: dict[Node, list[Node]] = {}
    stands_for: dict[Node, list[Node]] = {}
    for node in ordered(outputs):
        operands = [shown for operand in node.operands for shown in stands_for[operand]]
        if node.op in _HIDDEN_OPS:
            stands_for[node] = operands
        else:
            stands_for[node], drawn[node] = [node], operands
    return drawn


def _weight_name(weight: Source) -> str:
    match weight:
        case Stored():
            return ".".join(weight.name.removesuffix(".weight").split(".")[-2:])
        case Shard():
            return _weight_name(weight.source)
        case Derived():
            return _weight_name(weight.inputs[0]) if weight.inputs else "table"
    return "rank"


def _labels(node: Node) -> tuple[str, str]:
    name = _weight_name(node.attrs["source"]) if node.op == "weight" else node.name
    name += f" {node.attrs['reducer']}" if node.op == "reduce" else ""
    spec = node.type if isinstance(node.type, Spec) else node.type[0]
    dtype = spec.dtype.name.replace("float", "f").replace("uint", "u").replace("int", "s")
    return shortened(name, 28), shortened(f"{dtype}[{','.join(map(str, spec.shape))}]", 28)


def _colour(node: Node) -> str:
    if node.body or node.op == "dot":
        return BLUE
    return ORANGE if node.op in COLLECTIVES else {"input": GREEN, "weight": PURPLE}.get(node.op, GREY)


def _origin(node: Node) -> str:
    return source.quoted(node.location) if node.location else _labels(node)[0]


def _box(node: Node, frame: Hint) -> Markup:
    """The box is pale on any page, so that its dark text can be read."""
    (name, type), colour, centre = _labels(node), _colour(node), frame.left + frame.width / 2
    place = {"x": frame.left, "y": frame.top, "width": frame.width, "height": frame.height, "rx": 5}
    return (
        tag("rect", fill="#fff", **place)
        + tag("rect", fill=faded(colour, 0.25), stroke=colour, **place)
        + tag("text", name, x=centre, y=frame.top + 13, font_weight="bold")
        + tag("text", type, x=centre, y=frame.top + 26)
    )


def _edge(layout: Layout, upper: Slot, lower: Slot) -> str:
    start, end = layout.centres[upper], layout.centres[lower]
    top, bottom = upper[1] * _PITCH + _HEIGHT + 1, lower[1] * _PITCH + 1
    middle, passes = (top + bottom) / 2, layout.rows[lower[0]] != lower[1]
    curve = f"M{start:.0f} {top}C{start:.0f} {middle} {end:.0f} {middle} {end:.0f} {bottom}"
    return curve + (f"v{_HEIGHT}" if passes else "")
