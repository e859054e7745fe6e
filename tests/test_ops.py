"""Every operation against numpy, on whole operands and on split ones."""

import zlib

import numpy as np
import pytest
from op_cases import CASES, assert_equals_reference, examples
from splitting import Poisoned

import nxgraph as nx

# These move entries along an axis, so they may refuse a split one. The rest take any one split operand.
MAY_REFUSE = {
    *("reshape", "flip", "concatenate", "chunk", "pad", "cumsum", "scatter"),
    *("basic_indexing", "advanced_indexing"),
}


def splittable(call):
    return [n for n, x in enumerate(call.arrays) if x.ndim and x.size]


def test_every_operation_has_a_case():
    graph = {
        name
        for name in nx.__all__
        if getattr(getattr(nx, name), "__module__", "").startswith("nxgraph.graph")
    }
    assert len(graph) > 80
    assert graph - set(CASES) == {"Tensor", "Weights", "heads", "split"}


@pytest.mark.parametrize("name", CASES)
def test_operation_equals_numpy(name):
    function, batch = CASES[name].function, examples(CASES[name].calls, CASES[name].count)
    run = nx.jit(lambda arrays: [call.on(function, own) for call, own in zip(batch, arrays, strict=True)])
    for call, result in zip(batch, run([call.arrays for call in batch]), strict=True):
        assert_equals_reference(name, call, result)


def some_split(array, tp, random):
    """`array` split along some axis: evenly, as query heads, or as key-value heads that may be copied."""
    axis = int(random.integers(array.ndim))
    size = array.shape[axis]
    groups = int(random.choice([n for n in range(1, size + 1) if size % n == 0]))
    splits = [nx.split(size), nx.heads(size, groups)[0], nx.heads(4 * size, size)[1]]
    return Poisoned(array, axis, splits[random.integers(3)], tp)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("zeros", "ones", "full", "arange")])
def test_split_operands_give_the_same_result(name):
    """The calls take turns at tp 2, 3 and 4, with one operand split, or at times several."""
    random, function = np.random.default_rng(zlib.crc32(name.encode())), CASES[name].function
    calls = examples(CASES[name].calls.filter(splittable), CASES[name].count)

    def attempt(call, splits, arrays):
        operands = [splits[n].tensor(x) if n in splits else x for n, x in enumerate(arrays)]
        try:
            return call.on(function, operands)
        except nx.Error as error:
            assert name in MAY_REFUSE or len(splits) > 1
            assert "nx.replicate(x)" in str(error)
            return None

    for turn, tp in enumerate(random.permutation([2, 3, 4]).tolist()):
        batch, splits, arguments = calls[turn::3], [], []
        for call in batch:
            chosen = random.permutation(splittable(call))[: random.choice([1, 1, 2])].tolist()
            splits.append(own := {n: some_split(call.arrays[n], tp, random) for n in chosen})
            arguments.append([own[n].parts if n in own else x for n, x in enumerate(call.arrays)])
        run = nx.jit(lambda arguments, *, b=batch, s=splits: list(map(attempt, b, s, arguments)), tp=tp)
        for call, result in zip(batch, run(arguments), strict=True):
            if result is not None:
                assert_equals_reference(name, call, result)
