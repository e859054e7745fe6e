"""The pass that moves the elementwise arithmetic between kernels into a kernel too.

In XLA, each such operation would end a chain, and its last bit could depend on the number of tokens.
"""

import math
from typing import NamedTuple

from nxgraph.backends.cpu.calls import TYPES, chain_kernel, rounded
from nxgraph.backends.cpu.linear import ACTIVATIONS
from nxgraph.graph import primitives
from nxgraph.graph.dtypes import FLOATS, float32
from nxgraph.graph.node import Node, Shape, Spec, ordered, transform
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.activations import activation_op

# These are numbered as in kernels/elementwise.h.
_ARITHMETIC = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]
_ARITHMETIC += ["negate", "abs", "exponential", "log", "sqrt", "rsqrt", "tanh", "logistic"]
_COMPARISONS = ["EQ", "NE", "LT", "LE", "GT", "GE"]
_OPCODES = ["input", "constant", "round", "activate", *_ARITHMETIC, *_COMPARISONS, "select"]
_RANK = 3  # Attention scores have more axes, and XLA fuses a score function with its integer arithmetic.
_DEEPEST = 32  # A longer line of operations is cut, so that no program repeats much of another.


class _View(NamedTuple):
    """Entries of the float32 array `base`, as numpy would describe them."""

    base: Node
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def whole(base: Node, shape: Shape) -> "_View":
        return _View(base, shape, tuple(math.prod(shape[n + 1 :]) for n in range(len(shape))))

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The size and the stride of each axis that has several entries."""
        return [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] > 1]

    @property
    def is_whole(self) -> bool:
        same_size = math.prod(self.shape) == math.prod(self.base.shape)
        return same_size and self.steps == _View.whole(self.base, self.shape).steps

    def moved(self, node: Node) -> "_View | None":
        """The view after a node that only moves entries, or None if they would have to be copied."""
        strides, offset = self.strides, self.offset
        if node.op == "slice":
            pairs = list(zip(node.attrs["bounds"], strides, strict=True))
            offset += sum(start * stride for (start, _, _), stride in pairs)
            strides = tuple(step * stride for (_, _, step), stride in pairs)
        elif node.op == "broadcast":
            kept = dict(zip(node.attrs["dimensions"], strides, strict=True))
            strides = tuple(kept.get(axis, 0) for axis in range(len(node.shape)))
        elif node.op == "reshape" and self.is_whole:
            return _View.whole(self.base, node.shape)
        elif node.op == "reshape":
            if [size for size, _ in self.steps] != [size for size in node.shape if size > 1]:
                return None
            left = (stride for _, stride in self.steps)
            strides = tuple(next(left) if size > 1 else 0 for size in node.shape)
        return _View(self.base, node.shape, strides, offset)


def _is_float(node: Node) -> bool:
    return isinstance(node.type, Spec) and node.dtype in FLOATS and 0 not in node.shape


def _moves(node: Node) -> bool:
    """Whether a node changes no value."""
    if node.op == "convert" and _is_float(node):
        return bool(node.attrs.get("exact")) or (node.dtype == float32 and _is_float(node.operands[0]))
    return node.op in ("slice", "broadcast", "reshape") and _is_float(node)


def _inputs(node: Node) -> tuple[Node, ...] | None:
    """The floats that a node is computed from, if the kernel can compute it."""
    if not _is_float(node) or len(node.shape) > _RANK or _moves(node):
        return None
    if node.op == "select" and node.operands[0].op == "compare":
        inputs = (*node.operands[0].operands, *node.operands[1:])
    elif node.op in _ARITHMETIC or node.op == "convert" or node.composite is activation_op:
        inputs = node.operands
    else:
        return None
    return inputs if all(map(_is_float, inputs)) else None


def _inline_activation(node: Node) -> Node | None:
    """An activation that the kernel lacks becomes its formula."""
    if node.composite is not activation_op or node.attrs["name"] in ACTIVATIONS:
        return None
    assert node.body
    return transform(node.body.outputs, {node.body.inputs[0]: node.operands[0]}.get)[0]


class _Program:
    """One call of the kernel. It reads the `views`, and computes all the other nodes that it needs."""

    def __init__(self, views: dict[Node, _View]) -> None:
        self._views = views
        self._instructions: list[tuple[float, ...]] = []
        self._inputs: list[_View] = []
        self._numbers: dict[Node, int] = {}

    def _add(self, opcode: str, *operands: float) -> int:
        self._instructions.append((_OPCODES.index(opcode), *operands, 0, 0, 0)[:4])
        return len(self._instructions) - 1

    def _read(self, view: _View) -> int:
        if view.base.op == "constant" and not view.base.shape:
            return self._add("constant", float(view.base.attrs["value"]))
        self._inputs.append(view)
        return self._add("input", len(self._inputs) - 1)

    def value(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = (
                self._read(self._views[node]) if node in self._views else self._compute(node)
            )
        return self._numbers[node]

    def _compute(self, node: Node) -> int:
        operands = [self.value(x) for x in node.operands]
        if node.op == "compare":
            return self._add(node.attrs["direction"], *operands)
        if node.body:
            result = self._add("activate", operands[0], ACTIVATIONS[node.attrs["name"]])
        else:
            result = operands[0] if node.op == "convert" else self._add(node.op, *operands)
        return result if node.dtype == float32 else self._add("round", result, TYPES[node.dtype])

    def call(self, node: Node) -> Node:
        """The float32 result of `node`."""
        self.value(node)
        shape, inputs = node.shape, self._inputs
        if all(view.is_whole for view in inputs):  # One long row is quicker than many short ones.
            shape = (math.prod(shape),)
            inputs = [_View.whole(view.base, shape) for view in inputs]
        missing = _RANK - len(shape)
        numbers: list[float] = [len(self._instructions), len(inputs), *[1] * missing, *shape]
        numbers += [number for instruction in self._instructions for number in instruction]
        numbers += [number for view in inputs for number in (view.offset, *[0] * missing, *view.strides)]
        operands = [Tensor(view.base) for view in inputs]
        (result,) = chain_kernel("elementwise", numbers, operands, [Spec(node.shape, float32)])
        result.node.operands[0].location = node.location
        return result.node


def _choose(nodes: list[Node], outputs: list[Node]) -> tuple[set[Node], set[Node], set[Node]]:
    """The nodes that depend on a kernel, those of them that move into this one, and those that it stores."""
    later, stored, depths = set[Node](), set(outputs), dict[Node, int]()
    for node in nodes:
        if node.op == "kernel" or any(x in later for x in node.operands):
            later.add(node)
            if inputs := _inputs(node):
                depths[node] = 1 + max(depths.get(x, 0) % _DEEPEST for x in inputs)
                stored.update([node] if depths[node] == _DEEPEST else [])
    for node in nodes:
        for x in () if node in depths or node.op == "compare" else node.operands:
            stored.update(x.operands if x.op == "compare" else [x])
    stored.update(x for node in outputs if node.op == "compare" for x in node.operands)
    return later, set(depths), stored


def absorb(outputs: list[Node]) -> list[Node]:
    """Replace elementwise operations on kernels' results, and slices that kernels read, by kernel calls."""
    if not any(node.op == "kernel" for node in ordered(outputs)):
        return outputs
    outputs = transform(outputs, _inline_activation)
    nodes = ordered(outputs)
    later, computed, stored = _choose(nodes, outputs)
    new, views, copies = dict[Node, Node](), dict[Node, _View](), dict[Node, Node]()

    def array(node: Node) -> Node:
        """A float32 array of a node's values, which a kernel reads with no XLA operation before it."""
        if node not in copies:
            view = views[node]
            if view.is_whole:
                copies[node] = primitives.reshape(view.base, node.shape)
            elif node in later and len(node.shape) <= _RANK:
                copies[node] = _Program(views).call(node)
            else:
                copies[node] = primitives.convert(new[node], float32)
        return copies[node]

    for node in nodes:
        is_call = node.op == "kernel"
        operands = [
            array(x) if is_call and x in later and _moves(x) and x.dtype == float32 else new[x]
            for x in node.operands
        ]
        new[node] = node.with_operands(tuple(operands)) if operands else node
        if node in computed:
            if node in stored:
                views[node] = _View.whole(result := _Program(views).call(node), node.shape)
                new[node] = rounded(Tensor(result), node.dtype).node
        elif _moves(node):
            (x,) = node.operands
            views[node] = views[x].moved(node) or _View.whole(array(x), node.shape)
        elif _is_float(node):
            is_scalar = node.op == "constant" and not node.shape
            views[node] = _View.whole(
                node if is_scalar else primitives.convert(new[node], float32), node.shape
            )
    return [new[node] for node in outputs]
