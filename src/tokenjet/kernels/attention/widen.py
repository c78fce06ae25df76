"""Widen a long prompt's FP8 keys and values once for a step, and not once for each of its tiles.

Prefill attention is a fifth faster over 16 bits, which repays the copy from some 400 tokens on.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tokenjet.kernels.launch import card, cdiv, jit, launch, power_of_two, tl

FEWEST_TOKENS = 2049  # of a step. Shorter ones are mostly chats, which would pay for the launches
FEWEST_KEYS = 4096  # a shorter sequence's tiles would leave the card half empty, if launched apart
MOST_BYTES = 512 << 20


class Part(NamedTuple):
    """Some of a step's tiles, and what they attend over."""

    cache: Tensor
    tables: Tensor
    tiles: Tensor


@jit("num_tiles", "fewest", "most")
def _part_tiles(
    tiles: tl.tensor, parted: tl.tensor, num_tiles: int, fewest: int, most: int, BLOCK: tl.constexpr
) -> None:
    length, row = tl.load(tiles + 2), tl.load(tiles + 3)
    wanted = (length >= fewest) & (length <= most)
    cell, widened = tl.arange(0, 4)[None, :], 0
    for start in range(0, num_tiles, BLOCK):
        i = start + tl.arange(0, BLOCK)
        listed = i < num_tiles
        own = wanted & (tl.load(tiles + 4 * i + 1, listed, 0) > 0)
        own &= tl.load(tiles + 4 * i + 3, listed, 0) == row
        before = widened + tl.cumsum(own.to(tl.int32), 0) - own
        place = tl.where(own, num_tiles + before, i - before)
        tile = tl.load(tiles + 4 * i[:, None] + cell, listed[:, None], 0)
        tile = tl.where(own[:, None] & (cell == 3), 0, tile)  # its table has one row
        tl.store(parted + 4 * place[:, None] + cell, tile, listed[:, None])
        widened += tl.sum(own.to(tl.int32))


@jit("table_stride")
def _widen_pages(
    cache: tl.tensor, tables: tl.tensor, tiles: tl.tensor, own: tl.tensor, wide: tl.tensor,
    table: tl.tensor, table_stride: int, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    CELLS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    blocks, cell = tables + tl.load(tiles + 3) * table_stride, tl.arange(0, BLOCK)
    head, inside = tl.program_id(0), cell < CELLS
    for page in range(tl.program_id(1), tl.cdiv(tl.load(own + 2), PAGE), tl.num_programs(1)):
        source = (tl.load(blocks + page).to(tl.int64) * KV_HEADS + head) * CELLS
        values = tl.load(cache + source + cell, inside).to(tl.float32)
        target = (page * KV_HEADS + head) * CELLS
        tl.store(wide + target + cell, values.to(wide.dtype.element_ty), inside)
        tl.store(table + page, page)


def pays(qkv: Tensor, cache: Tensor, window: int) -> bool:
    return cache.element_size() == 1 and len(qkv) >= FEWEST_TOKENS and not window


def part(cache: Tensor, tables: Tensor, tiles: Tensor, dtype: torch.dtype) -> tuple[Part, Part]:
    """The tiles that stay as they are, and those of the longest sequence, over a copy of its cache.

    The host does not know that length, so the copy has room for any, up to `MOST_BYTES`.
    """
    _, kv_heads, _, page, size = cache.shape
    cells = 2 * page * size
    pages = min(tables.shape[1], MOST_BYTES // (kv_heads * cells * dtype.itemsize))
    wide = cache.new_empty((pages, *cache.shape[1:]), dtype=dtype)
    table, programs = tables.new_empty((1, pages)), cdiv(8 * card(cache).multiprocessors, kv_heads)
    others, own = parted = tiles.new_zeros((2, *tiles.shape))
    # Neither kernel starts early: attention reads its tiles before it waits for the one ahead.
    launch(_part_tiles, (1,), tiles, parted, len(tiles), FEWEST_KEYS, pages * page, BLOCK=512)
    launch(
        _widen_pages, (kv_heads, programs), cache, tables, tiles, own, wide, table,
        tables.stride(0), KV_HEADS=kv_heads, PAGE=page, CELLS=cells, BLOCK=power_of_two(cells),
        num_warps=8,
    )
    return Part(cache, tables, others), Part(wide, table, own)
