"""The tags of a model's answers, as its reader sees them and as its grammar names them."""

from tokenjet.text import lark
from tokenjet.text.stream import stand_ins
from tokenjet.text.tokenizer import Tokenizer


class Tags:
    """A tag such as <think> is a special token, an ordinary token or plain text, by model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.stand_ins: dict[int, str] = {}  # for the special tokens that `seen_as` was asked about

    def seen_as(self, tag: str) -> str:
        token_id = self._tokenizer.added_token_id(tag)
        if token_id is None or token_id not in self._tokenizer.special_ids:
            return tag
        return self.stand_ins.setdefault(token_id, stand_ins(1, first=len(self.stand_ins)))

    def is_token(self, tag: str) -> bool:
        return self._tokenizer.added_token_id(tag) is not None

    def in_grammar(self, tag: str) -> str:
        token_id = self._tokenizer.added_token_id(tag)
        return lark.literal(tag) if token_id is None else f"<[{token_id}]>"
