"""Tokenizes one text on several cores, in pieces that give the very ids of the whole.

A cut goes before a space that stands between two ASCII letters. The pre-tokenizers known here
always end a word there, and how they match one side does not depend on the other.
"""

import json
import re
import threading
from typing import Any

import tokenizers

from tokenjet.core.host import count_cores

_MOST_PIECES = min(8, count_cores() // 2)  # pieces that wait for a core are slower than the whole
_FEWEST_CHARS = 256  # a shorter piece takes less time than waking a thread
_CUT = re.compile(r"[A-Za-z](?= [A-Za-z])")
_CUT_WITHIN_CHARS = 1024  # searching holds the GIL
_REACHES_A_CUT = re.compile(r"[A-Za-z] | [A-Za-z]")

_ENDING, _BEFORE = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_BEFORE}{_UPPER}*{_LOWER}+", f"{_BEFORE}{_UPPER}+{_LOWER}*"
_PATTERNS = frozenset(
    rf"{words}|{digits}| ?{signs}|\s*[\r\n]+|\s+(?!\S)|\s+"
    for words, signs in (
        (rf"{_ENDING}|{_BEFORE}\p{{L}}+", r"[^\s\p{L}\p{N}]+[\r\n]*"),  # Llama 3, Qwen, GLM
        (rf"{_ENDING}|{_BEFORE}[\p{{L}}\p{{M}}]+", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),  # Qwen3.5
        ("|".join(_CASED), r"[^\s\p{L}\p{N}]+[\r\n/]*"),  # Tekken
        ("|".join(f"{word}{_ENDING}?" for word in _CASED), r"[^\s\p{L}\p{N}]+[\r\n/]*"),  # o200k
    )
    for digits in (r"\p{N}", r"\p{N}{1,3}")
)

# The library has one pool of threads, where a short text would wait behind a long one's pieces.
_pool = threading.Lock()


class PieceEncoder:
    """For a `backend` that is no longer changed. Threads may share it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._around = _special_tokens_around(backend) if _can_cut(backend) else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """While another text has the pool, this one goes whole, on the caller's thread."""
        pieces = cut(text) if self._around else [text]
        if not self._around or len(pieces) == 1 or not _pool.acquire(blocking=False):
            return encode_with(self._backend, text, add_special_tokens)
        try:
            encodings = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
        finally:
            _pool.release()
        before, after = self._around if add_special_tokens else ([], [])
        token_ids = before.copy()
        for encoding in encodings:
            token_ids += encoding.ids
        token_ids += after
        return token_ids


def encode_with(
    backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    # Only the batch calls release the GIL.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return encoding.ids


def cut(text: str) -> list[str]:
    count = min(len(text) // _FEWEST_CHARS, _MOST_PIECES)
    pieces, start = [], 0
    for index in range(1, count):
        place = max(len(text) * index // count, start)
        if letter := _CUT.search(text, place, place + _CUT_WITHIN_CHARS):
            pieces.append(text[start : letter.end()])
            start = letter.end()
    return [*pieces, text[start:]]


def _can_cut(backend: tokenizers.Tokenizer) -> bool:
    for token in backend.get_added_tokens_decoder().values():
        takes_space = token.rstrip and token.content[-1:].isalpha()
        if takes_space or _REACHES_A_CUT.search(token.content):
            return False
    if any(stage["type"] != "NFC" for stage in _stages(backend.normalizer, "normalizers")):
        return False
    match _stages(backend.pre_tokenizer, "pretokenizers"):
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [{"type": "Digits"}, {"type": "ByteLevel", "use_regex": True}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
            {"type": "ByteLevel"},
        ]:
            return pattern in _PATTERNS
    return False


def _stages(step: Any, key: str) -> list[dict[str, Any]]:
    if step is None:
        return []
    state = json.loads(step.__getstate__())
    stages: list[dict[str, Any]] = state.get(key, [state])
    return stages


def _special_tokens_around(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]] | None:
    """The BOS and the like, before and after a text. None if they are added in another way."""
    encoding = backend.encode("a")
    if encoding.special_tokens_mask.count(0) != 1:
        return None
    place = encoding.special_tokens_mask.index(0)
    return encoding.ids[:place], encoding.ids[place + 1 :]
