"""Recurrent layers: a row holds one state of a fixed size, which every token overwrites.

So no row can share another's. A hit needs a snapshot, a copy of the state after a whole block,
which is as many blocks of the pool again and is evicted like any others.
"""

from typing import ClassVar

import numpy as np

from tokenjet.core.step import CacheGroup, Ints, Limits
from tokenjet.scheduler.cache.keys import BlockKeys
from tokenjet.scheduler.cache.kind import Offer
from tokenjet.scheduler.cache.pool import NONE, BlockPool, Indices

# That a chunk can take on its way. A row's table has the state's blocks, and then theirs.
SNAPSHOTS_PER_CHUNK = 4


class RecurrentCache:
    """It is the last group, so that the others hold their hits before it takes any block."""

    keeps_prefix: ClassVar[bool] = False

    def __init__(self, index: int, limits: Limits, pool: BlockPool) -> None:
        self._index, self._pool = index, pool
        self._count = count = limits.cache_groups[index].state_blocks
        self._table = np.zeros((limits.max_num_seqs, count), np.intp)
        # The first block has the prefix's own key, so forgetting a prefix forgets its snapshot.
        self._suffixes = [b"", *(i.to_bytes(4, "little") for i in range(1, count))]
        self._copies: list[tuple[Indices, Indices]] = []
        self._lent: list[Indices] = []  # the snapshots that the step being planned reads or writes

    @staticmethod
    def most_blocks(group: CacheGroup, length: int, chunk: int, block_size: int) -> int:
        return 2 * group.state_blocks  # with the snapshot that it starts from

    def longest_hit(self, keys: BlockKeys, most: int) -> int:
        cached, chain = self._pool.cached(self._index), keys.first(most)
        while most and not (chain[most - 1] in cached and len(self._find(chain[most - 1]))):
            most -= 1
        return most

    def hit_blocks(self, keys: BlockKeys, length: int) -> Indices:
        return self._find(keys.first(length)[-1])

    def cost(self, start: int, end: int, chunk: int) -> int:
        return self._count

    def growth(self, rows: Indices, ends: Indices, chunks: Indices) -> int:
        return 0

    def missing(self, rows: Indices, ends: Indices) -> Indices:
        return np.zeros_like(rows)

    def held(self, rows: Indices, skipped: Indices | int) -> Indices:
        return np.full_like(rows, self._count)

    def open(self, row: int, length: int, blocks: Indices) -> None:
        self._lend(blocks)
        self._table[row] = state = self._pool.take(self._count)
        self._pool.note_writes(self._index, row, np.arange(self._count), state)
        if length:
            self._copies.append((blocks, state))

    def extend(self, rows: Indices, ends: Indices) -> None:
        """A state does not grow."""

    def release_behind(self, rows: Indices, positions: Indices) -> None:
        """Every token reads all of it."""

    def publish(self, offers: list[Offer]) -> None:
        """Snapshots are published as they are planned."""

    def close(self, row: int) -> Indices:
        return self._table[row, :]

    def snapshot_now(self, row: int, key: bytes, replaced: bytes | None = None) -> None:
        """Copies a row's state before the step: over the `replaced` snapshot, if that is idle."""
        if len(blocks := self._claim(key, replaced)):
            self._copies.append((self._table[row].copy(), blocks))

    def snapshot_within(self, row: int, key: bytes, nth: int) -> int:
        """Gives a chunk's `nth` snapshot blocks. Returns their first cell in the table, or 0."""
        if not len(blocks := self._claim(key, None)):
            return 0
        cell = (1 + nth) * self._count
        self._pool.note_writes(self._index, row, cell + np.arange(self._count), blocks)
        return cell

    def finish_plan(self) -> Ints | None:
        """Returns `StepPlan.block_copies`. Steps run in order, so the snapshots are free again."""
        while self._lent:
            self._pool.release(self._lent.pop())
        copies, self._copies = self._copies, []
        return np.concatenate(copies, axis=1).T.astype(np.int32) if copies else None

    def _find(self, key: bytes) -> Indices:
        """A snapshot's blocks, or none unless all are there."""
        cached = self._pool.cached(self._index)
        blocks = np.array([cached.get(key + suffix, -1) for suffix in self._suffixes], np.intp)
        return blocks if blocks.min() >= 0 else NONE

    def _lend(self, blocks: Indices) -> None:
        self._pool.hold(blocks)
        self._lent.append(blocks)

    def _claim(self, key: bytes, replaced: bytes | None) -> Indices:
        """Blocks for a new snapshot; none if it exists, or if running requests hold too many."""
        pool = self._pool
        if len(self._find(key)):
            return NONE
        if replaced and len(blocks := self._find(replaced)) and not pool.refs[blocks].any():
            self._lend(blocks)
            cached = pool.cached(self._index)
            for suffix in self._suffixes:
                del cached[replaced + suffix]
        elif pool.num_free >= self._count:
            self._lent.append(blocks := pool.take(self._count))
        else:
            return NONE
        pool.publish(self._index, [key + suffix for suffix in self._suffixes], blocks.tolist())
        return blocks
