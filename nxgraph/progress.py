"""Progress bars for terminals and notebooks. They stay out of pipes."""

from typing import Any


def progress_bar(description: str, total: int, unit: str, *, delay: float = 0, show: bool = True) -> Any:
    from tqdm.auto import tqdm

    return tqdm(
        desc=description, total=total, unit=unit, delay=delay, leave=False, disable=None if show else True
    )
