"""einsum and matmul."""

import string
from collections import Counter

import numpy.typing as npt

from nxgraph.errors import Error
from nxgraph.graph import dtypes, primitives
from nxgraph.graph.tensor import Operand, Tensor, tensor
from nxgraph.graph.trace import op
from nxgraph.ops import collectives, elementwise, shapes
from nxgraph.ops.broadcasting import broadcast_to


def _parse(equation: str, operands: list[Tensor]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result, with digits for the axes of "..."."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    mismatch = Error(f"einsum {equation!r} does not fit {operands}")
    if len(terms) != len(operands) or set((left + result).replace("...", "")) - set(
        string.ascii_letters + ","
    ):
        raise mismatch
    spare = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    dots = string.digits[: max(0, *spare)]
    terms = [term.replace("...", dots[len(dots) - n :]) for term, n in zip(terms, spare, strict=True)]
    counts = Counter("".join(terms))
    once = sorted(label for label, count in counts.items() if count == 1 and label not in dots)
    result = result.replace("...", dots) if arrow else dots + "".join(once)
    ranks_differ = [len(term) for term in terms] != [x.ndim for x in operands]
    if ranks_differ or len(set(result)) < len(result) or set(result) - set(counts):
        raise mismatch
    return terms, result


def _sum_unneeded(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    """Take the diagonal of each repeated label, and sum over the labels that are not needed."""
    for second, label in reversed(list(enumerate(labels))):
        if (first := labels.index(label)) < second:
            index = shapes.arange(x.shape[first])
            a, b = (index.reshape(-1, *[1] * (x.ndim - axis - 1)) for axis in (first, second))
            x, labels = elementwise.where(a == b, x, 0).sum(second), labels[:second] + labels[second + 1 :]
    dropped = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(dropped) if dropped else x, "".join(label for label in labels if label in needed)


def _dot(a: Tensor, left: str, b: Tensor, right: str, needed: str) -> tuple[Tensor, str]:
    batch = [label for label in left if label in right and label in needed]
    summed = [label for label in left if label in right and label not in needed]
    labels = "".join(batch + [label for label in left + right if (label in left) != (label in right)])
    splits = {(term[x.sharding.axis], x.sharding) for x, term in ((a, left), (b, right)) if x.sharding}
    if len({(label, sharding.partition) for label, sharding in splits}) > 1:
        raise collectives.ambiguous([a, b])
    split_label, sharding = splits.pop() if splits else ("", None)

    def local(x: Tensor, term: str) -> Tensor:
        if sharding and split_label in term:
            x = collectives.resharded(x, sharding.at(term.index(split_label)))
        return collectives.masked(x, 0) if split_label in summed else x.local

    a, b = local(a, left), local(b, right)
    numbers = [[term.index(label) for label in group] for group in (summed, batch) for term in (left, right)]
    node = primitives.dot(a.node, b.node, contracting=numbers[:2], batch=numbers[2:])
    if split_label in summed:
        return collectives.summed(Tensor(node)), labels
    return Tensor(node, sharding and sharding.at(labels.index(split_label))), labels


@op
def einsum(equation: str, *operands: Operand, dtype: npt.DTypeLike | None = None) -> Tensor:
    """numpy's einsum. Floats accumulate in float32; the result has the operands' type, or `dtype`."""
    if not isinstance(equation, str) or not operands:
        raise Error('einsum takes an equation and its operands, as in einsum("ij,jk->ik", a, b)')
    tensors = elementwise.promoted(*operands)
    terms, result = _parse(equation, tensors)
    if tensors[0].dtype == dtypes.bool_:
        raise Error(f"cannot multiply {tensors}: convert with .astype")
    sizes: dict[str, int] = {}
    for term, x in zip(terms, tensors, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            known = sizes.setdefault(label, size)
            if size != known and not (label.isdigit() and 1 in (size, known)):
                raise Error(
                    f"cannot multiply {' and '.join(map(str, tensors))}: sizes {known} and {size} meet"
                )
            sizes[label] = known if size == 1 else size
    tensors = [broadcast_to(x, [sizes[i] for i in term]) for term, x in zip(terms, tensors, strict=True)]
    total, labels = _sum_unneeded(tensors[0], terms[0], "".join(terms[1:]) + result)
    for n in range(1, len(terms)):
        later = "".join(terms[n + 1 :]) + result
        other, term = _sum_unneeded(tensors[n], terms[n], labels + later)
        total, other = elementwise.promoted(total, other)
        total, labels = _dot(total, labels, other, term, later)
    total = shapes.transpose(total, [labels.index(label) for label in result])
    return total.astype(tensors[0].dtype if dtype is None else dtype)


@op
def matmul(a: Operand, b: Operand) -> Tensor:
    """Compute `a @ b`. Floats accumulate in float32."""
    a, b = tensor(a), tensor(b)
    if not a.ndim or not b.ndim:
        raise Error(f"cannot multiply {a} and {b} as matrices: use * for a scalar")
    if b.ndim <= 2:
        return einsum("...k,kn->...n" if b.ndim == 2 else "...k,k->...", a, b)
    return einsum("k,...kn->...n" if a.ndim == 1 else "...mk,...kn->...mn", a, b)


@op
def outer(a: Operand, b: Operand) -> Tensor:
    """Multiply each entry of `a` by each entry of `b`, giving a matrix."""
    return tensor(a).reshape(-1)[:, None] * tensor(b).reshape(-1)
