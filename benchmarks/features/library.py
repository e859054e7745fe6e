"""The library's features, each against a plainer call."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import text
from benchmarks.features.case import Case, Pair, Setup
from nxgraph.api.model import Model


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
    return setup.prefilling(setup.plain(), 1, 20), setup.prefilling(setup.plain(), 1, 1)


def long_prompt(setup: Setup) -> Pair:
    model = setup.load(short_config(setup))
    return setup.prefilling(model, 1, 8000), setup.prefilling(model, 16, 500)


def prefix(setup: Setup) -> Pair:
    return setup.generating(setup.plain(), 1, 500, 1), setup.prefilling(setup.plain(), 1, 500)


def experts(call: Callable[[Setup, Model], Any], setup: Setup) -> Pair:
    sparse = short_config(setup, model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    dense = short_config(setup, intermediate_size=2 * sparse["intermediate_size"])
    return call(setup, setup.load(sparse)), call(setup, setup.load(dense))


def taps(setup: Setup) -> Pair:
    model, new = setup.plain(), partial(setup.passages, 1, 100)
    return lambda: model.taps(new()[0]), lambda: model.hidden_states(new()[0])


def endings(setup: Setup) -> Pair:
    model = setup.plain()

    def score(count: int) -> object:
        [context] = setup.passages(1, 400)
        return model.score([context + ending for ending in setup.passages(count, 4)])

    return partial(score, 8), partial(score, 1)


def continuations(setup: Setup) -> Pair:
    """Each call has a new context, so that none of it is cached."""
    model = setup.plain()

    def score(count: int) -> object:
        return model.score(setup.passages(1, 400)[0], continuations=setup.passages(count, 4))

    return partial(score, 8), partial(score, 1)


def quoting(setup: Setup) -> Pair:
    passage = next(paragraph for paragraph in text.paragraphs() if 350 < len(paragraph) < 500)
    chat = [{"role": "user", "content": f"Repeat this text word for word:\n\n{passage}"}]
    ours, base = (partial(model.generate, chat) for model in (setup.load(draft="lookup"), setup.plain()))
    for generate in ours, base:
        generate(max_new_tokens=1)  # This caches the prompt.
    return partial(ours, max_new_tokens=48), partial(base, max_new_tokens=48)


def loading(setup: Setup, **options: Any) -> Pair:
    return lambda: setup.load(**options).close(), lambda: setup.load().close()


_PREFILL = partial(Setup.prefilling, rows=1, length=256)
CASES = {
    **{f"rows-{n}": Case(f"{n} rows", "one row", partial(rows, n)) for n in (2, 4, 16, 32)},
    "sampling": Case("top-k 50 and top-p 0.9", "greedy", partial(with_settings, top_k=50, top_p=0.9)),
    "logprobs": Case("`logprobs=5`", "none", partial(with_settings, logprobs=5)),
    "tp": Case("`tp=2`", "`tp=1`", partial(with_options, tp=2)),
    "short": Case("a prompt of 20 tokens", "one of one token", short_prompt),
    "long": Case("a prompt of 8,000 tokens, two layers", "16 of 500 tokens", long_prompt),
    "prefix": Case("a prompt of 500 tokens that was seen before", "a new one", prefix),
    "experts": Case(
        "2 experts of 8, decode", "a dense MLP as wide as both", partial(experts, Setup.generating)
    ),
    "experts-prefill": Case(
        "the same, prefill of 256", "a dense MLP as wide as both", partial(experts, _PREFILL)
    ),
    "taps": Case("`taps`, 100 tokens", "`hidden_states`", taps),
    "endings": Case("`score`, 8 endings of a 400-token context", "one ending", endings),
    "continuations": Case("the same with `continuations=`", "one ending", continuations),
    "quoting": Case('`draft="lookup"`, an answer that quotes its prompt', "`draft=None`", quoting),
    "load-auto": Case(
        'loading with `draft="auto"`', "`draft=None`", partial(loading, draft="auto"), collect=True
    ),
    "load-int4": Case(
        'loading with `quantize="int4"`', "not quantised", partial(loading, quantize="int4"), collect=True
    ),
}
