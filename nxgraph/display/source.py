"""The user's line behind an operation."""

import linecache

from nxgraph.display.markup import shortened
from nxgraph.graph.node import Location
from nxgraph.graph.trace import place


def quoted(location: Location) -> str:
    return f"{place(location)}  {shortened(linecache.getline(*location).strip(), 120)}"
