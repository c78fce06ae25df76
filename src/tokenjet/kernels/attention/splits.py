"""How decode attention divides its work among programs, as measured on an H100."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.kernels.launch import PREFETCH_BYTES, card, cdiv, power_of_two

Ints = NDArray[np.int32]

_FEWEST_KEYS = 64  # for one program
_LONG_TILE = 128
UNEVEN = 8  # sequences. From here on the longest sets the time, unless pieces are short


def _key_bytes(cache: Tensor) -> int:
    return power_of_two(cache.shape[4]) * cache.element_size()


def _resident_programs(cache: Tensor) -> int:
    """The programs that run at once."""
    return 2 * card(cache).multiprocessors


def _is_roomy(cache: Tensor) -> bool:
    return card(cache).shared_bytes >= 200 << 10


def _has_long_tiles(cache: Tensor, count: int) -> bool:
    """A lone sequence divides evenly, so it can have few programs that each fill their SM."""
    small = cache.shape[4] <= 128 and cache.element_size() <= 2
    return count == 1 and small and _is_roomy(cache)


def tile_for(cache: Tensor, count: int) -> tuple[int, int, int]:
    """Keys a tile, warps and pipeline stages, for `count` sequences."""
    key_bytes, fp8, heads = _key_bytes(cache), cache.element_size() == 1, count * cache.shape[1]
    if (key_bytes, cache.element_size()) == (512, 2) and count >= 32 and _is_roomy(cache):
        return 64, 4, 3
    if key_bytes > 256:
        return 32, 4, 2
    # Five stages hold two tiles and three hold one, since the block ids run ahead of them.
    if _has_long_tiles(cache, count):
        return _LONG_TILE, 4, 3 if fp8 else 5
    if fp8 and heads <= 512 and _is_roomy(cache):
        return (128, 4, 5) if heads < 128 else (64, 2, 7)
    if heads <= 256:  # one or two an SM, where a lone warp saves the barriers' latency
        return 32, 1, 5
    # Two tiles in flight let the longest sequences keep memory busy once the rest have ended.
    return (64, 2, 5) if fp8 or (key_bytes, cache.element_size()) == (256, 2) else (64, 4, 3)


def keys_ahead(cache: Tensor, count: int, pieces: int) -> int:
    """The keys that a program prefetches: none if most programs have to wait for room on an SM."""
    heads, wave = cache.shape[1], _resident_programs(cache)
    small = cache.element_size() == 2 and cache.shape[4] <= 128
    if small and count >= UNEVEN and wave < count * heads <= 2 * wave:
        return 64
    if not 0 < count * heads <= wave:
        return 0
    return PREFETCH_BYTES // (min(pieces * heads, wave) * 2 * _key_bytes(cache))


def prefix_tile(cache: Tensor) -> tuple[int, int, int]:
    """Queries, keys and pipeline stages for a shared prefix. They leave room for `_decode`."""
    size, item_bytes = power_of_two(cache.shape[4]), cache.element_size()
    queries = 64 if size <= 256 else 32  # or their output would outgrow the registers
    keys = min(max(8192 // size, 16), 64) if item_bytes <= 2 else 16
    return queries, keys, 5 if item_bytes == 1 and size <= 128 else 3


class Splitter:
    """Cuts the keys of decoding sequences into enough pieces to fill the GPU that holds `cache`."""

    def __init__(self, cache: Tensor) -> None:
        self._wave = cdiv(_resident_programs(cache), cache.shape[1])  # pieces that run at once
        self._splits = card(cache).capability > 0
        self._fp8 = cache.element_size() == 1
        # For uneven batches up to a size: the waves of pieces to cut them into.
        self._waves, heads = (4, 768) if self._fp8 else (3, 256)
        self._largest_uneven = heads // cache.shape[1]
        self._lone = 0
        if _has_long_tiles(cache, 1):
            programs = _resident_programs(cache) // (2 if _key_bytes(cache) == 256 else 1)
            self._lone = max(programs // cache.shape[1], 1)

    def most_pieces(self, size: int) -> int:
        """For a launch that is padded to `size` sequences."""
        waves = self._waves if size >= UNEVEN else 1 + self._fp8
        return self._lone if size == 1 and self._lone else size + self._wave * waves

    def count_pieces(self, keys: Ints, size: int) -> Ints:
        """For sequences with at most this many keys of their own, in a launch padded to `size`."""
        if not self._splits:
            return np.ones_like(keys)
        if size == 1 and self._lone:  # a second tile costs less than merging two programs
            tiles = cdiv(keys.item(), _LONG_TILE)
            return np.array([min(tiles, self._lone) if tiles > 2 else 1], keys.dtype)
        if UNEVEN <= size <= self._largest_uneven:
            return -(-keys // max(cdiv(int(keys.sum()), self._wave * self._waves), _FEWEST_KEYS))
        span = max(cdiv(int(keys.sum()), self._wave), _FEWEST_KEYS)
        if self._fp8 and span > 256:
            span = max(cdiv(span, 2), 256)  # FP8 needs twice the programs to move as many bytes
        return np.maximum((keys + span // 2) // span, 1)


class LatentSplitter:
    """The same for latent attention, whose programs take an SM each and are slow to start."""

    def __init__(self, cache: Tensor) -> None:
        self._card = card(cache)

    def most_pieces(self, size: int) -> int:
        """Whole waves, with at least two pieces for each sequence."""
        return self._card.multiprocessors * cdiv(2 * size, self._card.multiprocessors)

    def count_pieces(self, keys: Ints, size: int) -> Ints:
        """The shortest pieces that fit those waves."""
        if not self._card.capability:
            return np.ones_like(keys)
        most = self.most_pieces(size)
        even = max(cdiv(int(keys.sum()), most), _FEWEST_KEYS)
        counts = -(-keys // np.linspace(even, 2 * even, 9, dtype=keys.dtype)[:, None])
        fitting: Ints = counts[(counts.sum(1) <= most).argmax()]
        return fitting


def list_pieces(counts: Ints, shares: NDArray[np.bool_], pieces: Ints, merges: Ints) -> None:
    """Fill the lists `[n, 4]` of `decode_attention`. Zeros pad them.

    A piece is its sequence, its index, that sequence's count, and whether it shares the prefix. A
    merge is the same with the first piece's place in the list for the index.
    """
    table = np.empty((len(counts), 4), np.int32)
    table[:, 0], table[:, 1] = np.arange(len(counts)), np.add.accumulate(counts) - counts
    table[:, 2], table[:, 3] = counts, shares
    listed, merged = table.repeat(counts, 0), table.compress((counts > 1) | shares, 0)
    listed[:, 1] = np.arange(len(listed)) - listed[:, 1]
    pieces[: len(listed)], pieces[len(listed) :] = listed, 0
    merges[: len(merged)], merges[len(merged) :] = merged, 0
