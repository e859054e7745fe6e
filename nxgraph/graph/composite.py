"""`nx.composite`: an operation with a portable definition, which a platform may replace by a kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast, get_args, overload

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph.node import Body, Location, Node, Operation, Spec, ordered, transform
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.tensor import Tensor, placeholder, tensor
from nxgraph.graph.trace import Trace, current, mistake, op

PlatformName: TypeAlias = Literal["cpu", "gpu", "neuron"]
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...])
F = TypeVar("F", bound=Callable[..., Any])


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, type | np.generic)


def _cache_key(value: Any) -> tuple[Any, ...]:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0. Raises TypeError for an unhashable value."""
    if isinstance(value, tuple):
        return type(value), *map(_cache_key, value)
    if isinstance(value, Tensor):
        raise TypeError
    hash(value)
    return type(value), value.hex() if isinstance(value, float) else value


def results_of(result: Any, source: str) -> list[Tensor]:
    """The tensors that a definition or a lowering returned. `source` names that function."""
    results = result if isinstance(result, tuple | list) else [result]
    if not results or not all(map(_is_array, results)):
        raise Error(f"{source} must return a tensor or a tuple of tensors, not {result!r}")
    return [tensor(x) for x in results]


class Composite(Operation, Generic[R]):
    """An operation that is one node of the graph. `nx.composite` makes it."""

    def __init__(
        self, definition: Callable[..., R], *, elementwise: bool = False, by_size: bool = False
    ) -> None:
        """A `by_size` definition picks its method by the number of tokens, and is traced for each bucket.

        That happens after loading, so it is for the built-in layers only.
        """
        if not callable(definition):
            raise mistake(f"nx.composite takes a function, not {definition!r}")
        functools.update_wrapper(self, definition, updated=())
        super().__init__(getattr(definition, "__name__", "composite").lstrip("_").removesuffix("_op"))
        self.definition, self._elementwise, self._by_size = definition, elementwise, by_size
        self._signature = inspect.signature(definition)
        parameters = self._signature.parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY) for p in parameters):
            raise mistake(f"{self.name} cannot take *args or use `/`: a composite's arguments have names")
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}
        self._takes_any_keyword = len(self._defaults) < len(parameters)

    def __repr__(self) -> str:
        return f"<composite {self.name}, with lowerings for {', '.join(self.lowerings) or 'no platform'}>"

    def lowering(self, platform: PlatformName) -> Callable[[F], F]:
        """Return a decorator that registers how `platform` computes this operation.

        The function takes the definition's arguments. It returns tensors of the same shapes and types as the
        definition does, or None to keep the definition. It replaces any earlier one, in later loads and jits.
        """
        if platform not in get_args(PlatformName):
            raise mistake(f"a lowering is for one of {', '.join(get_args(PlatformName))}, not {platform!r}")

        def register(function: F) -> F:
            try:
                inspect.signature(function).bind(**self._defaults)
            except TypeError as error:
                names = ", ".join(self._defaults)
                raise mistake(f"a lowering of {self.name} must take the arguments {names}: {error}") from None
            self.lowerings[platform] = function
            return function

        return register

    @op
    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        arguments = self._bind(args, kwargs)
        operands = {name: tensor(value) for name, value in arguments.items() if _is_array(value)}
        attrs = {name: value for name, value in arguments.items() if name not in operands}
        sharding = self._common_sharding(list(operands.values()))
        if not sharding and any(x.sharding for x in operands.values()):
            return self._inline(operands | attrs)
        nodes = tuple([x.node for x in operands.values()])
        body = self._body(tuple(operands), nodes, attrs)
        for lookup in body.lookups:  # The check of a model's tables needs them in terms of its own inputs.
            (indices,) = transform([lookup.indices], dict(zip(body.inputs, nodes, strict=True)).get)
            current().lookups.append(lookup._replace(indices=indices))
        specs = [output.spec for output in body.outputs]
        if sharding and any(spec.shape != max((x.shape for x in nodes), key=len) for spec in specs):
            raise Error(
                f"{self.name} is declared elementwise, but its results differ from its operands in shape"
            )
        type = specs if body.returns_tuple else specs[0]
        node = Node("composite", nodes, type, attrs, current().location, body)
        results = tuple([Tensor(result, sharding) for result in node.results()])
        return cast(R, results if body.returns_tuple else results[0])

    def deferred(
        self,
        operands: dict[str, Node],
        attrs: dict[str, Any],
        type: Spec | list[Spec],
        location: Location | None,
    ) -> Node:
        """A node for a fusion pass, which knows its type. The definition is traced only if it is kept."""
        names = tuple(operands)
        body = Body(self, names, (), (), isinstance(type, list), functools.partial(self._body, names))
        return Node("composite", tuple(operands.values()), type, attrs, location, body)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument by name. This is much quicker than `Signature.bind`, which only words the error."""
        given = dict(zip(self._positional, args, strict=False), **kwargs)
        arguments = self._defaults | given
        if (
            len(given) < len(args) + len(kwargs)
            or (len(arguments) > len(self._defaults) and not self._takes_any_keyword)
            or any(value is inspect.Parameter.empty for value in arguments.values())
        ):
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                raise Error(f"cannot call {self.name}: {error}") from None
        return arguments

    def _common_sharding(self, operands: Sequence[Tensor]) -> Sharding | None:
        """The operands' sharding, if each device can apply the operation to its own parts of them."""
        if not self._elementwise:
            return None
        kinds = {(x.shape, x.sharding) for x in operands if x.shape}
        return kinds.pop()[1] if len(kinds) == 1 else None

    def _inline(self, arguments: Mapping[str, Any]) -> R:
        """Run the definition in the caller's trace, where each of its operations handles the sharding."""
        trace = current()
        outer, trace.location = trace.location, None
        try:
            result = self.definition(**arguments)
        finally:
            trace.location = outer
        results = results_of(result, self.name)
        return cast(R, tuple(results) if isinstance(result, tuple | list) else results[0])

    def _body(self, names: tuple[str, ...], operands: Sequence[Node], attrs: dict[str, Any]) -> Body:
        """The traced definition. Calls with the same operand types and attributes share it."""
        parts: list[Any] = [self, names, *[node.spec for node in operands]]
        for name, value in attrs.items():
            try:
                parts += [name, _cache_key(value)]
            except TypeError:
                raise Error(
                    f"{self.name}'s argument {name!r} must be one tensor or array, or a hashable value "
                    f"with no tensor in it, not {value!r}"
                ) from None
        bodies, key = current().bodies, tuple(parts)
        if not (body := bodies.get(key)):
            body = bodies[key] = self._trace(names, operands, attrs)
        return body

    def _trace(self, names: tuple[str, ...], operands: Sequence[Node], attrs: dict[str, Any]) -> Body:
        """Each device runs the body on its own operands, so it gets a trace of its own, for one device."""
        outer = current()
        with Trace(1, outer.symbols) as trace:
            trace.bodies = outer.bodies
            arguments = {name: placeholder(node.spec) for name, node in zip(names, operands, strict=True)}
            try:
                result = self.definition(**arguments, **attrs)
                outputs = tuple(x.node for x in results_of(result, self.name))
            except Error:
                if captured := self._captured_tensor():
                    raise self._closure_error(f"the tensor {captured!r}") from None
                raise
        if trace.taps:
            raise Error(f"{self.name} cannot call nx.tap, as a kernel may replace it: tap its result")
        if any(node.op == "weight" for node in ordered(outputs)):
            raise self._closure_error("a weight")
        inputs = tuple(x.node for x in arguments.values())
        retrace = functools.partial(self._body, names) if self._by_size else None
        return Body(
            self, names, inputs, outputs, isinstance(result, tuple | list), retrace, tuple(trace.lookups)
        )

    def _captured_tensor(self) -> str | None:
        """The name of a tensor that the definition closes over."""
        if not inspect.isfunction(self.definition):
            return None
        variables = inspect.getclosurevars(self.definition).nonlocals
        return next((name for name, value in variables.items() if isinstance(value, Tensor)), None)

    def _closure_error(self, what: str) -> Error:
        return Error(f"{self.name} closes over {what}: a composite takes every tensor as an argument")


@overload
def composite(definition: Callable[..., R], /, *, elementwise: bool = ...) -> Composite[R]: ...
@overload
def composite(*, elementwise: bool = ...) -> Callable[[Callable[..., R]], Composite[R]]: ...
def composite(definition: Any = None, /, *, elementwise: bool = False) -> Any:
    """Make an operation from a function of tensors. `@operation.lowering(platform)` then gives it a kernel.

    Tensors and arrays among its arguments are operands. The other arguments are attributes, and must be
    hashable. If an operand is split among devices, the definition runs and no lowering does, unless the
    operation is `elementwise` and its operands are split alike.
    """
    if definition is None:
        return functools.partial(composite, elementwise=elementwise)
    return Composite(definition, elementwise=elementwise)
