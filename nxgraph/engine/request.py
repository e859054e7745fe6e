"""One sequence's work, from its prompt to its result."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from nxgraph.engine.cache.manager import Row
from nxgraph.graph.dtypes import Array

_DRAWN_AT_ONCE = 16  # positions, as starting a generator costs more than running it
# From the tokens so far and the next token's logits to new logits.
Processor: TypeAlias = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Settings:
    """How one request chooses its tokens. Every value has been checked."""

    max_new_tokens: int = 0
    min_new_tokens: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    key: int = 0  # 64 bits that, with a token's position, decide its random draws
    logprobs: int | None = None
    eos: tuple[int, ...] = ()
    banned: tuple[int, ...] = ()
    # If there are any, they replace the in-graph sampler, and so include its penalties and filters.
    processors: tuple[Processor, ...] = ()


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


@dataclass(eq=False)
class Request:
    """Generates tokens; or, with `reads`, collects one result for each position from `read_from` on.

    With `keep`, a finished request stays in the cache until it is cancelled or its pages are needed, and
    a request that names it as `parent` starts from the tokens they have in common.
    """

    tokens: list[int]
    settings: Settings = Settings()
    reads: Literal["hidden", "logits", "score"] | None = None
    read_from: int = 0
    # For a request that reads taps: the parts of each so far. Its results need not be finite.
    taps: dict[str, list[Array]] | None = None
    parent: Request | None = None
    keep: bool = False
    # Sees each new token on the engine's thread, and returns True to stop.
    watch: Callable[[int], bool] | None = None
    on_end: Callable[[], None] | None = None

    done: Future[None] = field(default_factory=Future, init=False)
    ended: bool = field(default=False, init=False)  # unlike `done.done()`, reading it takes no lock
    unread: bool = field(default=False, init=False)  # set by `watch`, to pause after the current step
    finish_reason: Literal["stop", "length"] | None = field(default=None, init=False)
    logprobs: list[float] = field(default_factory=list, init=False)
    top_logprobs: list[dict[int, float]] = field(default_factory=list, init=False)
    results: list[Array] = field(default_factory=list, init=False)
    row: Row | None = field(default=None, init=False)
    may_borrow: bool = field(default=True, init=False)  # whether it may start from others' pages
    _drawn: tuple[int, Array] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = len(self.tokens)
        # The length that the prompt is computed at, for rotary angles that depend on length.
        self.horizon: int = min(self.parent.horizon, len(self.tokens)) if self.parent else len(self.tokens)
        self.done.set_running_or_notify_cancel()  # only the scheduler ends it
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def budget(self) -> int:
        return self.prompt_length + self.settings.max_new_tokens - len(self.tokens)

    @property
    def pending(self) -> int:
        """Tokens that are not in the cache yet."""
        return len(self.tokens) - (self.row.computed if self.row else 0)

    @property
    def skippable(self) -> int:
        """The leading tokens that need not be computed if the cache has them."""
        return (self.read_from if self.reads else len(self.tokens) - 1) if self.may_borrow else 0

    @property
    def wants_logits(self) -> bool:
        return bool(self.reads) or self.settings.logprobs is not None or bool(self.settings.processors)

    def waits(self, position: int, count: int) -> Array:
        """Exponential draws, which depend on the settings' key and the position alone."""
        block, offset = divmod(position, _DRAWN_AT_ONCE)
        if not self._drawn or self._drawn[0] != block:
            generator = np.random.Philox(key=self.settings.key, counter=block << 64)
            bits = generator.random_raw((_DRAWN_AT_ONCE, count))
            self._drawn = block, -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
        waits: Array = self._drawn[1][offset]
        return waits

    def join(self) -> None:
        """Wait for the end, and raise any error. Ctrl-C during a wait on `done` itself can break its lock."""
        with self._unfinished:
            pass
        self.done.result()

    def end(self, error: BaseException | None) -> None:
        self.ended = True
        if error:
            self.done.set_exception(error)
        else:
            self.done.set_result(None)
        try:
            if self.on_end:
                self.on_end()
        finally:
            self._unfinished.release()
        # These lead back to the model, whose devices would then wait for the garbage collector.
        self.parent = self.watch = self.on_end = None
        self._drawn = None

    def accept(self, token: int, logits: Array | None) -> None:
        self.tokens.append(token)
        if logits is not None and self.settings.logprobs is not None:
            logprobs, count = log_softmax(logits), min(self.settings.logprobs, len(logits))
            best = np.argpartition(-logprobs, count - 1)[:count] if count else ()
            self.logprobs.append(float(logprobs[token]))
            self.top_logprobs.append(
                {int(n): float(logprobs[n]) for n in sorted(best, key=lambda n: -logprobs[n])}
            )
        if (self.watch and self.watch(token)) or token in self.settings.eos:
            self.finish_reason = "stop"
        elif not self.budget:
            self.finish_reason = "length"

    def collect(self, rows: Array) -> None:
        """Take the hidden states or the logits of the next positions."""
        start, self.read_from = self.read_from, self.read_from + len(rows)
        if self.reads == "score":
            following = self.tokens[start + 1 : self.read_from + 1]
            rows = log_softmax(rows)[np.arange(len(following)), following]
        self.results.append(np.array(rows, np.float32))
        if self.read_from == len(self.tokens):
            self.finish_reason = "length"
