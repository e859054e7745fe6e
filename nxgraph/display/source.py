"""The user's line behind an operation."""

import linecache
import os

from nxgraph.display.markup import shortened
from nxgraph.graph.node import Location


def place(location: Location) -> str:
    file, line = location
    name = os.path.basename(file)
    in_cell = name.startswith("<") or name.removesuffix(".py").isdigit()  # Jupyter names a cell by a hash
    return f"line {line}" if in_cell else f"{name}:{line}"


def quoted(location: Location) -> str:
    return f"{place(location)}  {shortened(linecache.getline(*location).strip(), 120)}"
