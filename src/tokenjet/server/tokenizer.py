"""A tokenizer that gives up early on a text that is far too long."""

import tokenizers

from tokenjet.core.errors import ContextLengthError
from tokenjet.text import Tokenizer
from tokenjet.text.pieces import encode_with
from tokenjet.text.tokenizer import check_unicode

# Tokenizing takes about 150 bytes of memory for each byte of text, however few tokens it makes.
_SHORT_BYTES = 1 << 20
_MAX_BYTES = 4 << 20
_MAX_BYTES_PER_TOKEN = 8  # of the context, where that allows more
_SLICE_CHARS = 1 << 15
_TOKENS_PER_CUT = 16  # more than cutting a text in two adds to its count


class BoundedTokenizer(Tokenizer):
    """A body's worth of text would take half a minute and gigabytes, only to be refused."""

    max_model_len: int | None = None  # set once the engine has settled on it

    def encode_unbounded(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        """For a text that has passed `count_past`, and need not fit in the context."""
        return encode_with(self._backend, text, add_special_tokens)

    def count_past(self, text: str, limit: int, param: str) -> int | None:
        """A count above `limit` that the text surely exceeds, if its start shows one."""
        check_unicode(text, param)
        return self._count_past(text, limit, param, self._backend)

    def _check_length(self, text: str, param: str, backend: tokenizers.Tokenizer) -> None:
        limit = self.max_model_len
        if limit is not None and (count := self._count_past(text, limit, param, backend)):
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, and the prompt has more "
                f"than {count}, in {len(text)} characters. Shorten it, or raise max_model_len.",
                param,
            )

    def _count_past(
        self, text: str, limit: int, param: str, backend: tokenizers.Tokenizer
    ) -> int | None:
        num_bytes = len(text.encode())
        max_bytes = max(_MAX_BYTES, _MAX_BYTES_PER_TOKEN * (self.max_model_len or 0))
        if num_bytes > max_bytes:
            raise ContextLengthError(
                f"This model's maximum context length is {self.max_model_len} tokens. The prompt "
                f"has {num_bytes:,} bytes, more than the limit of {max_bytes:,}. Shorten it.",
                param,
            )
        if num_bytes <= _SHORT_BYTES:
            return None
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(encode_with(backend, text[start : start + _SLICE_CHARS])) - _TOKENS_PER_CUT
            if count > limit:
                return count
        return None
