"""Constraints, steering and penalties, each against plain decoding of as many tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from benchmarks.features.case import Case, Pair, Setup
from nxgraph.api.model import Model

_Settings: TypeAlias = Callable[[Model], dict[str, Any]]

# Both constraints need more tokens than any case generates.
_FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
_PERSON = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 20}
_REGEX = r"([A-Z][a-z]*(,? [A-Za-z]+){3,30}\. ){40}"
_AS_JSON = "List {} people as JSON, each with a name, an age and a city."
_AS_PROSE = "Tell a long story about a voyage of {} days."


def _steering(model: Model, *, every_layer: bool) -> dict[str, Any]:
    count, generator = model.config.num_hidden_layers, np.random.default_rng(0)
    layers = range(count) if every_layer else [count // 2]
    vectors = generator.normal(0, 0.05, (count, model.config.hidden_size)).astype(np.float32)
    return {"steer": {f"model.layers.{n}": vectors[n] for n in layers}}


def controlled(
    question: str, settings: _Settings, rows: int, draft: str | None, count: int, setup: Setup
) -> Pair:
    """The untimed round caches the prompts."""
    model = setup.plain(draft)
    chats = [[{"role": "user", "content": question.format(20 + n)}] for n in range(rows)]
    prompts = list(map(model.encode, chats))

    def generate(**settings: Any) -> None:
        if any(
            len(each.tokens) < count for each in model.generate(prompts, max_new_tokens=count, **settings)
        ):
            raise SystemExit(f"a row ended before {count} tokens")

    return partial(generate, **settings(model)), generate


_CONTROLS: dict[str, tuple[str, str, _Settings]] = {
    "json": ("`json_schema`", _AS_JSON, lambda _: {"json_schema": _SCHEMA}),
    "regex": ("`regex`", _AS_PROSE, lambda _: {"regex": _REGEX}),
    "steer": ("`steer` at one layer", _AS_PROSE, partial(_steering, every_layer=False)),
    "steer-all": ("`steer` at every layer", _AS_PROSE, partial(_steering, every_layer=True)),
    "penalties": ("both penalties", _AS_PROSE, lambda _: {"frequency_penalty": 0.5, "presence_penalty": 0.5}),
}
# The rows, the draft and the tokens. `draft="auto"` begins only in a long answer.
_LOADS = {
    "": ("48 tokens", (1, None, 48)),
    "-draft": ('96 tokens, `draft="auto"`', (1, "auto", 96)),
    "-rows": ("8 rows of 48 tokens", (8, None, 48)),
}
CASES = {
    name + suffix: Case(f"{title}, {size}", "none", partial(controlled, question, settings, *load))
    for name, (title, question, settings) in _CONTROLS.items()
    for suffix, (size, load) in _LOADS.items()
}
