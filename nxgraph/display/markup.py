"""Helpers that build HTML. Plain strings are always escaped: only results of `tag` are markup.

In a notebook that is not trusted, JupyterLab strips style elements, inline SVG and colours with an alpha
digit. Styles are therefore attributes, and pictures are images.
"""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from markupsafe import Markup, escape

# Fills are translucent and text keeps the page's colour, so that light and dark themes both work.
BLUE, GREEN, ORANGE, PURPLE, RED, GREY = "#3b8eea", "#2fa866", "#ee8b22", "#a371f7", "#f0524d", "#8a8a8a"
INK = "#7a7a7a"  # An image cannot take the page's colour, and this one is readable on white and on black.
MONOSPACE = "Menlo,Consolas,'DejaVu Sans Mono',monospace"

_CODE = f"font-family:{MONOSPACE};font-size:12px"
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


class Hint(NamedTuple):
    """A rectangle of a picture, and the text that pointing at it shows."""

    left: float
    top: float
    width: float
    height: float
    text: str


def faded(colour: str, opacity: float) -> str:
    return "rgba({},{},{},{:.2f})".format(*bytes.fromhex(colour[1:]), opacity)


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """Build an element. Write `class_` for class, and `_` for the dash in an attribute's name."""
    values = {
        key: round(value, 2) if isinstance(value, float) else value for key, value in attributes.items()
    }
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"' for key, value in values.items()
    )
    if name == "img":
        return Markup(f"<img{pairs}>")
    return Markup(f"<{name}{pairs}>{Markup().join(map(escape, children))}</{name}>")


def card(title: object, subtitle: str, *body: object) -> str:
    parts = tag("b", title), " ", tag("span", subtitle, style="opacity:.72")
    heading = tag("div", *parts, style="font-size:14px;margin-bottom:6px")
    style = "font-size:13px;line-height:1.5;margin:4px 0;overflow-x:auto"
    # Without the last two classes, Jupyter typesets whatever lies between two dollar signs.
    return _printable(tag("div", heading, *body, class_="nxgraph tex2jax_ignore mathjax_ignore", style=style))


def _printable(markup: Markup) -> str:
    return _UNPRINTABLE.sub("\ufffd", str(markup))


def note(*text: object) -> Markup:
    return tag("div", *text, style="opacity:.72;margin:4px 0;max-width:60em")


def code(text: object) -> Markup:
    return tag("span", text, style=_CODE)


def passage(*text: object) -> Markup:
    """Text that keeps its spaces and line breaks, and wraps."""
    return tag("div", *text, style="white-space:pre-wrap;word-wrap:break-word;max-width:60em")


def scrolling(*body: object) -> Markup:
    return tag("div", *body, style=f"max-height:860px;overflow:auto;margin:6px 0;white-space:pre;{_CODE}")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> Markup:
    """A table in the notebook's own style. The first `text_columns` are aligned to the left."""

    def row(name: str, cells: Sequence[object]) -> Markup:
        texts = (tag(name, cell, style="text-align:left") for cell in cells[:text_columns])
        return tag("tr", *texts, *(tag(name, cell) for cell in cells[text_columns:]))

    head = tag("thead", row("th", columns)) if columns else ""
    body = tag("tbody", *(row("td", cells) for cells in rows))
    return tag("table", head, body, style="margin:8px 0;table-layout:auto")


def folded(summary: str, *body: object, open: bool = False) -> Markup:
    return tag(
        "details",
        tag("summary", summary, style="cursor:pointer;margin-top:4px"),
        *body,
        **({"open": ""} if open else {}),
    )


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Entries are (colour, meaning)."""
    key = "display:inline-block;width:.9em;height:.9em;margin-right:.35em;vertical-align:middle"
    keys = (
        tag(
            "span",
            tag("span", style=f"{key};background-color:{colour}"),
            f"{text} ",
            style="margin-right:1em",
        )
        for colour, text in entries
    )
    return tag("div", *keys, style="margin:4px 0")


def svg(width: float, height: float, label: str, *shapes: object, hints: Sequence[Hint] = ()) -> Markup:
    """An image of these SVG shapes. Its text is 11 pixels high, in `INK`."""
    size = {"width": round(width), "height": round(height)}
    text = {"font_family": "sans-serif", "font_size": 11, "fill": INK}
    document = _printable(tag("svg", *shapes, xmlns="http://www.w3.org/2000/svg", **size, **text))
    source = "data:image/svg+xml;base64," + base64.b64encode(document.encode()).decode()
    image = tag("img", src=source, alt=label, style="display:block;max-width:none;margin:0", **size)
    place = "position:absolute;left:{:.0f}px;top:{:.0f}px;width:{:.0f}px;height:{:.0f}px"
    areas = (tag("div", title=hint.text, style=place.format(*hint)) for hint in hints)
    return tag("div", image, *areas, style="position:relative")


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
