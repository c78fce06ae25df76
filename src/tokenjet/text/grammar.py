"""Constraints compiled to matchers, which say what tokens may come next."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tokenjet.core.errors import RequestError
from tokenjet.core.host import count_cores
from tokenjet.core.params import StructuredOutputsParams
from tokenjet.text import lark
from tokenjet.text.deep_stack import on_deep_stack
from tokenjet.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

    from tokenjet.core.step import Ints

_CACHED_GRAMMARS = 32
_THREADS = 8  # more would gain a few microseconds a step, and take cores from the server
_FEWEST_IN_PARALLEL = 16  # waking the threads costs as much as a few masks
_QUICK_BUILD_SECONDS = 0.05


class Matcher:
    """Follows one output through a grammar. `GrammarCompiler` moves it on and gives its masks.

    Once the grammar is complete, or has failed, only the EOS tokens are allowed.
    """

    __slots__ = ("lexer", "state")

    def __init__(self, state: LLMatcher, lexer: int) -> None:
        self.state = state
        self.lexer = lexer  # the same for matchers that cannot work at the same time

    def copy(self) -> Matcher:
        """To try tokens on. Not every grammar can take tokens back, and none can an error."""
        return Matcher(self.state.deep_copy(), self.lexer)

    @property
    def error(self) -> RequestError | None:
        """Set if the grammar proved too complex, or was given a token that it had not allowed.

        The output is then incomplete: fail the request with this error.
        """
        return lark.refusal(self.state.get_error()) if self.state.is_error() else None


class _Grammar:
    """Hands out matchers for one grammar, as copies of a few that were built from its text.

    Copies share their original's lexer, which stays warm, but is behind a lock. So masks are
    filled in parallel only if there is an original for each thread.
    """

    def __init__(self, build: Callable[[], LLMatcher]) -> None:
        self._build = build
        start = time.perf_counter()
        self._originals = [build()]
        quick = time.perf_counter() - start < _QUICK_BUILD_SECONDS
        self._turns = itertools.cycle(range(_THREADS if quick else 1))
        self._lock = threading.Lock()

    def matcher(self) -> Matcher:
        with self._lock:
            if (turn := next(self._turns)) >= len(self._originals):
                turn = len(self._originals)
                self._originals.append(self._build())
            return Matcher(self._originals[turn].deep_copy(), id(self._originals[turn]))


class GrammarCompiler:
    """Makes matchers for one model, and works them in bulk.

    `vocab_size` is the model's, and `eos_token_ids` are the tokens that end its outputs. It
    costs nothing until the first `compile`.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = tuple(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._grammar = functools.lru_cache(_CACHED_GRAMMARS)(
            lambda text: _Grammar(lambda: on_deep_stack(self._build, text, "structured_outputs"))
        )

    def compile(self, structured: StructuredOutputsParams) -> Matcher:
        """A new matcher, or a `RequestError`. It may take a while: call it on any other thread.

        The constraint holds from the first token. For a chat, `ChatFormat.prepare` has already
        put the model's reasoning and tool calls into the grammar.
        """
        if structured.grammar is not None:
            return self._grammar(lark.user_grammar(structured.grammar)).matcher()
        return self._grammar(f"start: {lark.constraint(structured)}").matcher()

    def masks(self, matchers: Sequence[Matcher]) -> Ints:
        """The tokens that may come next, a row for each matcher, as in `TokenMasks.bits`."""
        from llguidance.numpy import fill_next_token_bitmask_par

        bits = np.empty((len(matchers), -(-self._load_vocabulary().vocab_size // 32)), np.int32)
        if len(matchers) < _FEWEST_IN_PARALLEL:
            address, row_bytes = bits.ctypes.data, bits.strides[0]
            for row, matcher in enumerate(matchers):
                matcher.state.unsafe_compute_mask_ptr(address + row * row_bytes, row_bytes)
        else:  # a thread takes a run of neighbours, which had best share a lexer
            rows = sorted(range(len(matchers)), key=lambda row: matchers[row].lexer)
            work = [(matchers[row].state, row) for row in rows]
            fill_next_token_bitmask_par(self._executor, work, bits)
        # The tokenizer may know more tokens than the model has.
        return np.ascontiguousarray(bits[:, : -(-self._vocab_size // 32)])

    def advance(self, matchers: Sequence[Matcher], token_ids: Sequence[list[int]]) -> list[bool]:
        """Give each matcher the tokens that it drew. False stands for one that has an `error`."""
        # A token takes 2 us, less than handing it to another thread would.
        for matcher, tokens in zip(matchers, token_ids, strict=True):
            for token in tokens:
                if not matcher.state.is_stopped():
                    matcher.state.consume_token(token)
        return [not matcher.state.is_error() for matcher in matchers]

    @functools.cached_property
    def _executor(self) -> LLExecutor:
        import llguidance

        return llguidance.LLExecutor(min(_THREADS, count_cores()))

    def warm_up(self) -> None:
        """Index the vocabulary now, as a server should before it takes requests.

        Otherwise the first `compile` does it, and llguidance holds the GIL all the while, for
        about a second for each 100,000 tokens. Compiling itself lets other threads run.
        """
        with contextlib.suppress(RequestError):  # `compile` tells it to the requests concerned
            self._load_vocabulary()

    def _build(self, grammar: str) -> LLMatcher:
        import llguidance

        matcher = llguidance.LLMatcher(
            self._load_vocabulary(),
            llguidance.LLMatcher.grammar_from_lark(grammar),
            log_level=0,
            limits=llguidance.LLParserLimits(verbose_errors=False),
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that nothing fits, and serves each copy
        if matcher.is_error():
            raise lark.refusal(matcher.get_error())
        return matcher

    def _load_vocabulary(self) -> LLTokenizer:
        import llguidance

        with self._lock:
            if self._vocabulary is not None:
                return self._vocabulary
            if not self._eos_token_ids:
                raise RequestError(
                    "The model has no EOS token to end a constrained output with. Set "
                    "eos_token_id in its generation_config.json.",
                    "structured_outputs",
                )
            try:
                self._vocabulary = llguidance.LLTokenizer(
                    self._tokenizer.to_json(),
                    n_vocab=max(self._vocab_size, self._tokenizer.vocab_size),
                    eos_token=[*self._eos_token_ids],
                )
            except ValueError as error:
                raise RequestError(
                    f"Structured output does not work with this model's tokenizer: {error}. "
                    "It needs a byte-level or byte-fallback vocabulary.",
                    "structured_outputs",
                ) from None
            return self._vocabulary
