"""Rewrites the tables of docs/performance.md and the README from the JSON results."""

import re
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    architectures,
    common,
    drafting,
    evaluation,
    features,
    gpu,
    lora,
    memory,
    published,
    quality,
    speed_tables,
    startup,
    tracing,
)
from benchmarks.serving import endurance, throughput

PAGES = [common.ROOT / "docs" / "performance.md", common.ROOT / "README.md"]
_SECTIONS: dict[str, Callable[[Path], str]] = {
    "summary": speed_tables.render_summary,
    "machine": speed_tables.render_machine,
    "speed": speed_tables.render,
    "ratios": speed_tables.render_ratios,
    "avx512": lambda folder: speed_tables.render(folder / "avx512"),
    "avx512_ratios": lambda folder: speed_tables.render_ratios(folder / "avx512"),
    "gpu": gpu.render,
    "architectures": architectures.render,
    "work": architectures.render_work,
    "drafting": drafting.render,
    "quality": quality.render,
    "published": published.render,
    "lora": lora.render,
    "features": features.render,
    "evaluation": evaluation.render,
    "serving": throughput.render,
    "endurance": endurance.render,
    "startup": startup.render,
    "memory": memory.render,
    "tracing": tracing.render,
}


def refresh(page: Path, folder: Path) -> None:
    """Replace what stands between each `<!-- NAME -->` and the next `<!-- end -->`."""
    page.write_text(
        re.sub(
            r"<!-- (\w+) -->.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n\n{_SECTIONS[match[1]](folder)}\n\n<!-- end -->",
            page.read_text(),
            flags=re.DOTALL,
        )
    )


def main() -> None:
    parser = common.parser(__doc__, [])
    parser.add_argument("--pages", type=Path, nargs="+", default=PAGES, help="the pages to rewrite")
    options = parser.parse_args()
    for page in options.pages:
        refresh(page, options.results)


if __name__ == "__main__":
    main()
