"""Quantities as people read them."""

_PREFIXES = ("", "k", "M", "G", "T", "P")


def _scaled(number: float, base: int, limit: float) -> tuple[float, str]:
    """The number divided by `base` until it is below `limit`, and the prefix for that."""
    power = 0
    while abs(number) >= limit and power < len(_PREFIXES) - 1:
        number, power = number / base, power + 1
    return number, _PREFIXES[power]


def format_amount(number: float, unit: str) -> str:
    """Three significant digits and a decimal prefix, such as "23.6 kFLOP"."""
    number, prefix = _scaled(number, 1000, 999.5)
    return f"{number:.3g} {prefix}{unit}".strip()


def format_bytes(count: float, *, binary: bool = False) -> str:
    """A size such as "1.5 GB" or, with `binary`, "1.40 GiB"."""
    if not binary:
        return format_amount(count, "B")
    count, prefix = _scaled(count, 1024, 1024)
    return f"{count:,.2f} {prefix.upper()}iB" if prefix else f"{count:,.0f} B"
