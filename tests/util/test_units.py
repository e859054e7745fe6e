"""Sizes as people read them."""

import pytest

from nxgraph.util.units import format_bytes


@pytest.mark.parametrize(
    ("count", "decimal", "binary"),
    [
        (0, "0 B", "0 B"),
        (1000, "1 kB", "1,000 B"),
        (999_999, "1 MB", "976.56 KiB"),
        (2**34, "17.2 GB", "16.00 GiB"),
    ],
)
def test_bytes(count, decimal, binary):
    assert (format_bytes(count), format_bytes(count, binary=True)) == (decimal, binary)
