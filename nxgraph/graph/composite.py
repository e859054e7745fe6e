"""Named operations with a portable definition, which a backend may replace by a kernel."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from nxgraph.graph.node import Body, Node
from nxgraph.graph.tensor import Tensor, placeholder, tensor
from nxgraph.graph.trace import current

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...])


def composite(definition: Callable[P, R], *, by_size: bool = False) -> Callable[P, R]:
    """Record calls of `definition` as single nodes that bear its name.

    Its tensor arguments, which are each device's own parts, become the node's operands, and the others
    its attributes. It must take every tensor it uses as an argument. With `by_size`, it may choose its method
    by its operands' sizes, and is traced again for each bucket.
    """
    name = definition.__name__.lstrip("_")
    parameters = list(inspect.signature(definition).parameters)

    def body_for(names: tuple[str, ...], attrs: dict[str, Any], operands: Sequence[Node]) -> Body:
        bodies, specs = current().bodies, [node.spec for node in operands]
        key = (definition, names, *specs, *attrs.items())
        if key not in bodies:
            inputs = {name: placeholder(spec) for name, spec in zip(names, specs, strict=True)}
            result = cast(Callable[..., R], definition)(**inputs, **attrs)
            outputs = result if isinstance(result, tuple) else (result,)
            bodies[key] = Body(
                names,
                tuple(x.node for x in inputs.values()),
                tuple(x.node for x in outputs),
                functools.partial(body_for, names, attrs) if by_size else None,
            )
        return bodies[key]

    @functools.wraps(definition)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        operands = {key: tensor(value).node for key, value in given.items() if isinstance(value, Tensor)}
        attrs = {key: value for key, value in given.items() if key not in operands}
        nodes = tuple(operands.values())
        body = body_for(tuple(operands), attrs, nodes)
        specs = [output.spec for output in body.outputs]
        node = Node(name, nodes, specs if len(specs) > 1 else specs[0], attrs, current().location, body)
        results = tuple(Tensor(result) for result in node.results())
        return cast(R, results if len(specs) > 1 else results[0])

    return call
