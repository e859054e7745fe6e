"""The bytes of exported programs change only on purpose, as each change outdates users' compiled folders.

To store new hashes: python tests/neuron/test_program_hashes.py
"""

import hashlib
import json
import tempfile
from pathlib import Path

import pytest

import nxgraph as nx
from nxgraph.backends.neuron.bundle import VERSION

STORED = Path(__file__).with_name("program_hashes.json")
# These configs are not shared with other tests, so that only a change to nxgraph changes a hash.
SIZES = dict(
    vocab_size=101,
    hidden_size=48,
    intermediate_size=56,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)
CASES = {
    "llama-tp2": (dict(model_type="llama"), dict(tp=2, dtype="bfloat16")),
    "int8": (dict(model_type="llama"), dict(quantize="int8")),
    "window": (dict(model_type="mistral", sliding_window=8), {}),
    "experts": (dict(model_type="mixtral", num_local_experts=4, num_experts_per_tok=2), {}),
    "lfm2": (dict(model_type="lfm2", full_attn_idxs=[1], block_auto_adjust_ff_dim=False), {}),
}
ADVICE = (
    "The exported programs have changed, so folders compiled earlier no longer match them. If that is "
    "intended, it needs a new format version: raise VERSION in nxgraph/backends/neuron/bundle.py, unless no "
    "release has written the current one yet. Then run: python tests/neuron/test_program_hashes.py"
)


def hashes(case):
    config, options = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        paths = nx.neuron.export(SIZES | config, "inf2", folder, max_batch=2, **options)
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@pytest.mark.parametrize("case", CASES)
def test_the_programs_are_those_of_this_format_version(case):
    stored = json.loads(STORED.read_text())
    assert (VERSION, hashes(case)) == (stored["version"], stored["hashes"][case]), ADVICE


if __name__ == "__main__":
    current = {"version": VERSION, "hashes": {case: hashes(case) for case in CASES}}
    STORED.write_text(json.dumps(current, indent=1) + "\n")
