"""Helpers that build HTML. Plain strings are always escaped: only results of `tag` are markup."""

import re
from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape

# Fills are translucent and text keeps the page's colour, so that light and dark themes both work.
BLUE, GREEN, ORANGE, PURPLE, RED, GREY = "#3b8eea", "#2fa866", "#ee8b22", "#a371f7", "#f0524d", "#8a8a8a"

_STYLE = Markup("""
.nxgraph{font:13px/1.5 system-ui,sans-serif;margin:4px 0;overflow-x:auto}
.nxgraph .nx-title{font-size:14px;margin-bottom:6px}
.nxgraph .nx-note{opacity:.72}
.nxgraph div.nx-note{margin:4px 0;max-width:60em}
.nxgraph .nx-code{font-family:ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace;font-size:12px}
.nxgraph .nx-scroll{max-height:860px;overflow:auto;margin:6px 0}
.nxgraph .nx-text{white-space:pre-wrap;overflow-wrap:anywhere;max-width:60em;font-size:14px;line-height:1.7}
.nxgraph .nx-key{display:inline-block;width:.9em;height:.9em;margin-right:.35em;vertical-align:-.1em}
.nxgraph table{border-collapse:collapse;margin:8px 0;font-size:inherit;color:inherit;table-layout:auto}
.nxgraph tr{background:none!important}
.nxgraph th,.nxgraph td{padding:2px 0 2px 20px!important;text-align:right!important;white-space:nowrap;
 border:0;border-bottom:1px solid #8884}
.nxgraph th:first-child,.nxgraph td:first-child{padding-left:0!important;text-align:left!important}
.nxgraph summary{cursor:pointer;display:list-item;margin-top:4px}
.nxgraph svg{display:block;max-width:none}
.nxgraph svg text{fill:currentColor;font-size:11px}
""")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """Build an element. Write `class_` for class, and `_` for the dash in an attribute's name."""
    values = {
        key: round(value, 2) if isinstance(value, float) else value for key, value in attributes.items()
    }
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"' for key, value in values.items()
    )
    return Markup(f"<{name}{pairs}>{Markup().join(map(escape, children))}</{name}>")


def card(title: object, subtitle: str, *body: object) -> str:
    heading = tag("div", tag("b", title), " ", tag("span", subtitle, class_="nx-note"), class_="nx-title")
    # Without the last two classes, Jupyter typesets whatever lies between two dollar signs.
    page = tag("div", tag("style", _STYLE), heading, *body, class_="nxgraph tex2jax_ignore mathjax_ignore")
    return _UNPRINTABLE.sub("\ufffd", str(page))


def note(*text: object) -> Markup:
    return tag("div", *text, class_="nx-note")


def code(text: object) -> Markup:
    return tag("span", text, class_="nx-code")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("tr", *(tag("th", column) for column in columns)) if columns else ""
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def folded(summary: str, *body: object, open: bool = False) -> Markup:
    return tag("details", tag("summary", summary), *body, **({"open": ""} if open else {}))


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Entries are (colour, meaning)."""
    keys = (
        tag(
            "span",
            tag("span", class_="nx-key", style=f"background:{colour}"),
            text,
            style="margin-right:1.2em",
        )
        for colour, text in entries
    )
    return tag("div", *keys, style="margin:4px 0")


def svg(width: float, height: float, label: str, *shapes: object) -> Markup:
    return tag("svg", *shapes, width=round(width), height=round(height), role="img", aria_label=label)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
