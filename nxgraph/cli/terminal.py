"""Makes text safe to show in a terminal."""

_CONTROLS = [n for n in (*range(0x20), *range(0x7F, 0xA0)) if chr(n) not in "\n\t"]
_SPELT = {n: f"\\x{n:02x}" for n in _CONTROLS} | {ord("\r"): ""}


def printable(text: str) -> str:
    """Spell out control characters, with which a model could rewrite the screen or set the clipboard."""
    return text.translate(_SPELT)
