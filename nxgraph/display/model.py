"""A loaded model: its size and limits, and what a step costs in each bucket."""

import math
from collections import defaultdict

from nxgraph.api.model import Model
from nxgraph.api.neuron_fit import Largest
from nxgraph.backends.protocol import Bucketing
from nxgraph.display.costs import cost
from nxgraph.display.markup import card, code, counted, folded, note, table
from nxgraph.display.neuron import estimates
from nxgraph.graph.recipes import weight_bytes, weights_of
from nxgraph.hlo import Module
from nxgraph.neuron.program_costs import typical_costs
from nxgraph.nn.state import SNAPSHOTS
from nxgraph.programs.buckets import Bucket
from nxgraph.programs.programs import Programs
from nxgraph.util.units import format_amount, format_bytes

MOST_BUCKETS = 8  # Each one lowers the whole model.


def html(model: Model) -> str:
    programs, definition, pools = model.programs, model.programs.model, model.programs.pools
    buckets, head = programs.buckets.all(), programs.head(programs.buckets.head(1))
    steps = {bucket: programs.step(bucket) for bucket in _chosen(buckets)}
    weights = weight_bytes(definition.weights)
    parameters = sum(math.prod(stored.shape) for stored in definition.manifest.declared.values())
    facts = {
        "Parameters": format_amount(parameters, ""),
        "Layers": getattr(model.config.get_text_config(), "num_hidden_layers", len(pools.states)),
        "Width": f"{definition.hidden_size:,}",
        "Vocabulary": f"{model.vocab_size:,}",
        "Weights": format_bytes(weights),
        "KV cache per token": format_bytes(pools.token_bytes),
        **({"State per sequence": format_bytes(pools.slot_bytes)} if pools.slot_bytes else {}),
        "Max length": f"{model.max_length:,}",
        "Max batch": model.max_batch,
    }
    rows = [
        _row(module, bucket.num_tokens, f"{bucket.length:,}", format_bytes(_cache_bytes(programs, bucket)))
        for bucket, module in steps.items()
    ]
    columns = ["Bucket", "New tokens", "Length", "Matrix products", "Weights", "Cache read", "Collectives"]
    cut = f"{len(steps)} of {len(buckets)} buckets. " if len(steps) < len(buckets) else ""
    state = [model.config.model_type, f"{model.backend} × {model.tp}", model.dtype]
    return card(
        model.name,
        " · ".join(state + ["closed"] * model.engine.closed),
        table(list(facts), [list(facts.values())], 0),
        table(columns, [*rows, _row(head, 1, "", "", name="LM head, per sampled token")]),
        note(
            f"{cut}Figures are for one device and a full bucket. ",
            code("model.lower(bucket)"),
            " shows a bucket's program.",
        ),
        folded(f"All {counted(len(buckets), 'bucket')}", note(code(", ".join(b.name for b in buckets)))),
        estimates(typical_costs(Largest(programs))) if programs.platform.target.name == "neuron" else "",
    )


def _chosen(buckets: list[Bucket]) -> list[Bucket]:
    """Choose the buckets to show: all, or else evenly spaced sizes at the shortest and longest length."""
    if len(buckets) <= MOST_BUCKETS:
        return buckets
    by_size = defaultdict(list)
    for bucket in buckets:
        if not bucket.is_sequential:
            by_size[bucket.num_tokens, bucket.is_prefill].append(bucket)
    ends = [list(dict.fromkeys([by_size[size][0], by_size[size][-1]])) for size in sorted(by_size)]
    count = MOST_BUCKETS // max(map(len, ends))
    shown = dict.fromkeys(round(n * (len(ends) - 1) / (count - 1)) for n in range(count))
    return [bucket for n in shown for bucket in ends[n]]


def _cache_bytes(programs: Programs, bucket: Bucket) -> int:
    """Ragged attention stops at a layer's window. Other kinds gather the bucket's whole length."""
    ragged, pools = programs.platform.bucketing is Bucketing.RAGGED, programs.pools
    paged = sum(
        pools.state_bytes(state) * min(bucket.length, (ragged and state.policy.window) or bucket.length)
        for state in pools.states
        if state.policy != SNAPSHOTS
    )
    return bucket.num_tables * (paged + pools.slot_bytes)


def _row(module: Module, tokens: int, length: str, cache: str, name: str = "") -> list[object]:
    total, weights = cost(module.graph), format_bytes(weight_bytes(weights_of(module.graph)))
    return [
        name or code(module.name),
        tokens,
        length,
        format_amount(total.flops, "FLOP"),
        weights,
        cache,
        total.traffic,
    ]
