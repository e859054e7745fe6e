"""Carries the architectures that the driver has registered to Ray's workers."""

# cloudpickle has no types.
# mypy: disable-error-code="no-untyped-call"

import contextlib
import functools
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ray import cloudpickle

from nxgraph import registry
from nxgraph.errors import Error


@dataclass(frozen=True)
class Architectures:
    """Each model type's function, pickled to import its module and, for workers that lack it, as a copy."""

    pickles: Mapping[str, list[bytes]] = field(repr=False)

    @staticmethod
    def registered_here() -> "Architectures":
        pickles = {}
        for name in registry.registered():
            with contextlib.suppress(Error):  # A broken entry point matters only to a model that needs it.
                pickles[name] = _pickled(registry.lookup(name))
        return Architectures(pickles)

    def register(self) -> None:
        # Importing a module registers its functions, so all are imported before the driver's choice is made.
        functions = {name: _unpickled(name, pickles) for name, pickles in self.pickles.items()}
        for name, function in functions.items():
            registry.architecture(name)(function)


def _pickled(function: registry.Architecture) -> list[bytes]:
    pickles, module = [], sys.modules.get(getattr(function, "__module__", ""))
    with contextlib.suppress(Exception):  # Pickling runs the user's code, which can raise anything.
        pickles.append(cloudpickle.dumps(function))
        if module is None or module.__name__.startswith("nxgraph."):
            return pickles
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            try:
                pickles.append(cloudpickle.dumps(function))
            finally:
                cloudpickle.unregister_pickle_by_value(module)
    return pickles


def _unpickled(name: str, pickles: list[bytes]) -> Any:
    """The function. If it did not arrive, the result raises when a model needs it."""
    problem = "it cannot be pickled"
    for pickled in pickles:
        try:
            return pickle.loads(pickled)
        except Exception as error:
            problem = repr(error)
    return functools.partial(_refuse, name, problem)


def _refuse(name: str, problem: str, *_: object) -> NoReturn:
    raise Error(
        f"the architecture {name!r} cannot reach Ray's workers ({problem}): put it in a module, and send "
        'that with ray.init(runtime_env={"working_dir": "."})'
    )
