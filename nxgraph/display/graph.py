"""A graph as a picture."""

from collections.abc import Sequence

from markupsafe import Markup

from nxgraph.display import source
from nxgraph.display.costs import COLLECTIVES
from nxgraph.display.layout import Layout, Slot, arrange
from nxgraph.display.markup import BLUE, GREEN, GREY, ORANGE, PURPLE, legend, note, shortened, svg, tag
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
    boxes = (
        _box(node, layout.centres[n, row], row * _PITCH + 1, widths[n])
        for n, (node, row) in enumerate(zip(nodes, layout.rows, strict=True))
    )
    lines = tag("path", d=edges, fill="none", stroke=GREY, stroke_width=1.2)
    drawing = svg(layout.width, max(layout.rows) * _PITCH + _HEIGHT + 2, "The graph", lines, *boxes)
    used = {_colour(node) for node in nodes}
    cut = f"The first {len(nodes)} of {len(operands):,} operations. " if len(nodes) < len(operands) else ""
    return (
        legend((colour, kind) for colour, kind in _KINDS.items() if colour in used)
        + tag("div", drawing, class_="nx-scroll nx-code")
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
    name = _weight_name(node.attrs["source"]) if node.op == "weight" else node.op
    name += f" {node.attrs['reducer']}" if node.op == "reduce" else ""
    spec = node.type if isinstance(node.type, Spec) else node.type[0]
    dtype = spec.dtype.name.replace("float", "f").replace("uint", "u").replace("int", "s")
    return shortened(name, 28), shortened(f"{dtype}[{','.join(map(str, spec.shape))}]", 28)


def _colour(node: Node) -> str:
    if node.body or node.op == "dot":
        return BLUE
    return ORANGE if node.op in COLLECTIVES else {"input": GREEN, "weight": PURPLE}.get(node.op, GREY)


def _box(node: Node, centre: float, top: int, width: float) -> Markup:
    (name, type), colour, middle = _labels(node), _colour(node), {"x": centre, "text_anchor": "middle"}
    frame = {"x": centre - width / 2, "y": top, "width": width, "height": _HEIGHT, "rx": 5}
    return tag(
        "g",
        tag("title", source.quoted(node.location) if node.location else name),
        tag("rect", fill=colour + "30", stroke=colour, **frame),
        tag("text", name, y=top + 13, font_weight="bold", **middle),
        tag("text", type, y=top + 26, opacity=0.8, **middle),
    )


def _edge(layout: Layout, upper: Slot, lower: Slot) -> str:
    start, end = layout.centres[upper], layout.centres[lower]
    top, bottom = upper[1] * _PITCH + _HEIGHT + 1, lower[1] * _PITCH + 1
    middle, passes = (top + bottom) / 2, layout.rows[lower[0]] != lower[1]
    curve = f"M{start:.0f} {top}C{start:.0f} {middle} {end:.0f} {middle} {end:.0f} {bottom}"
    return curve + (f"v{_HEIGHT}" if passes else "")
