"""The KV cache: how many pages of each pool are in use."""

from collections.abc import Sequence

from markupsafe import Markup

from nxgraph.display.markup import BLUE, GREEN, GREY, card, counted, faded, legend, svg, tag
from nxgraph.engine.cache.manager import Usage
from nxgraph.util.arithmetic import ceil_div

MOST_CELLS, _COLUMNS, _PITCH = 256, 64, 11
_FREE = faded(GREY, 0.25)


def html(pools: Sequence[Usage]) -> str:
    return card("KV cache", f"in pages of {pools[0].page_size} tokens" if pools else "", *map(_pool, pools))


def _pool(usage: Usage) -> Markup:
    free, per_cell = usage.capacity - usage.held - usage.idle, max(1, ceil_div(usage.capacity, MOST_CELLS))
    held, idle, cells = (ceil_div(pages, per_cell) for pages in (usage.held, usage.idle, usage.capacity))
    colours = ([BLUE] * held + [GREEN] * idle + [_FREE] * cells)[:cells]
    corners = [f"M{n % _COLUMNS * _PITCH} {n // _COLUMNS * _PITCH}h9v9h-9z" for n in range(cells)]
    squares = (
        tag(
            "path",
            d="".join(at for at, own in zip(corners, colours, strict=True) if own == colour),
            fill=colour,
        )
        for colour in (BLUE, GREEN, _FREE)
    )
    layers = "Full attention" if usage.window is None else f"Window of {usage.window:,} tokens"
    layers, unit = ("Recurrent state", "slot") if usage.is_recurrent else (layers, "page")
    scale = f", {per_cell:,} per square" if per_cell > 1 else ""
    counts = {BLUE: f"{usage.held:,} held by requests", GREEN: f"{usage.idle:,} idle, kept for reuse"}
    return tag(
        "div",
        tag("div", f"{layers}: {counted(usage.capacity, unit)}{scale}", style="margin-bottom:4px"),
        svg(_COLUMNS * _PITCH, ceil_div(cells, _COLUMNS) * _PITCH, "Pages in use", *squares),
        legend([*counts.items(), (_FREE, f"{free:,} free")]),
        style="margin-bottom:8px",
    )
