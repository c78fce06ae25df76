"""Names each full block of a sequence by a chain of hashes, and finds the longest cached prefix."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

from tokenjet.core.step import Ints


class BlockKeys:
    """The keys of one sequence's blocks, each hashed when it is first asked for.

    A key covers the salt and every token up to its block's end. SHA-256 leaves no way to craft
    a prompt that is handed another prompt's KV.
    """

    __slots__ = ("_block_size", "_keys", "_salt")

    def __init__(self, block_size: int, salt: str | None) -> None:
        self._block_size = block_size
        self._salt = salt
        self._keys: list[bytes] = []

    def first(self, count: int, token_ids: Ints) -> list[bytes]:
        """The keys of the first `count` blocks of `token_ids`, which only grows between calls."""
        keys, size = self._keys, self._block_size
        if len(keys) < count:
            key = keys[-1] if keys else self._root()
            data = token_ids[len(keys) * size : count * size].tobytes()
            step = size * token_ids.itemsize
            keys += [
                key := sha256(key + data[start : start + step]).digest()
                for start in range(0, len(data), step)
            ]
        return keys[:count]

    def _root(self) -> bytes:
        if self._salt is None:
            return bytes(32)
        # Inverted, so that no choice of salt yields another chain's key.
        digest = sha256(self._salt.encode(errors="surrogatepass")).digest()
        return bytes(byte ^ 0xFF for byte in digest)


def first_block_seen(position: int, window: int, block_size: int) -> int:
    """The first block that the token at `position` attends to."""
    return max(position - window + 1, 0) // block_size if window else 0


def longest_prefix(
    keys: Sequence[bytes],
    by_key: Sequence[dict[bytes, int]],
    windows: Sequence[int],
    block_size: int,
) -> int:
    """How many blocks can be skipped: each group must have all that the next token attends to."""
    count = len(keys)
    for cached, window in zip(by_key, windows, strict=True):
        if not window:
            count = len(list(takewhile(cached.__contains__, keys[:count])))
    settled = False
    while not settled:
        settled = True
        for cached, window in zip(by_key, windows, strict=True):
            index = count
            while window and index > first_block_seen(count * block_size, window, block_size):
                index -= 1
                if keys[index] not in cached:
                    count, settled = index, False
    return count
