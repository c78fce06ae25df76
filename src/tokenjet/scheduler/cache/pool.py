"""The KV blocks: who holds each, which are free, and which can be found again by their content.

All of it is arrays, and dicts of bytes, so the garbage collector has nothing to walk.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenjet.core.step import Ints

Indices = NDArray[np.intp]

NONE = np.empty(0, np.intp)
_NO_WRITES = np.empty((0, 4), np.int32)


class BlockPool:
    """Hands out blank blocks first, then the cached block that has been free the longest."""

    def __init__(self, num_blocks: int, num_groups: int) -> None:
        self.num_free = num_blocks
        self.refs = np.zeros(num_blocks, np.intp)
        self._by_key: list[dict[bytes, int]] = [{} for _ in range(num_groups)]
        self._keys = np.full(num_blocks, None, object)
        self._groups = np.full(num_blocks, -1, np.int16)  # of a cached block; -1 for the others
        self._blank = np.arange(num_blocks)[::-1].copy()  # a stack
        self._num_blank = num_blocks
        # The free cached blocks, oldest first. A block that is held again leaves a hole of -1.
        self._queue = np.full(2 * num_blocks, -1, np.intp)
        self._places = np.full(num_blocks, -1, np.intp)
        self._head = self._tail = 0
        self._evicted: list[tuple[Indices, NDArray[np.int16]]] = []  # blocks, and their groups
        self._writes: list[Ints] = []

    def cached(self, group: int) -> dict[bytes, int]:
        """A group's blocks by their keys."""
        self.forget_evicted()
        return self._by_key[group]

    def forget_evicted(self) -> None:
        """Apart from `take`, so that a step can start first."""
        for blocks, groups in self._evicted:
            keys = self._keys[blocks].tolist()
            for block, group, key in zip(blocks.tolist(), groups.tolist(), keys, strict=True):
                if self._by_key[group].get(key) == block:
                    del self._by_key[group][key]
        self._evicted.clear()

    def take(self, count: int) -> Indices:
        """Returns `count` free blocks, each now held once."""
        assert 0 < count <= self.num_free
        top = self._num_blank
        if top:
            self._num_blank = max(top - count, 0)
            blocks = self._blank[self._num_blank : top][::-1].copy()
            if count > top:
                blocks = np.concatenate((blocks, self._evict(count - top)))
        else:
            blocks = self._evict(count)
        self.refs[blocks] = 1
        self.num_free -= count
        return blocks

    def hold(self, blocks: Indices) -> None:
        """Adds a holder to distinct cached blocks."""
        free = blocks[self.refs[blocks] == 0]
        self._queue[self._places[free]] = -1
        self.num_free -= len(free)
        self.refs[blocks] += 1

    def release(self, blocks: Indices, holders: Indices | int = 1) -> None:
        """Takes holders from distinct blocks. The first of them will be the first evicted."""
        refs = self.refs[blocks] - holders
        self.refs[blocks] = refs
        free = blocks[refs == 0]
        self.num_free += len(free)
        cached = self._groups[free] >= 0
        queued = free[cached]
        if len(queued):
            self._enqueue(queued)
        if count := len(free) - len(queued):
            self._blank[self._num_blank : self._num_blank + count] = free[~cached]
            self._num_blank += count

    def release_each(self, holdings: list[Indices]) -> None:
        """Releases these in turn, or all at once if no block is shared."""
        if len(holdings) > 1 and self.refs[blocks := np.concatenate(holdings)].sum() == len(blocks):
            holdings = [blocks]
        for blocks in holdings:
            self.release(blocks)

    def publish(self, group: int, keys: Sequence[bytes], blocks: list[int]) -> None:
        """Makes full blocks findable. Of two with one key the newer wins, as it lives longer."""
        cached = self.cached(group)
        for key, block in zip(keys, blocks, strict=True):
            cached[key], self._keys[block] = block, key
        self._groups[blocks] = group

    def unpublish(self, keys: Sequence[bytes]) -> None:
        for cached in self._by_key:
            for key in keys:
                cached.pop(key, None)

    def note_writes(self, group: int, rows: Indices | int, at: Indices, blocks: Indices) -> None:
        cells = np.empty((len(blocks), 4), np.int32)
        cells[:, 0], cells[:, 1], cells[:, 2], cells[:, 3] = group, rows, at, blocks
        self._writes.append(cells)

    def take_writes(self) -> Ints:
        """The cells of tables written since the last call, as `StepPlan.block_writes`."""
        writes, self._writes = self._writes or [_NO_WRITES], []
        return np.concatenate(writes) if len(writes) > 1 else writes[0]

    def _enqueue(self, blocks: Indices) -> None:
        if self._tail + len(blocks) > len(self._queue):
            queued = self._queue[self._head : self._tail]
            blocks = np.concatenate((queued[queued >= 0], blocks))
            self._head = self._tail = 0
        start, self._tail = self._tail, self._tail + len(blocks)
        self._queue[start : self._tail] = blocks
        self._places[blocks] = np.arange(start, self._tail)

    def _evict(self, count: int) -> Indices:
        span = count
        while True:
            oldest = self._queue[self._head : min(self._head + span, self._tail)]
            places = (oldest >= 0).nonzero()[0][:count]
            if len(places) == count:
                break
            span *= 8
        blocks = oldest[places]
        self._head += int(places[-1]) + 1
        self._evicted.append((blocks, self._groups[blocks]))
        self._groups[blocks] = -1
        return blocks
