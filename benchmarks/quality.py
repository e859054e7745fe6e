"""How far quantize="int8" moves a model's predictions of a public-domain text."""

from pathlib import Path

import numpy as np

import nxgraph as nx
from benchmarks import common, results, text
from benchmarks.common import GPT2, PYTHIA, SMOL
from benchmarks.tables import table, verdict
from nxgraph.nn.sampler import log_softmax

WINDOW = 512
MOST_KL, MOST_PERPLEXITY_CHANGE = 0.005, 0.01


def measure(model: str, windows: int) -> results.Figures:
    folder, divergences, losses = common.checkpoint(model), [], []
    with nx.load(folder) as exact, nx.load(folder, quantize="int8") as rounded:
        ids = exact.tokenizer("\n\n".join(text.paragraphs()), verbose=False).input_ids
        for start in range(0, min(windows, len(ids) // WINDOW) * WINDOW, WINDOW):
            window = ids[start : start + WINDOW]
            p, q = (log_softmax(each.logits(window)[:-1]) for each in (exact, rounded))
            divergences.append((np.exp(p) * (p - q)).sum(-1).mean())
            losses.append([-each[np.arange(WINDOW - 1), window[1:]].mean() for each in (p, q)])
    before, after = np.exp(np.mean(losses, 0)).tolist()
    return {
        "tokens": len(losses) * WINDOW,
        "kl": float(np.mean(divergences)),
        "before": before,
        "after": after,
    }


def render(folder: Path) -> str:
    rows = []
    for model, stored in results.load(folder, "quality").items():
        tokens, kl, before, after = (stored["int8"][name] for name in ("tokens", "kl", "before", "after"))
        met = kl <= MOST_KL and abs(after / before - 1) <= MOST_PERPLEXITY_CHANGE
        perplexities = [f"{before:.3f}", f"{after:.3f}", f"{after / before - 1:+.2%}"]
        rows.append([model, f"{tokens:,}", f"{kl:.5f}", *perplexities, verdict(met)])
    goal = f"KL ≤ {MOST_KL}, change ≤ {MOST_PERPLEXITY_CHANGE:.0%}"
    return table(["model", "tokens", "mean KL", "perplexity", "with int8", "change", goal], rows)


def main() -> None:
    parser = common.parser(__doc__, [SMOL, GPT2, PYTHIA])
    parser.add_argument("--windows", type=common.positive, default=5, help=f"of {WINDOW} tokens each")
    options = parser.parse_args()
    for model in options.models:
        results.store(options.results, "quality", model, "int8", measure(model, options.windows))
    print(render(options.results))


if __name__ == "__main__":
    main()
