"""Rewrites the tables and the chart of docs/performance.md from the JSON results."""

import re
from pathlib import Path

from benchmarks import chart, common, engine, memory, quality, results, speed_tables, startup, tracing

_SECTIONS = {
    "machine": speed_tables.render_machine,
    "speed": speed_tables.render,
    "goals": speed_tables.render_goals,
    "quality": quality.render,
    "engine": engine.render,
    "startup": startup.render,
    "memory": memory.render,
    "tracing": tracing.render,
}


def refresh(page: Path, folder: Path) -> None:
    """Replace what stands between each `<!-- NAME -->` and the next `<!-- end -->`."""
    sections = {name: render(folder) for name, render in _SECTIONS.items()}
    if speeds := results.load(folder, "speed"):
        page.with_suffix(".svg").write_text(chart.draw(speeds))
        sections["speed"] += f"\n\n![The table above, as shares of the limit]({page.stem}.svg)"
    page.write_text(
        re.sub(
            r"<!-- (\w+) -->.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n\n{sections[match[1]]}\n\n<!-- end -->",
            page.read_text(),
            flags=re.DOTALL,
        )
    )


def main() -> None:
    parser = common.parser(__doc__, [])
    parser.add_argument("--page", type=Path, default=common.ROOT / "docs" / "performance.md", help="the page")
    options = parser.parse_args()
    refresh(options.page, options.results)


if __name__ == "__main__":
    main()
