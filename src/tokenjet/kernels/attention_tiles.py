"""How decode attention divides its work among programs, as measured on an H100."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.kernels.launch import PREFETCH_BYTES, card, cdiv, power_of_two

MAX_SPLITS = 128
FEWEST_KEYS = 64  # for one program
_LONG_TILE = 128


def _key_bytes(cache: Tensor) -> int:
    return power_of_two(cache.shape[4]) * cache.element_size()


def _resident_programs(cache: Tensor) -> int:
    """The programs that run at once."""
    return 2 * card(cache).multiprocessors


def _has_long_tiles(cache: Tensor, count: int) -> bool:
    """A lone sequence divides evenly, so it can have few programs that each fill their SM."""
    small = cache.shape[4] <= 128 and cache.element_size() <= 2
    return count == 1 and small and card(cache).shared_bytes >= 200 << 10


def tile_for(cache: Tensor, count: int) -> tuple[int, int, int]:
    """Keys a tile, warps and pipeline stages, for `count` sequences."""
    key_bytes, fp8, heads = _key_bytes(cache), cache.element_size() == 1, count * cache.shape[1]
    if key_bytes > 256:
        return 32, 4, 2
    # Five stages hold two tiles and three hold one, since the block ids run ahead of them.
    if _has_long_tiles(cache, count):
        return _LONG_TILE, 4, 3 if fp8 else 5
    if heads < 128:
        return (64, 4, 5) if fp8 else (64, 2, 3)
    if heads <= 256:  # one or two an SM, where a lone warp saves the barriers' latency
        return 32, 1, 5
    # Two tiles in flight let the longest sequences keep memory busy once the rest have ended.
    return (64, 2, 5) if fp8 or (key_bytes, cache.element_size()) == (256, 2) else (64, 4, 3)


def keys_ahead(cache: Tensor, count: int, splits: int) -> int:
    """The keys that a program prefetches: none if programs have to wait for room on an SM."""
    heads, wave = count * cache.shape[1], _resident_programs(cache)
    if not 0 < heads <= wave:
        return 0
    return PREFETCH_BYTES // (min(heads * splits, wave) * 2 * _key_bytes(cache))


class Splitter:
    """Chooses decode attention's `span` and `splits` for caches shaped like `cache`."""

    def __init__(self, cache: Tensor) -> None:
        programs = _resident_programs(cache) if cache.is_cuda else 1
        self._wave = cdiv(programs, cache.shape[1])  # the sequences that fill the GPU
        self._fp8 = cache.element_size() == 1
        self._lone = 0
        if cache.is_cuda and _has_long_tiles(cache, 1):
            resident = programs // 2 if _key_bytes(cache) == 256 else programs
            self._lone = min(max(resident // cache.shape[1], 1), MAX_SPLITS)

    def splits_at(self, count: int) -> int:
        """The programs that share a long sequence's keys in a batch of this size."""
        if count == 1 and self._lone:
            return self._lone
        return min(max(cdiv(2 * self._wave, count), 4), MAX_SPLITS)

    def share(self, contexts: NDArray[np.int32], count: int) -> tuple[int, int]:
        """The span and the splits, padded to `count` sequences. The longest context is first."""
        if not len(contexts):
            return FEWEST_KEYS, 1
        if count == 1 and self._lone:  # a second tile costs less than merging two programs
            return _LONG_TILE, self._lone if contexts[0] >= 2 * _LONG_TILE else 1
        span = max(int(contexts.sum()) // self._wave, FEWEST_KEYS)
        if self._fp8 and span > 256:
            span = max(span // 2, 256)  # FP8 needs twice the programs to keep as many bytes moving
        return span, self.splits_at(count) if contexts.item(0) > 1.5 * span else 1
