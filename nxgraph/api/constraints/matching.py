"""llguidance says which tokens keep a request's text within its grammar."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nxgraph.api.constraints import grammars
from nxgraph.api.constraints.grammars import Grammar
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.api.text.vocabulary import read_vocabulary
from nxgraph.engine.request import Constraint, Request, SamplingParams
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT_GRAMMARS = 16
# The most CPU time that one mask may take on the engine's thread. A usual one takes under a millisecond, but
# llguidance's limits let the masks of an ambiguous grammar grow to seconds. A grammar that takes longer than
# this to compile is not shared, because that thread compiles it again if a shared lexer fails.
_MAX_SECONDS = 0.25
_TOO_SLOW = f"it is so ambiguous that one token takes over {_MAX_SECONDS} seconds"
# llguidance allows all the tokens of a slice at once where it can. Its own slices suit only JSON's strings.
_WORD_SLICES = ["[a-z]{1,10}", " [a-z]{1,10}", "[a-zA-Z ]{1,10}"]


class Constraints:
    """Makes the constraints of one model's requests. Any thread may use it."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()
        self._compiler: _Compiler | None = None

    def of(self, request: Request, given: Mapping[str, Any]) -> Constraint | None:
        """The constraint that one prompt's settings ask for, if any."""
        if not (grammar := grammars.from_settings(given)):
            return None
        require_tokenizer(self._tokenizer, f"it cannot follow {grammar.setting}")
        with self._lock:
            compiler = self._compiler = self._compiler or _Compiler(self._tokenizer, self._vocab_size)
        starts_text = not any(map(self._tokenizer.has_text, request.known_prompt))
        return _GrammarConstraint(compiler, grammar, request.params, starts_text=starts_text)


class _Compiler:
    """Compiles grammars for one vocabulary.

    llguidance gets an EOS of its own after the model's ids, because each request has its own stop tokens.
    """

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        import llguidance

        spellings, self.at_start = read_vocabulary(tokenizer, vocab_size)
        self.vocab_size = vocab_size
        has_text = np.array([bool(spelling) for spelling in spellings])
        self.usable_bits = functools.lru_cache(_KEPT_GRAMMARS)(functools.partial(_usable_bits, has_text))
        table = llguidance.TokenizerWrapper(_TokenTable(spellings))
        slices = _WORD_SLICES + llguidance.LLTokenizer.general_slices()
        self._tokenizer = llguidance.LLTokenizer(table, slices=slices)
        self._compiled: dict[Grammar, LLMatcher] = {}  # the least recently used first
        self._lock = threading.Lock()

    def start(self, grammar: Grammar) -> tuple[LLMatcher, bool]:
        """A matcher at the grammar's start, and whether it shares its lexer, which grows with use."""
        with self._lock:
            matcher = self._compiled.pop(grammar, None)
            if matcher:
                self._compiled[grammar] = matcher
                return matcher.deep_copy(), True
        began = time.thread_time()
        matcher = self._compile(grammar)
        matcher.compute_bitmask()  # Some grammars turn out to be too complex only here.
        if matcher.is_error():
            raise grammar.refusal(matcher.get_error())
        if time.thread_time() - began > _MAX_SECONDS:
            return matcher, False
        with self._lock:
            self._compiled[grammar] = matcher
            if len(self._compiled) > _KEPT_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
            return matcher.deep_copy(), True

    def private(self, grammar: Grammar) -> LLMatcher:
        """A matcher in place of a shared one that has failed. Later requests get a new lexer too."""
        with self._lock:
            self._compiled.pop(grammar, None)
        return self._compile(grammar)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        import llguidance

        return llguidance.LLMatcher(self._tokenizer, grammar.lark, log_level=0, limits=grammars.work_limits())


def _usable_bits(has_text: Array, excluded: tuple[int, ...]) -> Array:
    """A bit for each id, which is set if the token may be part of a text."""
    usable = has_text.copy()
    usable[[token for token in excluded if token < len(usable)]] = False
    return np.packbits(usable, bitorder="little")


