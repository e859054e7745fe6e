"""The library's features, each against a plainer call."""

import json
from functools import partial
from typing import Any

from benchmarks import text
from benchmarks.features.case import Case, Pair, Setup


def short_config(setup: Setup, **changes: Any) -> dict[str, Any]:
    """The model's config with two layers, which keeps a long prompt's time short."""
    return dict(json.loads((setup.folder / "config.json").read_text()), num_hidden_layers=2, **changes)


def rows(count: int, setup: Setup) -> Pair:
    model = setup.plain()
    return setup.generating(model, count), setup.generating(model)


def with_settings(setup: Setup, **settings: Any) -> Pair:
    model = setup.plain()
    return setup.generating(model, **settings), setup.generating(model)


def with_options(setup: Setup, **options: Any) -> Pair:
    return setup.generating(setup.load(**options)), setup.generating(setup.plain())


def short_prompt(setup: Setup) -> Pair:
    model = setup.plain(prefix_reuse=False)
    return setup.generating(model, 1, 20, 1), setup.generating(model, 1, 1, 1)


def long_prompt(setup: Setup) -> Pair:
    model = setup.load(short_config(setup), prefix_reuse=False)
    return setup.generating(model, 1, 8000, 1), setup.generating(model, 16, 500, 1)


def prefix(setup: Setup) -> Pair:
    return setup.generating(setup.plain(), 1, 500, 1), setup.generating(
        setup.plain(prefix_reuse=False), 1, 500, 1
    )


def experts(count: int, length: int, setup: Setup) -> Pair:
    sparse = short_config(setup, model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    sparse["intermediate_size"] = 4096
    dense = short_config(setup, intermediate_size=2 * sparse["intermediate_size"])
    ours, base = (setup.load(config, prefix_reuse=False) for config in (sparse, dense))
    return setup.generating(ours, 1, length, count), setup.generating(base, 1, length, count)


def taps(setup: Setup) -> Pair:
    model, [prompt] = setup.plain(prefix_reuse=False), setup.passages(1, 100)
    return lambda: model.taps(prompt), lambda: model.hidden_states(prompt)


def endings(setup: Setup) -> Pair:
    model = setup.plain()

    def score(count: int) -> object:
        [context] = setup.passages(1, 400)
        return model.score([context + ending for ending in setup.passages(count, 4)])

    return partial(score, 8), partial(score, 1)


def quoting(setup: Setup) -> Pair:
    passage = next(paragraph for paragraph in text.paragraphs() if 350 < len(paragraph) < 500)
    chat = [{"role": "user", "content": f"Repeat this text word for word:\n\n{passage}"}]
    ours, base = (
        partial(setup.load(draft=draft).generate, chat, max_new_tokens=48) for draft in ("lookup", None)
    )
    return ours, base


def loading(setup: Setup, **options: Any) -> Pair:
    return lambda: setup.load(**options).close(), lambda: setup.load().close()


CASES = {
    **{f"rows-{n}": Case(f"{n} rows", "one row", partial(rows, n)) for n in (2, 4, 16, 32)},
    "sampling": Case("top-k 50 and top-p 0.9", "greedy", partial(with_settings, top_k=50, top_p=0.9)),
    "logprobs": Case("`logprobs=5`", "none", partial(with_settings, logprobs=5)),
    "tp": Case("`tp=2`", "`tp=1`", partial(with_options, tp=2)),
    "short": Case("a prompt of 20 tokens", "one of one token", short_prompt),
    "long": Case("a prompt of 8,000 tokens, two layers", "16 of 500 tokens", long_prompt),
    "prefix": Case("a prompt of 500 tokens that was seen before", "`prefix_reuse=False`", prefix),
    "experts": Case("2 experts of 8, decode", "a dense MLP as wide as both", partial(experts, 16, 1)),
    "experts-prefill": Case(
        "the same, prefill of 256", "a dense MLP as wide as both", partial(experts, 1, 256)
    ),
    "taps": Case("`taps`, 100 tokens", "`hidden_states`", taps),
    "endings": Case("`score`, 8 endings of a 400-token context", "one ending", endings),
    "quoting": Case('`draft="lookup"`, an answer that quotes its prompt', "`draft=None`", quoting),
    "load-auto": Case('loading with `draft="auto"`', "`draft=None`", partial(loading, draft="auto")),
    "load-int4": Case('loading with `quantize="int4"`', "not quantised", partial(loading, quantize="int4")),
}
