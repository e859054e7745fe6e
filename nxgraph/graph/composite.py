"""Named operations with a portable definition, which a backend may replace by a kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from nxgraph.graph.node import Body, Node
from nxgraph.graph.tensor import Tensor, placeholder, tensor
from nxgraph.graph.trace import current

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...])


def composite(definition: Callable[P, R]) -> Callable[P, R]:
    """Record calls of `definition` as single nodes that bear its name.

    Its tensor arguments, which are each device's own parts, become the node's operands, and the others
    its attributes. It must take every tensor it uses as an argument.
    """
    name = definition.__name__.lstrip("_")
    parameters = list(inspect.signature(definition).parameters)

    @functools.wraps(definition)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        trace = current()
        given = dict(zip(parameters, args, strict=False)) | kwargs
        operands = {key: tensor(value).node for key, value in given.items() if isinstance(value, Tensor)}
        attrs = {key: value for key, value in given.items() if key not in operands}
        key = (definition, *((key, node.spec) for key, node in operands.items()), *attrs.items())
        if key not in trace.bodies:
            inputs = {key: placeholder(node.spec) for key, node in operands.items()}
            result = cast(Callable[..., R], definition)(**inputs, **attrs)
            outputs = result if isinstance(result, tuple) else (result,)
            trace.bodies[key] = Body(
                tuple(inputs), tuple(x.node for x in inputs.values()), tuple(x.node for x in outputs)
            )
        body = trace.bodies[key]
        specs = [output.spec for output in body.outputs]
        node = Node(
            name, tuple(operands.values()), specs if specs[1:] else specs[0], attrs, trace.location, body
        )
        results = tuple(Tensor(result) for result in node.results())
        return cast(R, results if specs[1:] else results[0])

    return call
