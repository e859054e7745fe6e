"""Where a step's tokens and its layers' state lie in the pools."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from nxgraph.graph.dtypes import DType
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.state import PageLayout, Policy
from nxgraph.ops import indexing
from nxgraph.ops.shapes import concatenate


class RunLayout(enum.Enum):
    """What a bucket promises about its runs."""

    ANY = enum.auto()
    ONE = enum.auto()  # All the tokens are one run.
    INDEPENDENT = enum.auto()  # Each token is a run, and no two belong to one sequence.
    SEQUENTIAL = enum.auto()  # Each token is a run, which may start from the state of the token before it.


class Runs(NamedTuple):
    """A run is consecutive tokens that start from the state in one slot, and leave their state in one slot.

    Each token has the numbers of its run. All three are 0 for padding.
    """

    sources: Tensor  # 0 at the start of a sequence
    destinations: Tensor
    ends: Tensor  # the index that follows the run's last token


class StepInputs(NamedTuple):
    """A step's integers, as tensors. Each policy that keeps tokens has its own slots and block tables."""

    ids: Tensor
    positions: Tensor
    lengths: Tensor
    sequences: Tensor | None  # each token's row of the block tables, or None in a prefill of one sequence
    slots: Mapping[Policy, Tensor]  # where each token is written, counted over all of a pool's pages
    block_tables: Mapping[Policy, Tensor]  # [sequences, pages]
    runs: Runs | None = None  # for a recurrent model
    run_layout: RunLayout = RunLayout.ANY
    has_loops: bool = True  # whether the platform compiles a loop


class Pool(NamedTuple):
    """Where one layer's state lies among the buffers of a step."""

    buffer: int
    first_head: int  # Layers that share a buffer each have some of its heads.
    policy: Policy
    layout: PageLayout
    dtype: DType  # of its entries, whose bits the buffer may hold as integers


def write_tokens(pool: Tensor, slots: Tensor, entries: Tensor) -> Tensor:
    """Write each token at its slot of a token-major pool."""
    if len(slots) == 1:  # For a one-row scatter, XLA would copy the whole pool for each of its readers.
        slots, entries = concatenate([slots, slots]), concatenate([entries, entries])
    return indexing.scatter_rows(pool.reshape(-1, *entries.shape[1:]), slots, entries).reshape(pool.shape)
