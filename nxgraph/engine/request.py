"""A request: one sequence, from its prompt to its result."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from nxgraph.engine.cache.manager import CachedSequence
from nxgraph.graph.dtypes import Array
from nxgraph.nn.sampler import block_size, logprobs_with_top
from nxgraph.programs.batch import Scored, TokenScores
from nxgraph.programs.edits import Edits
from nxgraph.programs.taps import Tap

_DRAWN_AT_ONCE = 16  # Noise is drawn for this many positions, as starting a generator is slow.
# A logits processor takes the tokens so far and the next token's logits, and returns new logits.
Processor: TypeAlias = Callable[[Array, Array], Array]


class Constraint(Protocol):
    """Which tokens may continue one request's output. It is used on the engine's thread."""

    def forbidden(self, drafts: Sequence[int]) -> Array:
        """For each id, whether it cannot follow the output and `drafts`. It never raises."""

    def num_valid(self, drafts: Sequence[int]) -> int:
        """How many of these tokens can follow the output. It never raises."""

    def accept(self, token: int) -> bool:
        """Add a token to the output, and return whether nothing may follow it. Raises if it is forbidden."""


@dataclass(frozen=True)
class SamplingParams:
    """How one request chooses its tokens. Every value has been checked."""

    max_new_tokens: int = 0
    min_new_tokens: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    key: int = 0  # These 64 bits and a token's position decide its noise.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    eos: tuple[int, ...] = ()
    banned: tuple[int, ...] = ()
    # Processors replace the in-graph sampler, so they must include the penalties and filters above.
    processors: tuple[Processor, ...] = ()


@dataclass(eq=False)
class Request:
    """A request generates tokens, or with `reads` collects an array with a row for each position.

    Either kind may also record taps or the prompt's log-probabilities. All reading starts at `read_from`.

    With `keep`, a finished request stays in the cache until it is cancelled or its pages are needed, and
    a request that names it as `parent` starts from the tokens they have in common.
    """

    tokens: list[int]
    params: SamplingParams = SamplingParams()
    reads: Literal["hidden", "logits"] | None = None
    read_from: int = 0
    taps: dict[str, tuple[Tap, list[Array]]] = field(default_factory=dict)  # each with its parts so far
    allows_nan: bool = False  # for `model.taps`, with which users find where a NaN comes from
    last_scored: int | None = None  # a token that follows the prompt, and is scored but not computed
    parent: Request | None = None
    keep: bool = False
    adapter: int = 0  # numbered from 1, with 0 for the base model
    salt: bytes = b""  # It stands for everything else that decides who may share the request's state.
    edits: Edits | None = None
    has_ids: bool = True  # If not, the prompt's tokens only hold the places of patched embeddings.
    constraint: Constraint | None = None
    # This is called with each new token on the engine's thread, and returns True to stop.
    watch: Callable[[int], bool] | None = None
    on_end: Callable[[], None] | None = None

    done: Future[None] = field(default_factory=Future, init=False)
    ended: bool = field(default=False, init=False)  # unlike `done.done()`, reading it takes no lock
    unread: bool = field(default=False, init=False)  # `watch` sets this to pause a stream that nobody reads
    finish_reason: Literal["stop", "length"] | None = field(default=None, init=False)
    logprobs: list[float] = field(default_factory=list, init=False)
    top_logprobs: list[dict[int, float]] = field(default_factory=list, init=False)
    # These have an entry for each token of the prompt after the first.
    prompt_logprobs: list[float] = field(default_factory=list, init=False)
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list, init=False)
    prompt_is_greedy: bool = field(default=True, init=False)  # whether each of those was the likeliest
    result: Array | None = field(default=None, init=False)  # what `reads` collects, one row per position
    sequence: CachedSequence | None = field(default=None, init=False)
    cached_tokens: int = field(default=0, init=False)  # those of the prompt that it did not compute
    # By `time.perf_counter`: when it was submitted, first scheduled, given its first token, and ended.
    submitted_at: float | None = field(default=None, init=False)
    started_at: float | None = field(default=None, init=False)
    first_token_at: float | None = field(default=None, init=False)
    ended_at: float | None = field(default=None, init=False)
    # After a NaN that may not be its own, a request runs again with no shared prefix and no drafts.
    isolated: bool = field(default=False, init=False)
    # Whether its last token took a second program. The next one is likely to do so too.
    was_late: bool = field(default=False, init=False)
    _drawn: tuple[int, Array] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = len(self.tokens)
        # The length that the prompt is computed at, for rotary angles that depend on length.
        self.rope_length: int = (
            min(self.parent.rope_length, len(self.tokens)) if self.parent else len(self.tokens)
        )
        self.done.set_running_or_notify_cancel()  # only the scheduler ends it
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def known_prompt(self) -> list[int]:
        """The prompt's ids. A prompt of embeddings has none."""
        return self.tokens[: self.prompt_length] if self.has_ids else []

    @property
    def cache_salt(self) -> bytes:
        """Requests share cached state only if their salts are equal."""
        return f"adapter {self.adapter} ".encode() + self.salt

    @property
    def recorded(self) -> dict[str, Array] | None:
        """The taps of the tokens that have been computed, which are all but a generated last one."""
        return {name: tap.joined(list(parts)) for name, (tap, parts) in self.taps.items() if parts} or None

    @property
    def is_reading(self) -> bool:
        """Whether it needs any result of the token at `read_from`, other than the next token."""
        is_scoring = self.params.prompt_logprobs is not None and self.read_from < self.num_scored
        return bool(self.reads or self.taps or is_scoring)

    @property
    def num_scored(self) -> int:
        """How many of the first tokens have a successor whose log-probability is wanted."""
        return 0 if self.params.prompt_logprobs is None else self.prompt_length - (self.last_scored is None)

    @property
    def budget(self) -> int:
        """The number of tokens that the request may still generate."""
        return self.prompt_length + self.params.max_new_tokens - len(self.tokens)

    @property
    def num_uncomputed(self) -> int:
        """The number of tokens that are not in the cache yet."""
        return len(self.tokens) - (self.sequence.num_computed if self.sequence else 0)

    @property
    def num_reusable(self) -> int:
        """The number of leading tokens that need not be computed if the cache has them."""
        return 0 if self.isolated else self.read_from if self.is_reading else len(self.tokens) - 1

    def noise(self, position: int, vocab_size: int) -> Array:
        """The exponential noise that draws the token at `position`. Only that and the key decide it."""
        block, offset = divmod(position, _DRAWN_AT_ONCE)
        if not self._drawn or self._drawn[0] != block:
            generator = np.random.Philox(key=self.params.key, counter=block << 64)
            bits = generator.random_raw((_DRAWN_AT_ONCE, 2 * block_size(vocab_size)))
            self._drawn = block, -np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
        noise: Array = self._drawn[1][offset]
        return noise

    def join(self) -> None:
        """Wait for the end, and raise any error. Ctrl-C during a wait on `done` itself can break its lock."""
        with self._unfinished:
            pass
        self.done.result()

    def end(self, error: BaseException | None) -> None:
        self.ended, self.ended_at = True, time.perf_counter()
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
        self._drawn = self.constraint = None

    def accept(self, token: int, logits: Array | None) -> None:
        is_complete = bool(self.constraint and self.constraint.accept(token))
        self.tokens.append(token)
        self.first_token_at = self.first_token_at or time.perf_counter()
        if logits is not None and self.params.logprobs is not None:
            own, top = logprobs_with_top(logits, token, self.params.logprobs)
            self.logprobs.append(own)
            self.top_logprobs.append(top)
        if (self.watch and self.watch(token)) or token in self.params.eos or is_complete:
            self.finish_reason = "stop"
        elif not self.budget:
            self.finish_reason = "length"

    def collect(self, rows: Array | Sequence[Any]) -> None:
        """Copy the hidden states or logits of the next positions into `result`."""
        remaining = len(self.tokens) - self.read_from
        if self.result is None:
            self.result = np.empty((remaining, *np.shape(rows[0])), np.float32)
        for at, row in enumerate(rows, len(self.result) - remaining):
            self.result[at] = row

    def scored(self, position: int) -> Scored | None:
        """The token after `position`, if its log-probability is wanted."""
        if position >= self.num_scored:
            return None
        token = self.tokens[position + 1] if position + 1 < self.prompt_length else self.last_scored
        return Scored(token or 0, self.params.prompt_logprobs or 0)

    def add_score(self, scores: TokenScores) -> None:
        self.prompt_logprobs.append(scores.logprob)
        self.prompt_top_logprobs.append(scores.top)
        self.prompt_is_greedy = self.prompt_is_greedy and scores.is_greedy

    def take_result(self) -> Array:
        """Wait for the end, and hand over what was read. A kept request then no longer holds it."""
        self.join()
        result, self.result = self.result, None
        assert result is not None
        return result
