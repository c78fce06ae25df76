"""Names each full block of a sequence by a chain of hashes."""

from hashlib import sha256

from tokenjet.core.step import Ints


class BlockKeys:
    """The keys of one sequence's blocks, each hashed when it is first asked for.

    A key covers the salt, every token up to its block's end, and the `variant` of the model, such
    as an adapter. SHA-256 leaves no way to craft a prompt that is handed another prompt's KV.
    """

    __slots__ = ("_block_size", "_keys", "_salt", "_variant", "token_ids")

    def __init__(
        self, token_ids: Ints, block_size: int, salt: str | None, variant: bytes = b""
    ) -> None:
        self.token_ids = token_ids  # may be replaced by an array that begins with them
        self._block_size = block_size
        self._salt, self._variant = salt, variant
        self._keys: list[bytes] = []

    def first(self, count: int) -> list[bytes]:
        keys, size = self._keys, self._block_size
        if len(keys) < count:
            key = keys[-1] if keys else self._root()
            data = self.token_ids[len(keys) * size : count * size].tobytes()
            step = size * self.token_ids.itemsize
            for start in range(0, len(data), step):
                keys.append(key := sha256(key + data[start : start + step]).digest())
        return keys[:count]

    def _root(self) -> bytes:
        if self._salt is None and not self._variant:
            return bytes(32)
        salt = (self._salt or "").encode(errors="surrogatepass")
        if self._variant:  # no text holds these bytes
            salt += (b"\xfe" if self._salt is None else b"\xff") + self._variant
        # Inverted, so that no choice of salt yields another chain's key.
        digest = sha256(salt).digest()
        return bytes(byte ^ 0xFF for byte in digest)
