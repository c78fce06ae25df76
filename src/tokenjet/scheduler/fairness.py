"""Keeps a group, the sequences of one call, from shutting the other requests out."""

from collections.abc import Callable
from itertools import chain

import numpy as np

from tokenjet.core.step import Limits
from tokenjet.scheduler.cache.manager import CacheManager
from tokenjet.scheduler.rows import Rows, Sequence
from tokenjet.scheduler.waiting import Waiting


class Fairness:
    """Call it only while some request waits and some group runs."""

    def __init__(self, limits: Limits, rows: Rows, waiting: Waiting, cache: CacheManager) -> None:
        self._limits, self._rows, self._waiting, self._cache = limits, rows, waiting, cache

    def make_way(
        self, blocks_lacking: Callable[[Sequence], int], preempt: Callable[[int], None]
    ) -> None:
        """Has a dominant group wait behind the others, and make room for the first of them."""
        if (group := self._dominant_group()) is None:
            return
        self._waiting.defer(group)
        waiter, by_group = self._waiting.first(), self._rows.by_group
        if waiter.request.priority > self._rows.priorities[by_group[group][0]]:
            return
        # The group stays the larger of the two, or they would preempt each other for ever.
        victims = np.array(by_group[group][: len(by_group.get(waiter.group, ())) : -1], np.intp)
        if len(victims):
            lacking = blocks_lacking(waiter)
            freed = self._cache.held(victims, with_hit=False).cumsum()
            count = int(freed.searchsorted(lacking)) + 1 if lacking > 0 else not self._rows.free
            if count <= len(victims):
                for row in victims[:count].tolist():
                    preempt(row)
                self._waiting.defer(group)

    def pass_turn(self, admitted: Sequence) -> None:
        """Siblings go in together only while they share a cached prompt, up to half of the rows."""
        rows = len(self._rows.by_group.get(admitted.group, ()))
        may_keep = admitted.uses_cache and 0 < 2 * rows < self._limits.max_num_seqs
        if not (may_keep and self._waiting.first().request.prompt == admitted.request.prompt):
            self._waiting.defer(admitted.group)

    def _dominant_group(self) -> int | None:
        """The group that holds over half of the rows or of the blocks, if one does."""
        groups = self._rows.by_group
        sizes = np.fromiter(map(len, groups.values()), np.intp, len(groups))
        rows = np.fromiter(chain.from_iterable(groups.values()), np.intp)
        oldest = sizes.cumsum() - sizes
        blocks = self._cache.held(rows, with_hit=False)
        blocks[oldest] = self._cache.held(rows[oldest], with_hit=True)
        held = np.add.reduceat(blocks, oldest)
        shares = np.maximum(sizes / self._limits.max_num_seqs, held / self._limits.num_blocks)
        return list(groups)[shares.argmax()] if shares.max() > 0.5 else None
