"""A loaded model: its size and limits, and what a step costs in each bucket."""

import math

from nxgraph.api.model import Model
from nxgraph.display.costs import cost
from nxgraph.display.markup import amount, card, code, counted, folded, note, table
from nxgraph.graph.node import total_bytes
from nxgraph.hlo import Module
from nxgraph.programs.buckets import Bucket
from nxgraph.programs.programs import Head, Programs

MOST_BUCKETS = 8  # each takes a trace of the whole model


def html(model: Model) -> str:
    programs, definition = model.programs, model.programs.definition
    buckets, head = programs.buckets.all(), programs.head(Head(1, 1, samples=False))
    steps = {bucket: programs.step(bucket, programs.pool_sizes) for bucket in _chosen(buckets)}
    weights = head.weights | next(iter(steps.values())).weights
    parameters = sum(math.prod(stored.shape) for stored in definition.manifest.declared.values())
    facts = {
        "Parameters": amount(parameters, ""),
        "Layers": len(programs.layers),
        "Width": f"{definition.hidden_size:,}",
        "Vocabulary": f"{model.vocab_size:,}",
        "Weights": amount(total_bytes(weights.values()), "B"),
        "Cache a token": amount(programs.token_bytes, "B"),
        "Max length": f"{model.max_length:,}",
        "Max batch": model.max_batch,
    }
    rows = [
        _row(module, bucket.tokens, f"{bucket.length:,}", amount(_cache_bytes(programs, bucket), "B"))
        for bucket, module in steps.items()
    ]
    columns = ["Bucket", "New tokens", "Length", "Matrix products", "Weights", "Cache read", "Collectives"]
    cut = f"{len(steps)} of {len(buckets)} buckets. " if len(steps) < len(buckets) else ""
    state = [model.config.model_type, f"{model.backend} × {model.tp}", model.dtype]
    return card(
        model.name,
        " · ".join(state + ["closed"] * model.engine.closed),
        table(list(facts), [list(facts.values())]),
        table(columns, [*rows, _row(head, 1, "", "", name="head, for each token chosen")]),
        note(
            f"{cut}Figures are for one device and a full bucket. ",
            code("model.lower(bucket)"),
            " shows a bucket's program.",
        ),
        folded(f"All {counted(len(buckets), 'bucket')}", note(code(", ".join(b.name for b in buckets)))),
    )


def _chosen(buckets: list[Bucket]) -> list[Bucket]:
    """All if they are few, and otherwise a spread of sizes at the shortest and the longest length."""
    if len(buckets) <= MOST_BUCKETS:
        return buckets
    lengths = sorted({buckets[0].length, buckets[-1].length})
    shapes, count = sorted({bucket[:2] for bucket in buckets}), MOST_BUCKETS // len(lengths)
    spread = dict.fromkeys(shapes[round(n * (len(shapes) - 1) / (count - 1))] for n in range(count))
    return [Bucket(*shape, length) for shape in spread for length in lengths]


def _cache_bytes(programs: Programs, bucket: Bucket) -> int:
    """Ragged attention stops at a layer's window. Other kinds gather the bucket's whole length."""
    ragged = programs.platform.ragged
    entries = sum(
        layer.heads * layer.width * min(bucket.length, (ragged and layer.window) or bucket.length)
        for layer in programs.layers
    )
    # Past the batch's size, a step's rows are tokens of the same sequences.
    return min(bucket.rows, programs.limits.max_batch) * entries * programs.cache_dtype.itemsize


def _row(module: Module, tokens: int, length: str, cache: str, name: str = "") -> list[object]:
    total, weights = cost(module.graph), amount(total_bytes(module.weights.values()), "B")
    return [
        name or code(module.name),
        tokens,
        length,
        amount(total.flops, "FLOP"),
        weights,
        cache,
        total.traffic,
    ]
