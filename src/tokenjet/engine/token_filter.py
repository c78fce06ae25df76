"""`allowed_token_ids` and `bad_words`, as a mask on the logits."""

import copy
from collections.abc import Iterable

import numpy as np

from tokenjet.core.messages import Request
from tokenjet.core.step import Ints


class TokenFilter:
    """Follows one answer. A banned run's last token is masked wherever the others have come."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
        allowed[list(request.params.allowed_token_ids or ()) or slice(vocab_size)] = True
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
        for *before, last in request.banned:
            self._last_tokens.setdefault(tuple(before), []).append(last)
        allowed[self._last_tokens.pop((), [])] = False
        self._bits = np.packbits(allowed, bitorder="little")
        self._lengths = {len(before) for before in self._last_tokens}
        self._recent: tuple[int, ...] = ()

    def copy(self) -> "TokenFilter":
        return copy.copy(self)

    def advance(self, token_ids: Iterable[int]) -> None:
        self._recent = (*self._recent, *token_ids)[-max(self._lengths, default=1) :]

    def mask(self) -> Ints:
        """`[1, words]`, as in `TokenMasks`."""
        bits = self._bits.copy()
        for length in self._lengths:
            for token in self._last_tokens.get(self._recent[-length:], ()):
                bits[token // 8] &= 0xFF ^ (1 << token % 8)
        return bits.view(np.int32)[None]
