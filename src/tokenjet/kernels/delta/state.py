"""A request's recurrent state lies in blocks of the KV cache's pool, so that they share memory.

The pool is seen as float32 `[slabs, blocks, page]`, and a state as lines of one head's size. They
fill the pages of its first block, then of its second, and so on. A layer has, from its `first`
line, which is a multiple of the size: a matrix `[key, value]` for each value head, and then a ring
of the convolution's last inputs, `[position % taps, head of Q, K or V]`. A decode writes the one
place of the ring that it does not read, so heads that share their keys cannot race.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tokenjet.kernels.launch import cdiv, jit, launch, tl
from tokenjet.ops import custom_op


def count_lines(key_heads: int, heads: int, size: int, taps: int) -> int:
    """Of one layer."""
    return heads * size + taps * (2 * key_heads + heads)


def find_lines(
    pool: Tensor, table: Tensor, first: int, count: int, size: int
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """A view of the pool, and the index into it of `count` lines of the state in `table`."""
    slabs, per_page = len(pool), pool.shape[2] // size
    line = torch.arange(first, first + count, device=pool.device)
    page = line // per_page
    lines = pool[:, :, : per_page * size].unflatten(2, (per_page, size))
    return lines, (page % slabs, table[page // slabs].long(), line % per_page)


@jit()
def locate(
    pool: tl.tensor, blocks: tl.tensor, table: tl.tensor, line: tl.tensor,
    SLABS: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:
    """Where each line starts."""
    page = line // (PAGE // SIZE)
    block = tl.load(table + page // SLABS)
    return pool + (((page % SLABS).to(tl.int64) * blocks + block) * PAGE
                   + line % (PAGE // SIZE) * SIZE)


@jit()
def locate_matrix(
    pool: tl.tensor, blocks: tl.tensor, table: tl.tensor, first: tl.tensor,
    SLABS: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, d: tl.tensor = None,
) -> tl.tensor:
    """A column of where its lines start. A `RUN` of them is in one page, which spares registers."""
    RUN: tl.constexpr = (PAGE // SIZE | SIZE) & -(PAGE // SIZE | SIZE)
    if d is None:  # Gluon brings its own
        d = tl.arange(0, SIZE)
    runs = locate(pool, blocks, table, first + d // RUN * RUN, SLABS, PAGE, SIZE)
    return (runs + d % RUN * SIZE)[:, None]


def sizes_of(pool: Tensor, conv: Tensor, bias: Tensor, gain: Tensor) -> dict[str, int]:
    """The constants that the kernels share."""
    heads, size = len(bias), len(gain)
    return dict(
        KEY_HEADS=(len(conv) // size - heads) // 2, HEADS=heads, SIZE=size, TAPS=conv.shape[1],
        SLABS=len(pool), PAGE=pool.shape[2],
    )


@custom_op("tokenjet::copy_blocks", mutates_args=("pool",))
def copy_blocks(pool: Tensor, pairs: Tensor) -> None:
    """Copy a block to another for each of `pairs [n, 2]`. No target is also a source."""
    for source, target in pairs.tolist():
        pool[:, target] = pool[:, source]


@jit("blocks")
def _copy_blocks(
    pool: tl.tensor, pairs: tl.tensor, blocks: int, PAGE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pair, slab = pairs + 2 * tl.program_id(0), tl.program_id(1).to(tl.int64) * blocks
    at = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(pool + (slab + tl.load(pair)) * PAGE + at, at < PAGE)
    tl.store(pool + (slab + tl.load(pair + 1)) * PAGE + at, values, at < PAGE)


@copy_blocks.register_kernel("cuda")
def copy_blocks_triton(pool: Tensor, pairs: Tensor) -> None:
    slabs, blocks, page = pool.shape
    grid = len(pairs), slabs, cdiv(page, 4096)
    launch(_copy_blocks, grid, pool, pairs, blocks, PAGE=page, BLOCK=4096)
