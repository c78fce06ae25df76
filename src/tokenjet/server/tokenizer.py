"""A tokenizer that gives up early on a text that is far too long."""

from tokenjet.core.errors import ContextLengthError
from tokenjet.text import Tokenizer

_SLICE_CHARS = 1 << 17
_TOKENS_PER_CUT = 64  # more than cutting a text in two adds to its count


class BoundedTokenizer(Tokenizer):
    """A body's worth of text would take half a minute and gigabytes, only to be refused."""

    max_model_len: int | None = None  # set once the engine has settled on it

    def encode(
        self, text: str, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        limit = self.max_model_len
        if limit is not None and (count := self.count_past(text, limit, param)):
            raise ContextLengthError(
                f"This model's maximum context length is {limit} tokens, and the prompt has more "
                f"than {count}, in {len(text)} characters. Shorten it, or raise max_model_len.",
                param,
            )
        return self.encode_unbounded(text, add_special_tokens, param)

    def encode_unbounded(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        return super().encode(text, add_special_tokens, param)

    def count_past(self, text: str, limit: int, param: str) -> int | None:
        """A count above `limit` that the text surely exceeds, if its start shows one."""
        if len(text) <= 4 * max(limit, _SLICE_CHARS):
            return None
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            piece = text[start : start + _SLICE_CHARS]
            count += len(self.encode_unbounded(piece, False, param)) - _TOKENS_PER_CUT
            if count > limit:
                return count
        return None
