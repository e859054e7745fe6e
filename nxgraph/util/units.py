"""Sizes as people read them."""


def format_bytes(count: float, *, binary: bool = False) -> str:
    """A size such as "1.50 GB" or, with `binary`, "1.40 GiB"."""
    base, units = (1024, ("KiB", "MiB", "GiB")) if binary else (1000, ("kB", "MB", "GB"))
    for power in (3, 2, 1):
        if abs(count) >= base**power:
            return f"{count / base**power:,.2f} {units[power - 1]}"
    return f"{count:,.0f} B"
