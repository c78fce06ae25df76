"""What the scheduler asks of one KV group, whatever its layers keep."""

from typing import ClassVar, Protocol

from tokenjet.core.step import CacheGroup, Limits
from tokenjet.scheduler.cache.keys import BlockKeys
from tokenjet.scheduler.cache.pool import BlockPool, Indices

# A row, the keys of its full blocks, and how many of those it has offered before.
Offer = tuple[int, list[bytes], int]


class CacheKind(Protocol):
    """Keeps one group's blocks for every row. A hit's length counts blocks, and the rest tokens.

    It takes blocks from the pool, and tells the pool which cells of its table it has written.
    """

    # A hit needs every block of the prefix, and so rows with one prefix hold the same blocks.
    keeps_prefix: ClassVar[bool]

    def __init__(self, index: int, limits: Limits, pool: BlockPool) -> None: ...

    @staticmethod
    def most_blocks(group: CacheGroup, length: int, chunk: int, block_size: int) -> int:
        """The most that a request holds at once on its way to `length`, `chunk` tokens a step."""

    def longest_hit(self, keys: BlockKeys, most: int) -> int:
        """The longest prefix, up to `most`, after which this group can resume from the cache."""

    def hit_blocks(self, keys: BlockKeys, length: int) -> Indices:
        """The cached blocks that resuming there needs."""

    def cost(self, start: int, end: int, chunk: int) -> int:
        """The free blocks that a new row needs, beside its hit's, to get from `start` to `end`."""

    def growth(self, rows: Indices, ends: Indices, chunks: Indices) -> int:
        """The free blocks that running rows need to reach `ends`, `chunks` at a time."""

    def missing(self, rows: Indices, ends: Indices) -> Indices:
        """The blocks that each row lacks for a step that ends at `ends`."""

    def held(self, rows: Indices, skipped: Indices | int) -> Indices:
        """The blocks that each row holds, past a hit of length `skipped`."""

    def open(self, row: int, length: int, blocks: Indices) -> None:
        """Starts a row from a hit."""

    def extend(self, rows: Indices, ends: Indices) -> None:
        """Gives each row what it is `missing`."""

    def release_behind(self, rows: Indices, positions: Indices) -> None:
        """Gives back what no token from `positions` on reads."""

    def publish(self, offers: list[Offer]) -> None:
        """Lets other requests find these blocks."""

    def close(self, row: int) -> Indices:
        """Ends a row. Returns all that it holds, for the caller to release in that order."""
