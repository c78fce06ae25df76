"""The part of a step's upload that lists its prompts' tiles for the recurrent layers."""

import numpy as np
from torch import Tensor

from tokenjet.core.step import Ints, StepPlan
from tokenjet.kernels.delta.prefill import TILE, TILE_FIELDS, list_tiles
from tokenjet.kernels.launch import cdiv
from tokenjet.layers.paged import RecurrentWork
from tokenjet.runner.graphs import GraphKey
from tokenjet.scheduler.cache.recurrent import SNAPSHOTS_PER_CHUNK

_FIRSTS_AT = 4  # behind the two sizes. Each list starts on a 16-byte boundary.
_NO_SNAPSHOTS = np.empty((0, 3), np.int32)


def _tiles_at(key: GraphKey) -> int:
    return _FIRSTS_AT + cdiv(key.sequences + 1, 4) * 4


def count_cells(key: GraphKey) -> int:
    tiles = min(key.tokens // TILE + (1 + SNAPSHOTS_PER_CHUNK) * key.sequences, key.tokens)
    return _tiles_at(key) + TILE_FIELDS * tiles


def write_lists(cells: Ints, key: GraphKey, plan: StepPlan, offsets: Ints, first: int) -> None:
    """The plan's entries from `first` on are chunks."""
    own = slice(first, len(plan.rows))
    snapshots = _NO_SNAPSHOTS if plan.snapshots is None else plan.snapshots
    chunks = offsets[own], plan.counts[own], plan.starts[own], plan.rows[own]
    tiles, firsts = list_tiles(*chunks, snapshots)
    cells[:2] = len(tiles), len(firsts) - 1
    cells[_FIRSTS_AT:][: len(firsts)] = firsts
    cells[_tiles_at(key) :][: tiles.size] = tiles.ravel()


def read_lists(cells: Tensor, key: GraphKey) -> RecurrentWork:
    tiles = cells[_tiles_at(key) :].view(-1, TILE_FIELDS)
    return RecurrentWork(cells[:2], tiles, cells[_FIRSTS_AT:][: key.sequences + 1])
