"""Constraints compiled to matchers, which say what tokens may come next."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenjet.core.errors import RequestError
from tokenjet.core.params import StructuredOutputsParams
from tokenjet.text import lark
from tokenjet.text.deep_stack import on_deep_stack
from tokenjet.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from tokenjet.core.step import Ints

_CACHED_GRAMMARS = 32


class Matcher:
    """Follows one output through a grammar. Neither method raises.

    Once the grammar is complete, or has failed, only the EOS tokens are allowed.
    """

    __slots__ = ("_eos_token_ids", "_matcher", "_num_words")

    def __init__(self, matcher: LLMatcher, eos_token_ids: tuple[int, ...], num_words: int) -> None:
        self._matcher = matcher
        self._eos_token_ids = eos_token_ids
        self._num_words = num_words

    def fill(self, row: Ints) -> None:
        """Overwrite a row of `TokenMasks.bits` with the tokens that may come next."""
        if not self._matcher.is_stopped():
            # The tokenizer may know more tokens than the model has; those are cut off here.
            mask = memoryview(self._matcher.compute_bitmask()).cast("i")
            row[:] = mask[: self._num_words]
        if self._matcher.is_stopped():
            row[:] = 0
            words = row.view("uint32")
            for token in self._eos_token_ids:
                words[token // 32] |= 1 << token % 32

    def advance(self, token_id: int) -> None:
        """Take the token that was drawn."""
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)

    @property
    def error(self) -> RequestError | None:
        """Set if the grammar proved too complex, or was given a token that it had not allowed.

        The output is then incomplete: fail the request with this error.
        """
        return lark.refusal(self._matcher.get_error()) if self._matcher.is_error() else None

    def copy(self) -> Matcher:
        """An independent matcher at the same place, for each of a request's `n` outputs."""
        return Matcher(self._matcher.deep_copy(), self._eos_token_ids, self._num_words)


class GrammarCompiler:
    """Makes matchers for one model. It costs nothing until the first `compile`.

    `vocab_size` is the model's, and `eos_token_ids` are the tokens that end its outputs.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = tuple(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._compile_lark = functools.lru_cache(_CACHED_GRAMMARS)(
            lambda grammar: on_deep_stack(self._build, grammar, "structured_outputs")
        )

    def compile(self, structured: StructuredOutputsParams) -> Matcher:
        """A new matcher, or a `RequestError`. It may take a while: call it on any other thread.

        The constraint holds from the first token. For a chat, `ChatFormat.prepare` has already
        put the model's reasoning and tool calls into the grammar.
        """
        if structured.grammar is not None:
            return self._compile_lark(lark.user_grammar(structured.grammar)).copy()
        return self._compile_lark(f"start: {lark.constraint(structured)}").copy()

    def warm_up(self) -> None:
        """Index the vocabulary now, as a server should before it takes requests.

        Otherwise the first `compile` does it, and llguidance holds the GIL all the while, for
        about a second for each 100,000 tokens. Compiling itself lets other threads run.
        """
        with contextlib.suppress(RequestError):  # `compile` tells it to the requests concerned
            self._load_vocabulary()

    def _build(self, grammar: str) -> Matcher:
        import llguidance

        matcher = llguidance.LLMatcher(
            self._load_vocabulary(),
            llguidance.LLMatcher.grammar_from_lark(grammar),
            log_level=0,
            limits=llguidance.LLParserLimits(verbose_errors=False),
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a grammar that nothing fits, and warms the lexer
        if matcher.is_error():
            raise lark.refusal(matcher.get_error())
        return Matcher(matcher, self._eos_token_ids, -(-self._vocab_size // 32))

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
