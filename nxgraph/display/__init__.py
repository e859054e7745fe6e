"""How nxgraph's objects look in a notebook: self-contained HTML, with no scripts.

Each `_repr_html_` imports its module from here when it is called, so nothing else depends on this package.
"""
