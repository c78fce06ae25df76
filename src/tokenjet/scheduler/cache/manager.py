"""A row's blocks in all the KV groups at once, and the prefix that all of them have cached."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tokenjet.core.step import CacheGroup, Limits
from tokenjet.scheduler.cache.full import FullCache
from tokenjet.scheduler.cache.keys import BlockKeys
from tokenjet.scheduler.cache.kind import CacheKind
from tokenjet.scheduler.cache.pool import NONE, BlockPool, Indices
from tokenjet.scheduler.cache.recurrent import RecurrentCache
from tokenjet.scheduler.cache.sliding import SlidingCache

KINDS: dict[str, type[CacheKind]] = {
    "full": FullCache,
    "sliding": SlidingCache,
    "recurrent": RecurrentCache,
}


def most_blocks(groups: Iterable[CacheGroup], length: int, chunk: int, block_size: int) -> int:
    """The most that a request holds at once on its way to `length`, `chunk` tokens a step."""
    return sum(KINDS[g.kind].most_blocks(g, length, chunk, block_size) for g in groups)


class Hit(NamedTuple):
    """A cached prefix."""

    length: int  # in blocks
    blocks: list[Indices]  # by group: those that it needs to resume there
    seen: int  # the longer prefix that some group has cached


class CacheManager:
    """Each method does for all groups what `CacheKind` describes for one."""

    def __init__(self, limits: Limits) -> None:
        self._size, groups = limits.block_size, limits.cache_groups
        self.pool = BlockPool(limits.num_blocks, len(groups))
        kinds = [KINDS[group.kind](i, limits, self.pool) for i, group in enumerate(groups)]
        # Those that can tell a miss from the first block go first.
        self._kinds = sorted(kinds, key=lambda kind: not kind.keeps_prefix)
        self.states = kinds[-1] if isinstance(kinds[-1], RecurrentCache) else None
        self.keeps_prefix = all(kind.keeps_prefix for kind in kinds)  # so none releases behind
        growing = (group for group in groups if not group.state_blocks)
        self.blocks_per_token = most_blocks(growing, 1, 1, self._size)  # at most
        self._miss = Hit(0, [NONE] * len(kinds), 0)
        self.borrowed = np.zeros(limits.max_num_seqs, np.intp)  # the length of each row's hit
        self._published: dict[int, int] = {}  # by open row: how many of its blocks

    def find(self, keys: BlockKeys, most: int) -> Hit:
        """The longest prefix of up to `most` blocks after which every group can resume."""
        length, asked, seen = most, None, 0
        while length != asked:  # one group's shorter hit may be no hit for another
            asked = length
            for kind in self._kinds:
                length = length and kind.longest_hit(keys, length)
                seen = max(seen, length)
        if not length:
            return self._miss._replace(seen=seen) if seen else self._miss
        return Hit(length, [kind.hit_blocks(keys, length) for kind in self._kinds], seen)

    def cost(self, hit: Hit, end: int, chunk: int) -> int:
        start, total = hit.length * self._size, 0
        for kind in self._kinds:
            total += kind.cost(start, end, chunk)
        for blocks in hit.blocks if start else ():  # those that are free leave the pool too
            total += int(np.count_nonzero(self.pool.refs[blocks] == 0))
        return total

    def has_room(self, num_rows: int, tokens: int) -> bool:
        """Whether so many rows can surely grow by so many tokens in all. It looks at no row."""
        return (num_rows + tokens // self._size) * self.blocks_per_token <= self.pool.num_free

    def growth(self, rows: Indices, ends: Indices, chunks: Indices) -> int:
        return sum(kind.growth(rows, ends, chunks) for kind in self._kinds)

    def missing(self, rows: Indices, ends: Indices) -> Indices:
        first, *others = (kind.missing(rows, ends) for kind in self._kinds)
        return sum(others, first)

    def held(self, rows: Indices, with_hit: bool) -> Indices:
        skipped = 0 if with_hit else self.borrowed[rows]
        first, *others = (kind.held(rows, skipped) for kind in self._kinds)
        return sum(others, first)

    def open(self, row: int, hit: Hit) -> None:
        self._published[row] = self.borrowed[row] = hit.length
        for index, kind in enumerate(self._kinds):
            kind.open(row, hit.length, hit.blocks[index])

    def is_open(self, row: int) -> bool:
        return row in self._published

    def extend(self, rows: Indices, ends: Indices) -> None:
        for kind in self._kinds:
            kind.extend(rows, ends)

    def release_behind(self, rows: Indices, positions: Indices) -> None:
        for kind in self._kinds:
            kind.release_behind(rows, positions)

    def publish(self, prefixes: Iterable[tuple[int, BlockKeys, int]]) -> None:
        """Offers the full blocks among rows' first tokens, whose KV must be cached or in a plan."""
        offers = []
        for row, keys, length in prefixes:
            if (count := length // self._size) > (done := self._published[row]):
                self._published[row] = count
                offers.append((row, keys.first(count), done))
        if offers:
            for kind in self._kinds:
                kind.publish(offers)

    def close(self, rows: list[int]) -> None:
        for row in rows:
            del self._published[row]
        self.pool.release_each([kind.close(row) for row in rows for kind in self._kinds])

    def shared_prefix(self, rows: Indices, starts: Indices) -> tuple[Indices, int]:
        """Which rows have the same blocks of full attention, and for how many tokens."""
        full = [kind for kind in self._kinds if type(kind) is FullCache]
        if not (full and self.borrowed[rows].any()):
            return NONE, 0
        sharers, count = full[0].find_shared(rows, (starts - 1) // self._size)
        for kind in full:
            sharers = sharers[kind.begin_alike(rows[sharers], count)]
        return sharers, count * self._size
