"""The speed table as an SVG: a panel for each model, and bars that are shares of the machine's limit."""

from html import escape

from benchmarks.results import Results
from benchmarks.speed_tables import COLUMNS, TITLES, by_column
from benchmarks.tables import speed

_COLOURS = dict(zip(COLUMNS, ["#0b62c4", "#e08a1e", "#3a9a7a", "#8a8a8a"], strict=True))
_LEFT, _TOP, _PANEL, _FULL, _BAR = 215, 78, 230, 160, 13
_GROUP = _BAR * (len(COLUMNS) + 1)


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{height:.0f}" fill="{colour}"/>'


def draw(results: Results) -> str:
    width, height = _LEFT + _PANEL * max(2, len(results)), _TOP + _GROUP * len(TITLES)
    heading = "Tokens a second. The pale band is the machine's limit."
    parts = [f"<title>{heading}</title>", _box(0, 0, width, height, "white"), _text(12, 20, heading)]
    for n, (column, colour) in enumerate(_COLOURS.items()):
        parts += [_box(12 + 120 * n, 32, 10, 10, colour), _text(26 + 120 * n, 41, column)]
    for n, title in enumerate(TITLES.values()):
        parts.append(_text(_LEFT - 10, _TOP + _GROUP * n + 2.3 * _BAR, title, 'text-anchor="end"'))
    for panel, (model, stored) in enumerate(results.items()):
        x = _LEFT + _PANEL * panel
        parts.append(_text(x, _TOP - 10, model, 'font-weight="bold"'))
        for y, name in ((_TOP + _GROUP * n, name) for n, name in enumerate(TITLES) if name in stored):
            parts.append(_box(x, y, _FULL, _BAR * len(COLUMNS), "#eef0f3"))
            for column, value in by_column(stored[name]).items():
                length, top = _FULL * value / stored[name]["limit"], y + _BAR * list(COLUMNS).index(column)
                parts.append(_box(x, top + 1, length, _BAR - 2, _COLOURS[column]))
                parts.append(_text(x + length + 4, top + 10, speed(value), 'font-size="10"'))
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])
