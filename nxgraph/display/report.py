"""A check's report: the error of each layer, as a plot."""

import math
from collections.abc import Sequence

from markupsafe import Markup

from nxgraph.checks.report import Comparison, Report
from nxgraph.display.markup import (
    BLUE,
    GREEN,
    GREY,
    RED,
    Hint,
    card,
    code,
    faded,
    legend,
    note,
    shortened,
    svg,
    tag,
)
from nxgraph.util.arithmetic import ceil_div

MOST_POINTS = 200
_LEFT, _TOP, _WIDTH, _HEIGHT, _LABELS = 44, 8, 560, 130, 4
_FLOOR, _CEILING = 1e-9, 1e3  # zero and infinity are drawn here
_HEADLINES = {"ok": "passes the check", "MISMATCH": "fails the check", "CANNOT TELL": "the check cannot tell"}


def html(report: Report) -> str:
    errors = [value for part in report.sections.values() for c in part for value in (c.error, c.tolerance)]
    exponents = [_exponent(error) for error in errors] or [0]
    decades = range(math.floor(min(exponents)), math.floor(max(exponents)) + 2)
    keys = [(BLUE, "relative error"), (RED, "out of tolerance"), (faded(GREY, 0.25), "within tolerance")]
    return card(
        report.model,
        _HEADLINES[report.verdict],
        *(note(shortened(f"Cannot tell: {text}", 2000)) for text in report.doubts),
        *(_section(title, part, decades) for title, part in report.sections.items()),
        legend(keys) if any(len(part) > 1 for part in report.sections.values()) else "",
        *(note(shortened(text, 2000)) for text in report.notes),
    )


def _section(title: str, comparisons: Sequence[Comparison], decades: range) -> Markup:
    failed = next((c for c in comparisons if not c.ok), None)
    shown = failed or comparisons[-1]
    mark = tag("b", "✗ " if failed else "✓ ", style=f"color:{RED if failed else GREEN}")
    verdict = [code(shown.name), " departs first, with" if failed else " agree, with"]
    heading = tag("div", mark, tag("b", title), ": ", *verdict, f" {_figures(shown)}")
    return tag(
        "div", heading, _plot(comparisons, decades) if len(comparisons) > 1 else "", style="margin:6px 0"
    )


def _figures(comparison: Comparison) -> str:
    return f"error {comparison.error:.1e} and tolerance {comparison.tolerance:.1e}"


def _exponent(error: float) -> float:
    return math.log10(max(error, _FLOOR) if error < _CEILING else _CEILING)


def _downsampled(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Keep one comparison per group of neighbours: the first that fails, or else the last."""
    size = ceil_div(len(comparisons), MOST_POINTS)
    groups = (comparisons[n : n + size] for n in range(0, len(comparisons), size))
    return [next((c for c in group if not c.ok), group[-1]) for group in groups]


def _plot(comparisons: Sequence[Comparison], decades: range) -> Markup:
    points, bottom = _downsampled(comparisons), _TOP + _HEIGHT
    pitch = _WIDTH / len(points)

    def x(n: float) -> float:
        return _LEFT + (n + 0.5) * pitch

    def y(error: float) -> float:
        return bottom - _HEIGHT * (_exponent(error) - decades[0]) / (len(decades) - 1)

    steps = "".join(f"V{y(c.tolerance):.1f}H{x(n + 0.5):.1f}" for n, c in enumerate(points))
    shapes = [tag("path", d=f"M{_LEFT} {bottom}{steps}V{bottom}Z", fill=faded(GREY, 0.2))]
    for decade in [d for d in decades if 10.0**d <= _CEILING][:: 1 + len(decades) // 8]:
        at = y(10.0**decade)
        shapes += [
            tag("path", d=f"M{_LEFT} {at:.1f}h{_WIDTH}", stroke=faded(GREY, 0.25)),
            tag("text", f"1e{decade}" if decade else "1", x=_LEFT - 6, y=at + 4, text_anchor="end"),
        ]
    line = " ".join(f"{x(n):.1f},{y(c.error):.1f}" for n, c in enumerate(points))
    shapes.append(tag("polyline", points=line, fill="none", stroke=GREY))
    hints = []
    for n, c in enumerate(points):
        shapes.append(tag("circle", cx=x(n), cy=y(c.error), r=3.5, fill=BLUE if c.ok else RED))
        hints.append(Hint(x(n - 0.5), _TOP, pitch, _HEIGHT, f"{c.name}: {_figures(c)}"))
    for n in sorted({round(k * (len(points) - 1) / (_LABELS - 1)) for k in range(_LABELS)}):
        label = points[n].name if len(points[n].name) <= 20 else "…" + points[n].name[-19:]
        shapes += [
            tag("path", d=f"M{x(n):.1f} {bottom}v4", stroke=GREY),
            tag("text", label, x=x(n), y=bottom + 16, text_anchor="middle"),
        ]
    return svg(_LEFT + _WIDTH + 60, bottom + 22, "Error by layer", *shapes, hints=hints)