class _TokenTable:
    """A tokenizer as `llguidance.TokenizerWrapper` reads it."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes]) -> None:
        # The byte 0xFF is never in UTF-8, and marks llguidance's special tokens.
        self.tokens = [*(b"" if b"\xff" in each else each for each in spellings), b"\xff<[end]>"]
        self.eos_token_id = len(spellings)

    def __call__(self, text: bytes) -> list[int]:
        """Encode nothing. llguidance encodes only to force tokens, which every grammar here turns off."""
        return []


@dataclass
class _State:
    """A place in the grammar, after the output so far and perhaps some draft tokens."""

    matcher: LLMatcher
    is_shared: bool  # whether other requests use the matcher's lexer
    tokens: list[int]  # those that the matcher has consumed
    starts_text: bool = False
    forbidden: Array | None = None
    is_complete: bool = False  # This and `failure` are known once `forbidden` is.
    failure: str = ""
    following: dict[int, _State] = field(default_factory=dict)


def _next_tokens(state: _State) -> bytes:
    """A bit for each token that llguidance allows. It sets `state.failure` if that is too much work."""
    began = time.thread_time()
    bits = state.matcher.compute_bitmask()
    is_slow = time.thread_time() - began > _MAX_SECONDS
    state.failure = state.matcher.get_error() or (_TOO_SLOW if is_slow else "")
    return bits


class _GrammarConstraint:
    """A stop token adds no text, so it is allowed exactly where the text satisfies the grammar."""

    def __init__(
        self, compiler: _Compiler, grammar: Grammar, params: SamplingParams, *, starts_text: bool
    ) -> None:
        self._compiler, self._grammar, size = compiler, grammar, compiler.vocab_size
        self._stops = [token for token in params.eos if token < size and token not in params.banned]
        self._usable_bits = compiler.usable_bits(params.eos + params.banned)
        self._state = _State(*compiler.start(grammar), [], starts_text)

    def forbidden(self, drafts: Sequence[int]) -> Array:
        state, count = self._after(drafts)
        return self._mask(state) if count == len(drafts) else np.ones(self._compiler.vocab_size, bool)

    def num_valid(self, drafts: Sequence[int]) -> int:
        return self._after(drafts)[1]

    def accept(self, token: int) -> bool:
        state = self._state
        if self._mask(state)[token]:  # The sampler chooses such a token only if all are banned.
            raise self._error("the tokenizer and the other settings allow no next token")
        if token in self._stops:
            return True
        self._state = state.following.get(token) or self._advance(state, state.matcher, state.tokens, token)
        self._mask(self._state)
        if self._state.failure:
            raise self._error(self._state.failure)
        return self._state.is_complete

    def _error(self, reason: str) -> Error:
        return Error(f"the output cannot follow {self._grammar.setting}: {self._grammar.explain(reason)}")

    def _after(self, drafts: Sequence[int]) -> tuple[_State, int]:
        """The state after the drafts that can be part of the text, and their number."""
        state = self._state
        for count, token in enumerate(drafts):
            if token in self._stops or self._mask(state)[token]:
                return state, count
            if token not in state.following:
                copies = state.matcher.deep_copy(), state.tokens.copy()
                state.following[token] = self._advance(state, *copies, token)
            state = state.following[token]
        return state, len(drafts)

    def _advance(self, state: _State, matcher: LLMatcher, tokens: list[int], token: int) -> _State:
        if not (state.starts_text and token in self._compiler.at_start):
            matcher.consume_token(token)
            tokens.append(token)
        return _State(matcher, state.is_shared, tokens)

    def _mask(self, state: _State) -> Array:
        if state.forbidden is not None:
            return state.forbidden
        bits = _next_tokens(state)
        # Another request may have used up the lexer. The parser's items are each request's own.
        if state.is_shared and state.matcher.is_error() and "items" not in state.failure.partition("\n")[0]:
            state.matcher, state.is_shared = self._compiler.private(self._grammar), False
            state.matcher.consume_tokens(state.tokens)
            bits = _next_tokens(state)
        usable = np.frombuffer(bits, np.uint8, len(self._usable_bits)) & self._usable_bits
        forbidden = np.unpackbits(~usable, count=self._compiler.vocab_size, bitorder="little").view(bool)
        if state.starts_text:  # A token that would lose its space may come only if nothing is left of it.
            for token, text in self._compiler.at_start.items():
                forbidden[token] = bool(text) or not self._usable_bits[token // 8] >> token % 8 & 1
        if state.matcher.is_accepting():
            state.is_complete = not usable.any()
            forbidden[self._stops] = False
        state.forbidden = forbidden
        return forbidden
