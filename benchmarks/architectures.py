"""Hybrids and a mixture of experts, beside a Llama that does as much work and beside llama.cpp."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common, results
from benchmarks.contestants import Entry, Job, Remote
from benchmarks.speed import PAUSE, TRIALS, Turn, fastest, summary
from benchmarks.speed_rows import ENTRIES
from benchmarks.tables import speed, table
from nxgraph.cli.workloads import WORKLOADS, Workload

MODELS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "tie_word_embeddings": True,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,  # The published config adjusts 6,656 to that.
        "num_hidden_layers": 16,
        "layer_types": ["full_attention" if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "tie_word_embeddings": True,
    },
    "Qwen3-MoE-A100M": {
        "model_type": "qwen3_moe",
        "vocab_size": 32000,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    },
}
# After a first turn of 512 tokens and its answer, the time to the first token of the next answer.
_SECOND_TURN = Workload("32 tokens of a second turn", 1, 32, 0)
ROWS = {"decode": WORKLOADS["decode"], "prefill": WORKLOADS["prefill"], "second-turn": _SECOND_TURN}
_OURS, _LLAMA, _PEERS = "nxgraph", "nxgraph on the Llama", ("llama.cpp F16", "llama.cpp BF16")
_MAX_ERROR = 0.002  # of llama.cpp's F16 logits, relative to their size
_MAX_IMBALANCE = 2.5  # the busiest expert's tokens over the mean


def check(folder: Path, settings: dict[str, Any], with_peer: bool) -> results.Figures:
    """Make sure that tokens spread over the experts, and that llama.cpp computes what transformers does."""
    from benchmarks import random_models

    length = ROWS["prefill"].prompt if "num_experts" in settings else 80
    tokens = np.random.default_rng(0).integers(settings["vocab_size"], size=length).tolist()
    expected, imbalance = random_models.reference(folder, tokens)
    if imbalance and imbalance > _MAX_IMBALANCE:
        raise SystemExit(f"an expert of {folder.name} gets {imbalance:.1f} times its share of tokens")
    error = None
    if with_peer:
        from benchmarks.contestants import llama

        found = llama.last_logits(str(folder), "F16", tokens, 4)
        error = float(np.linalg.norm(found - expected[-4:]) / np.linalg.norm(expected[-4:]))
        if not error < _MAX_ERROR:
            raise SystemExit(
                f"llama.cpp's logits for {folder.name} are {error:.1%} off those of transformers"
            )
    return {"imbalance": imbalance, "peer_error": error}


def _sample(
    remote: Remote, turn: Turn, row: Workload, prompts: list[list[int]], model: dict[str, Any]
) -> float:
    if row is _SECOND_TURN:
        (first,) = ROWS["prefill"].prompts(model["vocab_size"])
        (answer,) = remote.run(Job([first], 16)).tokens
        prompts = [first + answer + prompts[0]]
    time.sleep(PAUSE)
    seconds, (tokens,) = remote.run(Job(prompts, row.steps), **turn.settings)
    if "num_experts" in model and turn.label != _LLAMA and len(set(tokens)) < len(tokens) / 2:
        return _sample(
            remote, turn, row, row.prompts(model["vocab_size"]), model
        )  # A loop reuses its experts.
    return (row.steps or row.prompt) / seconds


def race(remotes: dict[str, Remote], row: Workload, model: dict[str, Any], rounds: int) -> results.Figures:
    """Take turns on new prompts. The first round warms up, and only a peer's best settings run to the end."""
    labels = [_OURS, _LLAMA] if row is _SECOND_TURN else list(remotes)
    turns = [Turn(x, each) for x in labels for each in (ENTRIES[x].settings if x in _PEERS else [{}])]
    for n in range(-1, rounds):
        turns = fastest(turns) if n == TRIALS else turns
        prompts = row.prompts(model["vocab_size"])
        for turn in turns:
            sample = _sample(remotes[turn.label], turn, row, prompts, model)
            turn.speeds += [sample] if n >= 0 else []
    return summary(turns)


def measure(name: str, rows: Sequence[str], rounds: int, with_peer: bool, folder: Path) -> None:
    from benchmarks import random_models  # It imports torch, which the report does not need.

    model, llama = MODELS[name], random_models.matching_llama(MODELS[name])
    own_folder = random_models.checkpoint(name, model)
    llama_folder = random_models.checkpoint(f"Llama-like-{name}", llama)
    facts = check(own_folder, model, with_peer) | {
        "work": {
            label: random_models.work(each, ROWS["prefill"].prompt)._asdict()
            for label, each in ((_OURS, model), (_LLAMA, llama))
        },
        "llama_mlp": llama["intermediate_size"],
    }
    print(name, facts, flush=True)
    ours = Entry("ours", {"draft": None})
    entries = {_OURS: (ours, own_folder), _LLAMA: (ours, llama_folder)}
    entries |= {label: (ENTRIES[label], own_folder) for label in _PEERS if with_peer}
    with ExitStack() as stack:
        remotes = {
            x: stack.enter_context(closing(Remote(entry, str(path)))) for x, (entry, path) in entries.items()
        }
        for row in rows:
            if ROWS[row] is not _SECOND_TURN or "layer_types" in model:
                figures = race(remotes, ROWS[row], model, rounds)
                peers = ["llama-cpp-python"] * with_peer
                results.store(folder, "architectures", name, row, figures | facts, *peers)
                print(name, row, {x: round(value, 1) for x, value in figures["speeds"].items()}, flush=True)


def _speed_cells(speeds: dict[str, float]) -> list[str]:
    ours, llama = speeds[_OURS], speeds[_LLAMA]
    cells = [speed(ours), speed(llama), f"{ours / llama:.2f}x"]
    if peer := max((label for label in _PEERS if label in speeds), key=speeds.__getitem__, default=None):
        return [*cells, f"{speed(speeds[peer])} {peer.split()[1]}", f"{ours / speeds[peer]:.2f}x"]
    return [*cells, "", ""]


def render(folder: Path) -> str:
    rows = [
        [model, row.title, *_speed_cells(stored[name]["speeds"])]
        for model, stored in results.load(folder, "architectures").items()
        for name, row in ROWS.items()
        if name in stored
    ]
    return table(["model", "tokens per second", "nxgraph", "its Llama", "ratio", "llama.cpp", "ratio"], rows)


def render_work(folder: Path) -> str:
    """How closely each Llama matches its model."""
    rows = []
    for model, stored in results.load(folder, "architectures").items():
        figures = max(stored.values(), key=lambda figures: figures["date"])
        both = [figures["work"][label] for label in (_OURS, _LLAMA)]
        counts = [f"{work[name] / 1e6:,.0f}" for name in ("active_bytes", "operations") for work in both]
        rows.append([model, *counts, f"{figures['llama_mlp']:,}"])
    header = [
        "model",
        "MB per decode step",
        "its Llama",
        "MFLOP per prompt token",
        "its Llama",
        "its Llama's MLP",
    ]
    return table(header, rows)


def main() -> None:
    parser = common.parser(__doc__, [], ROWS, rounds=5)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS), help="what to run")
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    options = parser.parse_args()
    for name in options.models:
        measure(name, options.rows, options.rounds, not options.no_peer, options.results)
    print(render_work(options.results), render(options.results), sep="\n\n")


if __name__ == "__main__":
    main()
