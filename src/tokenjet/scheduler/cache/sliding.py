"""Sliding-window attention: a row holds only the blocks that its next tokens can still see."""

from typing import ClassVar

import numpy as np

from tokenjet.core.step import CacheGroup
from tokenjet.scheduler.cache.full import FullCache, advance
from tokenjet.scheduler.cache.keys import BlockKeys
from tokenjet.scheduler.cache.pool import Indices


class SlidingCache(FullCache):
    keeps_prefix: ClassVar[bool] = False

    @staticmethod
    def most_blocks(group: CacheGroup, length: int, chunk: int, block_size: int) -> int:
        size = block_size * group.span
        return min(-(-length // size), -(-(group.window + chunk) // size) + 1)

    def longest_hit(self, keys: BlockKeys, most: int) -> int:
        cached, chain = self._pool.cached(self._index), self._by_block(keys.first(most))
        most = index = most // self._span
        while index > self._first_read(most):
            index -= 1
            if chain[index] not in cached:
                most = index
        return most * self._span

    def growth(self, rows: Indices, ends: Indices, chunks: Indices) -> int:
        most = (chunks + (self._group.window + self._size - 1)) // self._size + 1
        room = np.maximum(most - self._lengths[rows] + self._firsts[rows], 0)
        return int(np.minimum(self.missing(rows, ends), room).sum())

    def release_behind(self, rows: Indices, positions: Indices) -> None:
        firsts = (positions - (self._group.window - 1)) // self._size
        if cells := advance(self._firsts, rows, firsts):
            blocks = self._table[cells]
            if self._pool.refs[blocks].max() == 1:  # so none is there twice
                self._pool.release(blocks)
            else:
                self._pool.release(*np.unique(blocks, return_counts=True))

    def _first_read(self, length: int) -> int:
        return max(length * self._size - self._group.window + 1, 0) // self._size
