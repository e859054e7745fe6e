"""The endurance run's requests. Each follows from its number alone, so a failure can be repeated."""

import json
import random
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from benchmarks.serving.servers import MODEL_NAME
from benchmarks.serving.small_model import EOS, TEXT, VOCAB_SIZE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEYS = ("first-key", "second-key", "third-key")
MAX_LENGTH, MAX_BODY_BYTES = 1024, 1 << 16

Stage: TypeAlias = Literal["sending", "sent", "running", "headers", "streaming", "stalled"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Post(NamedTuple):
    path: str
    body: bytes
    key: str


class Good(NamedTuple):
    """A request, and the arguments of the `model.generate` call that must give the same choices."""

    post: Post
    prompts: list[Any]  # one for each choice
    settings: dict[str, Any]
    n: int
    echo: bool
    stream: bool


class Bad(NamedTuple):
    post: Post
    status: int


class Abandoned(NamedTuple):
    """A long request whose client leaves at `stage`. A stalled client stays, and reads nothing."""

    post: Post
    stage: Stage


_WORDS = [*TEXT.split(), "naïve", "日本語", "🙂", '"quoted"', "two\nlines"]
_SCHEMAS = [
    {"enum": ["yes", "no", None]},
    {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
        "required": ["name", "ok"],
        "additionalProperties": False,
    },
]
# These have the same names in a request and in `generate`.
_SETTINGS: list[dict[str, Any]] = [
    {"top_p": 0.8},
    {"top_k": 20},
    {"min_p": 0.1},
    {"frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"repetition_penalty": 1.3},
    {"logit_bias": {EOS: 4}},
    {"stop": ["the", "ing"]},
    {"ignore_eos": True},
]
_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
_BAD: list[tuple[str, Any, int]] = [
    (CHAT, b"", 400),
    (CHAT, b'{"messages": [', 400),
    (CHAT, b'{"messages": "\xff"}', 400),
    (CHAT, [], 400),
    (CHAT, {}, 400),
    (CHAT, {"messages": []}, 400),
    (CHAT, {"messages": [{"content": "Hello"}]}, 400),
    (CHAT, _HELLO | {"model": "another"}, 404),
    (CHAT, _HELLO | {"model": "another", "stream": True}, 404),
    (CHAT, _HELLO | {"temperature": -1}, 400),
    (CHAT, _HELLO | {"temperature": float("nan")}, 400),
    (CHAT, _HELLO | {"max_tokens": "many"}, 400),
    (CHAT, _HELLO | {"n": 100_000}, 400),
    (CHAT, _HELLO | {"logit_bias": {VOCAB_SIZE: 1}}, 400),
    (CHAT, _HELLO | {"no_such_field": 1}, 400),
    (
        CHAT,
        _HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
        400,
    ),
    (COMPLETIONS, {"prompt": []}, 400),
    (COMPLETIONS, {"prompt": [VOCAB_SIZE], "stream": True}, 400),
    (COMPLETIONS, {"prompt": [[5] * 40, [-1]], "n": 2}, 400),  # The first prompt may have started.
    (COMPLETIONS, {"prompt": [5] * (MAX_LENGTH + 1)}, 400),
    (COMPLETIONS, {"prompt": "a" * MAX_BODY_BYTES}, 413),
    ("/v1/nothing", _HELLO, 404),
]


def _post(draw: random.Random, path: str, body: Any) -> Post:
    return Post(path, body if isinstance(body, bytes) else json.dumps(body).encode(), draw.choice(KEYS))


def _words(draw: random.Random, most: int) -> str:
    return " ".join(draw.choices(_WORDS, k=draw.randint(1, most)))


def _prefix(draw: random.Random) -> str:
    """One of a few long openings, which requests share."""
    return " ".join(random.Random(draw.randrange(4)).choices(_WORDS, k=40))


def _chat(draw: random.Random) -> list[dict[str, str]]:
    roles = ["user", "assistant"] * draw.randrange(2) + ["user"]
    system = [{"role": "system", "content": _prefix(draw)}] * draw.randrange(2)
    return system + [{"role": role, "content": _words(draw, 20)} for role in roles]


def _texts_or_ids(draw: random.Random, *, ids: bool) -> list[Any]:
    count = draw.choice([1, 1, 1, 2])
    if ids:
        return [draw.choices(range(VOCAB_SIZE), k=draw.randint(1, 200)) for _ in range(count)]
    return [_prefix(draw) * draw.randrange(2) + _words(draw, 30) for _ in range(count)]


def _good(draw: random.Random) -> Good:
    is_chat, stream, n = draw.random() < 0.5, draw.random() < 0.5, draw.choice([1, 1, 1, 1, 2, 3])
    echo, top = not is_chat and draw.random() < 0.2, draw.choice([None, None, None, 0, 3])
    settings: dict[str, Any] = {"seed": draw.randrange(2**32), "temperature": draw.choice([0, 0.7, 1])}
    has_schema = not echo and draw.random() < 0.15
    if not has_schema and draw.random() < 0.5:
        settings |= draw.choice(_SETTINGS)
    most = draw.randint(0 if echo else 1, 32)
    body = settings | {"model": MODEL_NAME, "max_tokens": most, "n": n}
    settings |= {"max_new_tokens": most, "logprobs": top, "prompt_logprobs": top if echo else None}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if has_schema:
        # Half of the schemas are new to the server, so a cache of them would fill.
        schema = draw.choice([draw.choice(_SCHEMAS), {"enum": [_words(draw, 2), _words(draw, 2)]}])
        settings["json_schema"] = schema
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if is_chat:
        prompts = [_chat(draw)]
        body |= {"messages": prompts[0], "logprobs": top is not None, "top_logprobs": top}
    else:
        prompts = _texts_or_ids(draw, ids=not echo and draw.random() < 0.3)
        body |= {"prompt": prompts if len(prompts) > 1 else prompts[0], "echo": echo, "logprobs": top}
    post = _post(draw, CHAT if is_chat else COMPLETIONS, body)
    return Good(post, [prompt for prompt in prompts for _ in range(n)], settings, n, echo, stream)


def _bad(draw: random.Random, turn: int) -> Bad:
    if (turn := turn % (len(_BAD) + 1)) == len(_BAD):
        return Bad(_post(draw, CHAT, _HELLO)._replace(key="wrong-key"), 401)
    path, body, status = _BAD[turn]
    return Bad(_post(draw, path, body), status)


def _abandoned(draw: random.Random, stage: Stage) -> Abandoned:
    stream = stage not in ("sent", "running") or draw.random() < 0.3
    body = {"messages": _chat(draw), "n": draw.choice([1, 2]), "ignore_eos": True, "stream": stream}
    if stage == "stalled":  # Long events fill the socket's buffers well before the answer ends.
        body |= {"logprobs": True, "top_logprobs": 20}
    return Abandoned(_post(draw, CHAT, body), stage)


def call(number: int) -> Good | Bad | Abandoned:
    """Of every 200 calls, 20 are bad, 20 disconnect, one stalls and 159 are good."""
    draw, (turn, place) = random.Random(number), divmod(number, 10)
    if number % 200 == 1:
        return _abandoned(draw, "stalled")
    if place == 3:
        return _bad(draw, turn)
    if place == 7:
        return _abandoned(draw, STAGES[turn % (len(STAGES) - 1)])
    return _good(draw)
