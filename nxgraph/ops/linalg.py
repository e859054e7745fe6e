"""Linear algebra, built from matrix products."""

from nxgraph.errors import Error
from nxgraph.graph.dtypes import float32
from nxgraph.graph.tensor import Operand, Tensor
from nxgraph.graph.trace import op
from nxgraph.ops import collectives, shapes
from nxgraph.ops.elementwise import typed, where


def _triangular_inverse(a: Tensor, lower: bool, unit_diagonal: bool) -> Tensor:
    """Invert ever larger blocks on the diagonal, doubling their size in each round.

    If X inverts the blocks of one size, and C holds the entries that join them in pairs, then X - X C X
    inverts the pairs. Every X is a part of the final inverse, so unlike the powers of `a` in a Neumann
    series, it never outgrows the result.
    """
    size = a.shape[-1]
    column = shapes.arange(size)
    row = column[:, None]
    inverse = where(row == column, shapes.ones_like(a) if unit_diagonal else 1 / a, 0)
    block = 1
    while block < size:
        first, second = (column // block, row // block) if lower else (row // block, column // block)
        joining = where((first % 2 == 0) & (second == first + 1), a, 0)
        is_identity = unit_diagonal and block == 1
        inverse = inverse - (joining if is_identity else inverse @ joining @ inverse)
        block *= 2
    return inverse


@op
def solve_triangular(a: Operand, b: Operand, *, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """Solve `a @ x = b` in float32, for `a` of `[..., n, n]` and `b` of `[n]` or `[..., n, k]`.

    Only one triangle of `a` is read, and with `unit_diagonal` its diagonal is taken to be 1.
    """
    a, b = typed("solve_triangular", "floats", a, b)
    if a.ndim < 2 or not b.ndim or not a.shape[-2] == a.shape[-1] == b.shape[-min(b.ndim, 2)]:
        raise Error(f"solve_triangular takes [..., n, n] and either [n] or [..., n, k], not {a} and {b}")
    collectives.require_whole(a, [a.ndim - 2, a.ndim - 1], "invert")
    inverse = _triangular_inverse(a.astype(float32), lower, unit_diagonal)
    return (inverse @ b.astype(float32)).astype(a.dtype)
