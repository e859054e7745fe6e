"""A tiny config for each built-in family, and the switches that change its mathematics.

Every module of this package may define these dicts, keyed by model type, and they are gathered here:

- CONFIGS: the tiny config. Sizes are odd, so that nothing divides evenly among devices, pages or vector
  registers, and `vocab_size` is 101. Values that a model could get away with ignoring, such as a norm's
  epsilon, are far from their defaults.
- VARIANTS: named changes to it. Switches that do not interact share an entry, to keep the suite quick.
- REFUSED: changes that must raise an nx.Error, each under the words that the error must contain.
"""

import importlib
import pkgutil

WINDOW = 8


def _gathered(table):
    found = {}
    for module in pkgutil.iter_modules(__path__):
        entries = getattr(importlib.import_module(f"{__name__}.{module.name}"), table, {})
        assert not found.keys() & entries.keys(), f"{module.name} repeats a family in {table}"
        found |= entries
    return dict(sorted(found.items()))


CONFIGS, VARIANTS, REFUSED = map(_gathered, ("CONFIGS", "VARIANTS", "REFUSED"))
