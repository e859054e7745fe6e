"""The module that nxgraph writes: what compile caches and Neuron's older XLA rely on."""

import inspect
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import nxgraph as nx
from nxgraph.api import building, loading
from nxgraph.backends.protocol import Bucketing, Platform
from nxgraph.hlo import Target

X = np.ones((5, 6))  # float64, as numpy's integers below are int64


def sample(x):
    y = nx.shard(x, 1)
    scores = nx.nn.softmax(y @ y.T + np.arange(5)) * nx.nn.rms_norm(None, y).max()
    return scores[np.array([1, 0])].argmax(1), nx.scatter(x, [1], 2.0), x.astype("bfloat16").sum(0), x


@pytest.fixture(scope="module")
def lowered():
    return nx.jit(sample, tp=4).lower(X)


def test_ids_are_small_and_unique_and_end_the_names(lowered):
    computations = lowered.module.parsed().computations
    parts = [*computations, *(instruction for each in computations for instruction in each.instructions)]
    assert len(computations) > 3
    assert sorted(part.id for part in parts) == list(range(1, len(parts) + 1))
    assert all(part.name.endswith(f".{part.id}") for part in parts)
    assert computations[-1].id == lowered.module.parsed().entry_computation_id


def test_no_type_is_64_bits_wide(lowered):
    assert set(re.findall(r"\b([a-z]+\d*)\[", lowered.text())) == {"f32", "bf16", "s32", "pred"}


def test_the_text_can_show_each_operations_line(lowered):
    first = sample.__code__.co_firstlineno
    lines = lowered.text(source=True).splitlines()
    for opcode, line in {"dot": first + 2, "scatter": first + 3, "rsqrt": first + 2}.items():
        (found,) = (text for text in lines if f" {opcode}(" in text)
        assert f'source_file="{__file__}" source_line={line}' in found
    assert __file__ not in lowered.text()


def test_the_bytes_depend_on_neither_source_locations_nor_the_hash_seed(lowered):
    for seed in (1, 2):
        script = (
            "import numpy as np, nxgraph as nx" + "\n" * seed + inspect.getsource(sample)
            + "print(nx.jit(sample, tp=4).lower(np.ones((5, 6))).module.fingerprint)"
        )  # fmt: skip
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output.strip() == lowered.module.fingerprint


def test_constants_of_every_type_survive():
    values = np.array([[0, 1, 100], [7, 0, 3]])
    types = ["bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16", "float32"]
    constants = [values.astype(dtype).T for dtype in types] + [
        -values.astype("int8"),
        np.float32([np.nan, -np.inf]),
    ]
    for got, expected in zip(nx.jit(lambda: constants)(), constants, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def test_a_graph_may_be_deeper_than_pythons_stack():
    def deep(x):
        for _ in range(2 * sys.getrecursionlimit()):
            x = -x
        return x

    assert nx.jit(deep).lower(X).text().count(" negate(") == 2 * sys.getrecursionlimit()


def test_a_70b_llama_at_tp_32_is_written_from_its_config_alone():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = {"model_type": "llama", "num_attention_heads": 64, "num_key_value_heads": 8, **sizes}
    programs = building.build_programs(
        loading.read_config(config), Platform(Target(tp=32), Bucketing.AHEAD_OF_TIME)
    )
    module = programs.step(next(iter(programs.buckets.all())))
    opcodes = [instruction.opcode for instruction in module.parsed().computations[-1].instructions]
    assert (opcodes.count("all-reduce"), opcodes.count("all-gather")) == (2 * 80 + 1, 0)
    held = sum(np.prod(spec.shape) for spec in module.weights.values())
    assert 69e9 / 32 < held < 1.1 * 69e9 / 32  # each of the 8 KV heads is on four devices
