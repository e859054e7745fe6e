"""The kernels under other instruction sets and thread counts, which are fixed when a process starts."""

import hashlib
import itertools
import os
import subprocess
import sys

import pytest
import test_attention_kernels as attention_tests
import test_kernels as kernel_tests
import test_packed_matrices as packing_tests

from nxgraph.backends.cpu import kernels
from nxgraph.native import library

# Those that this CPU runs, with the best last.
INSTRUCTION_SETS = [
    name.decode() for name in itertools.takewhile(bool, map(library().nxgraph_usable_isa, itertools.count()))
]


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def digest():
    """Of linear layers, prefill and decode that are large enough to be divided among threads."""
    results = kernel_tests.run(kernel_tests.block, kernel_tests.normal(200, 45))
    tokens = attention_tests.tokens_of([300])
    results.append(
        attention_tests.Layer().attend([300], [tokens[:295], *attention_tests.chunks(tokens[295:], 1)])
    )
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()


@pytest.mark.parametrize("threads", [1, 4 * os.cpu_count() + 1])
def test_results_do_not_depend_on_the_thread_count(threads):
    assert python(__file__, NXGRAPH_THREADS=str(threads)).split() == [str(threads), digest()]


@pytest.mark.parametrize("isa", INSTRUCTION_SETS[: INSTRUCTION_SETS.index(kernels().isa)])
def test_a_lesser_instruction_set(isa):
    check = f"from nxgraph.backends.cpu import kernels; assert kernels().isa == {isa!r}"
    # An extension such as "avx2_vnni" changes only the linear kernel.
    modules = [kernel_tests, packing_tests, *([] if "_" in isa else [attention_tests])]
    tests = f"import pytest; exit(pytest.main(['-xq', *{[module.__file__ for module in modules]!r}]))"
    python("-c", f"{check}; {tests}", NXGRAPH_ISA=isa)


if __name__ == "__main__":
    print(kernels().threads, digest())
