"""Full attention: a row holds a block for every `block_size` tokens, until it ends."""

from itertools import takewhile
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from tokenjet.core.step import CacheGroup, Limits
from tokenjet.scheduler.cache.keys import BlockKeys
from tokenjet.scheduler.cache.kind import Offer
from tokenjet.scheduler.cache.pool import BlockPool, Indices


def advance(cursors: Indices, rows: Indices, targets: Indices) -> tuple[Indices, Indices] | None:
    """Moves rows' cursors up to their targets. Returns the row and index of each cell passed."""
    if len(rows) == 1:  # as for a lone prompt, which waits for this
        row, target = rows.item(), targets.item()
        if (start := cursors.item(row)) >= target:
            return None
        cursors[row] = target
        return rows.repeat(target - start), np.arange(start, target)
    starts = cursors[rows]
    if not len(moved := (targets > starts).nonzero()[0]):
        return None
    rows, starts, targets = rows[moved], starts[moved], targets[moved]
    cursors[rows], counts = targets, targets - starts
    if (total := (ends := counts.cumsum()).item(-1)) == len(rows):  # one each, as decodes have it
        return rows, starts
    return rows.repeat(counts), np.arange(total) + (targets - ends).repeat(counts)


class FullCache:
    """A row holds the blocks from `firsts[row]` up to `lengths[row]` of its table.

    Hits and keys count pages, of which a block has `span`.
    """

    keeps_prefix: ClassVar[bool] = True

    def __init__(self, index: int, limits: Limits, pool: BlockPool) -> None:
        self._index, self._group, self._pool = index, limits.cache_groups[index], pool
        self._span, self._size = self._group.span, self._group.span * limits.block_size
        rows, width = limits.max_num_seqs, -(-limits.max_model_len // self._size)
        self._table = np.zeros((rows, width), np.intp)
        self._firsts, self._lengths = np.zeros((2, rows), np.intp)

    @staticmethod
    def most_blocks(group: CacheGroup, length: int, chunk: int, block_size: int) -> int:
        return -(-length // (block_size * group.span))

    def longest_hit(self, keys: BlockKeys, most: int) -> int:
        cached = self._pool.cached(self._index)
        if most < self._span or keys.first(self._span)[-1] not in cached:
            return 0  # and a long prompt is hashed a chunk at a time, as it runs
        chain = self._by_block(keys.first(most))
        return len(list(takewhile(cached.__contains__, chain))) * self._span

    def hit_blocks(self, keys: BlockKeys, length: int) -> Indices:
        cached = self._pool.cached(self._index)
        needed = self._by_block(keys.first(length))[self._first_read(length // self._span) :]
        return np.array([cached[key] for key in needed], np.intp)

    def cost(self, start: int, end: int, chunk: int) -> int:
        return self.most_blocks(self._group, end - start, chunk, self._size // self._span)

    def growth(self, rows: Indices, ends: Indices, chunks: Indices) -> int:
        return int(self.missing(rows, ends).sum())

    def missing(self, rows: Indices, ends: Indices) -> Indices:
        return np.maximum((ends + (self._size - 1)) // self._size - self._lengths[rows], 0)

    def held(self, rows: Indices, skipped: Indices | int) -> Indices:
        firsts = np.maximum(self._firsts[rows], skipped // self._span)
        return np.maximum(self._lengths[rows] - firsts, 0)

    def open(self, row: int, length: int, blocks: Indices) -> None:
        self._lengths[row] = end = length // self._span
        self._firsts[row] = start = end - len(blocks)
        if start < end:
            self._pool.hold(blocks)
            self._table[row, start:end] = blocks
            self._note_writes(row, np.arange(start, end), blocks)

    def extend(self, rows: Indices, ends: Indices) -> None:
        if cells := advance(self._lengths, rows, (ends + (self._size - 1)) // self._size):
            self._table[cells] = blocks = self._pool.take(len(cells[0]))
            self._note_writes(*cells, blocks)

    def release_behind(self, rows: Indices, positions: Indices) -> None:
        """Every token reads all before it."""

    def publish(self, offers: list[Offer]) -> None:
        keys, blocks = [], []
        for row, chain, done in offers:
            chain, start = self._by_block(chain), max(self._firsts.item(row), done // self._span)
            keys += chain[start:]
            blocks += self._table[row, start : len(chain)].tolist()
        self._pool.publish(self._index, keys, blocks)

    def close(self, row: int) -> Indices:
        end, self._lengths[row] = self._lengths.item(row), 0
        # The last first, so that a prefix outlives what follows it.
        return self._table[row, self._firsts.item(row) : end][::-1]

    def find_shared(self, rows: Indices, lengths: Indices) -> tuple[Indices, int]:
        """Which rows have a block in common among their first `lengths`, and at what depth.

        It looks for the set that saves the most reads: among all rows at depths that double, and
        then at every depth of the best one.
        """
        lengths = lengths // self._span
        refs, depths = self._pool.refs, 1 << np.arange(max(int(lengths.max()), 1).bit_length())
        saved = (refs[self._table[rows[:, None], depths - 1]] - 1) * depths
        best = (saved * (depths <= lengths[:, None])).argmax() // len(depths)
        blocks = self._table[rows[best], : max(lengths[best], 1)]
        last = int(((refs[blocks] - 1) * np.arange(1, len(blocks) + 1)).argmax())
        sharing = (self._table[rows, last] == blocks[last]) & (lengths > last)
        return sharing.nonzero()[0], (last + 1) * self._span

    def begin_alike(self, rows: Indices, count: int) -> NDArray[np.bool_]:
        """Which rows have the first one's first blocks. A prefix may have been computed twice."""
        count = -(-count // self._span)
        return np.asarray((self._table[rows, :count] == self._table[rows[:1], :count]).all(1))

    def _by_block(self, keys: list[bytes]) -> list[bytes]:
        """A block goes by the key of its last page."""
        return keys if self._span == 1 else keys[self._span - 1 :: self._span]

    def _first_read(self, length: int) -> int:
        """The first block that the token after `length` blocks attends to."""
        return 0

    def _note_writes(self, rows: Indices | int, at: Indices, blocks: Indices) -> None:
        if (span := self._span) == 1:
            self._pool.note_writes(self._index, rows, at, blocks)
            return
        for page in range(span):
            self._pool.note_writes(self._index, rows, at * span + page, blocks * span + page)
