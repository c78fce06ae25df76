"""Gated DeltaNet for chunks of prompts, a tile of 64 tokens at a time, in matrix products.

Let G be the running sum of g in a tile, D[i, j] = exp(G[i] − G[j]) for j ≤ i, and S the state
before it. The corrections that its tokens write solve a triangular system:

    U = T (V − exp(G) K S),  for T = (I + β (K Kᵀ ∘ D, below the diagonal))⁻¹ β
    O = exp(G) Q S + (Q Kᵀ ∘ D) U
    S = exp(G[last]) S + Kᵀ (exp(G[last] − G) U)

T and Q Kᵀ ∘ D do not depend on S, so `_solve` finds them for all tiles at once, and only `_scan`
goes through a chunk's tiles in turn. Each kernel runs a fixed grid over lists on the device.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.kernels.delta.reference import advance, gated_norm, log_decay, silu, unit
from tokenjet.kernels.delta.serial import scan_tokens
from tokenjet.kernels.delta.state import count_lines, find_lines, locate, locate_matrix, sizes_of
from tokenjet.kernels.launch import card, cdiv, jit, launch, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.swiglu import sigmoid
from tokenjet.ops import custom_op
from tokenjet.ops.invariance import is_invariant

Ints = NDArray[np.int32]

TILE = 64
# A tile's first token, its count, that token's position, its row, the chunk's tokens before and
# after it, and the cell of the row's table at which a snapshot to take after it begins, or 0.
TILE_FIELDS = 7
_CHUNKS_AT_ONCE = 8


def list_tiles(
    offsets: Ints, counts: Ints, starts: Ints, rows: Ints, snapshots: Ints
) -> tuple[Ints, Ints]:
    """The chunks' tiles, and the index of each chunk's first one, followed by their number.

    `snapshots [n, 3]` are rows, lengths and cells. A tile ends at each.
    """
    cells: dict[int, dict[int, int]] = {}
    for row, length, cell in snapshots.tolist():
        cells.setdefault(row, {})[length] = cell
    tiles, firsts = list[tuple[int, ...]](), [0]
    for offset, count, start, row in np.stack((offsets, counts, starts, rows), 1).tolist():
        taken, end = cells.get(row, {}), start + count
        for low, high in pairwise(sorted({start, *taken, end})):
            for at, to in pairwise((*range(low, high, TILE), high)):
                before, cell = at - start, taken.get(to, 0)
                tiles.append((offset + before, to - at, at, row, before, end - to, cell))
        firsts.append(len(tiles))
    return np.array(tiles, np.int32).reshape(-1, TILE_FIELDS), np.array(firsts, np.int32)


@custom_op("tokenjet::delta_prefill", mutates_args=("pool", "out"))
def delta_prefill(
    x: Tensor, gates: Tensor, conv: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor,
    eps: float, pool: Tensor, tables: Tensor, first: int, sizes: Tensor, tiles: Tensor,
    firsts: Tensor, out: Tensor,
) -> None:
    """`tiles` and `firsts` are from `list_tiles`. `sizes` has the numbers of tiles and chunks."""
    heads, size, weights = len(bias), len(gain), (conv, log_rate, bias, gain, eps)
    span = first, count_lines((len(conv) // size - heads) // 2, heads, size, conv.shape[1]), size
    for token, count, position, row, _, _, cell in tiles[: int(sizes[0])].tolist():
        own, table = slice(token, token + count), tables[row]
        out[own] = advance(x[own], gates[own], *weights, pool, table, first, position)
        if cell:
            lines, state = find_lines(pool, table, *span)
            lines[find_lines(pool, table[cell:], *span)[1]] = lines[state]


@jit()
def _read_tile(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    at = tiles + 7 * index
    return (
        tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6),
    )


@jit("blocks", "table_stride", "first")
def _convolve(
    x: tl.tensor, conv: tl.tensor, mixed: tl.tensor, pool: tl.tensor, tables: tl.tensor,
    first: int, sizes: tl.tensor, tiles: tl.tensor, blocks: int, table_stride: int, x_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
    SLABS: tl.constexpr, PAGE: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr,
) -> None:
    """`BT` tokens of a head of Q, K or V. It reads the row's ring, and writes snapshots' rings."""
    RING_HEADS: tl.constexpr = 2 * KEY_HEADS + HEADS
    head, d, skipped = tl.program_id(0), tl.arange(0, SIZE), tl.program_id(2) * BT
    t = skipped + tl.arange(0, BT)
    ring, column = first + HEADS * SIZE + head, head * SIZE + d
    wait_for_inputs(PDL)
    let_next_start(PDL)
    for index in range(tl.program_id(1), tl.load(sizes), tl.num_programs(1)):
        token, count, position, row, before, _after, cell = _read_tile(tiles, index)
        table, inputs = tables + row * table_stride, x + token * x_stride + column
        total = tl.zeros((BT, SIZE), tl.float32)
        for back in tl.static_range(TAPS):
            inside = (t < count) & (t - back >= -before)
            values = tl.load(inputs[None, :] + (t - back)[:, None] * x_stride, inside[:, None], 0.0)
            weights = tl.load(conv + column * TAPS + (TAPS - 1 - back)).to(tl.float32)
            total += values.to(tl.float32) * weights[None, :]
        if before + skipped < TAPS - 1:  # the inputs from before the chunk are in the ring
            for back in tl.static_range(1, TAPS):
                old = position - before - back
                line = ring + (old + TAPS) % TAPS * RING_HEADS
                past = locate(pool, blocks, table, line, SLABS, PAGE, SIZE) + d
                tap = (TAPS - 1 - back - before - t)[:, None]
                spread = tl.load(conv + column[None, :] * TAPS + tap, tap >= 0, 0.0)
                total += tl.load(past, old >= 0, 0.0)[None, :] * spread.to(tl.float32)
        total = silu(total)
        if head < 2 * KEY_HEADS:
            total = unit(total)
        to = mixed + (token + t[:, None]) * (RING_HEADS * SIZE) + column[None, :]
        tl.store(to, total.to(mixed.dtype.element_ty), t[:, None] < count)
        if (cell > 0) & (skipped == 0):
            for back in tl.static_range(1, TAPS + 1):
                line = ring + (position + count + TAPS - back) % TAPS * RING_HEADS
                new = count - back >= -before
                kept = tl.load(locate(pool, blocks, table, line, SLABS, PAGE, SIZE) + d)
                given = tl.load(inputs + (count - back) * x_stride, new, 0.0).to(tl.float32)
                copy = locate(pool, blocks, table + cell, line, SLABS, PAGE, SIZE) + d
                tl.store(copy, tl.where(new, given, kept))


@jit()
def _solve(
    mixed: tl.tensor, gates: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, sums: tl.tensor,
    solved: tl.tensor, sizes: tl.tensor, tiles: tl.tensor, gates_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, BT: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:
    """For each token and head: G in `sums`, and its rows of T and of Q Kᵀ ∘ D in `solved`."""
    head, d, t = tl.program_id(0), tl.arange(0, SIZE), tl.arange(0, BT)
    i, j = t[:, None], t[None, :]
    wait_for_inputs(PDL)
    let_next_start(PDL)
    for index in tl.range(tl.program_id(1), tl.load(sizes), tl.num_programs(1), num_stages=1):
        token, count = tl.load(tiles + 7 * index).to(tl.int64), tl.load(tiles + 7 * index + 1)
        own_gates = gates + (token + t) * gates_stride + head
        beta = sigmoid(tl.load(own_gates, t < count, 0.0).to(tl.float32))
        rate = tl.load(own_gates + HEADS, t < count, 0.0).to(tl.float32)
        g = log_decay(rate, tl.load(log_rate + head), tl.load(bias + head))
        g = tl.cumsum(tl.where(t < count, g, 0.0), 0)
        tl.store(sums + (token + t) * HEADS + head, g, t < count)

        heads = (token + i) * (2 * KEY_HEADS + HEADS) + head // (HEADS // KEY_HEADS)
        q = tl.load(mixed + heads * SIZE + d[None, :], i < count, 0.0)
        k = tl.load(mixed + (heads + KEY_HEADS) * SIZE + d[None, :], i < count, 0.0)
        decays = tl.exp(tl.where(i >= j, g[:, None] - g[None, :], float("-inf")))
        to = solved + ((token + i) * HEADS + head) * (2 * BT) + j
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * decays
        tl.store(to + BT, scores.to(solved.dtype.element_ty), i < count)
        below = tl.dot(k, tl.trans(k), input_precision=PRECISION) * decays * beta[:, None]
        below = tl.where(i > j, below, 0.0)

        # The inverses of the diagonal's blocks give those of blocks twice as large.
        inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
        for level in range(1, 6):
            corners = tl.where((i ^ j) >> level == 1, below, 0.0)
            left = tl.dot(inverse, corners, input_precision=PRECISION)
            inverse -= tl.dot(left, inverse, input_precision=PRECISION)
        tl.store(to, (inverse * beta[None, :]).to(solved.dtype.element_ty), i < count)


@jit("blocks", "table_stride", "first")
def _scan(
    mixed: tl.tensor, sums: tl.tensor, solved: tl.tensor, out: tl.tensor, pool: tl.tensor,
    tables: tl.tensor, first: int, sizes: tl.tensor, tiles: tl.tensor, firsts: tl.tensor,
    blocks: int, table_stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, TAPS: tl.constexpr, SLABS: tl.constexpr, PAGE: tl.constexpr,
    BT: tl.constexpr, BV: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:
    """`BV` columns of one head's state, through all tiles of a chunk. It leaves O in `out`."""
    head, d, t = tl.program_id(1), tl.arange(0, SIZE), tl.arange(0, BT)
    i, column = t[:, None], tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    key_head, lines = head // (HEADS // KEY_HEADS), first + head * SIZE
    narrow: tl.constexpr = mixed.dtype.element_ty
    wait_for_inputs(PDL)
    let_next_start(PDL)
    for chunk in range(tl.program_id(2), tl.load(sizes + 1), tl.num_programs(2)):
        begin, end = tl.load(firsts + chunk), tl.load(firsts + chunk + 1)
        table = tables + tl.load(tiles + 7 * begin + 3) * table_stride
        at = locate_matrix(pool, blocks, table, lines, SLABS, PAGE, SIZE) + column
        matrix = tl.load(at, tl.load(tiles + 7 * begin + 2) > 0, 0.0)
        for index in range(begin, end):
            token, count, _position, _row, _before, _after, cell = _read_tile(tiles, index)
            heads = mixed + (token + i) * ((2 * KEY_HEADS + HEADS) * SIZE)
            k = tl.load(heads + (KEY_HEADS + key_head) * SIZE + d[None, :], i < count, 0.0)
            v = tl.load(heads + (2 * KEY_HEADS + head) * SIZE + column, i < count, 0.0)
            own = (token + i) * HEADS + head
            inverse = tl.load(solved + own * (2 * BT) + t[None, :], i < count, 0.0)
            g = tl.load(sums + (token + t) * HEADS + head, t < count, 0.0)[:, None]
            g_last = tl.load(sums + (token + count - 1) * HEADS + head)

            state = matrix.to(narrow)
            error = v.to(tl.float32) - tl.exp(g) * tl.dot(k, state, input_precision=PRECISION)
            u = tl.dot(inverse, error.to(narrow), input_precision=PRECISION)
            q = tl.load(heads + key_head * SIZE + d[None, :], i < count, 0.0)
            found = tl.exp(g) * tl.dot(q, state, input_precision=PRECISION)
            scores = tl.load(solved + own * (2 * BT) + BT + t[None, :], i < count, 0.0)
            found = tl.dot(scores, u.to(narrow), found, input_precision=PRECISION)
            tl.store(out + own * SIZE + column, found.to(narrow), i < count)
            u = (u * tl.exp(g_last - g)).to(narrow)
            matrix = tl.dot(tl.trans(k), u, matrix * tl.exp(g_last), input_precision=PRECISION)
            if cell > 0:
                copy = locate_matrix(pool, blocks, table + cell, lines, SLABS, PAGE, SIZE)
                tl.store(copy + column, matrix)
        tl.store(at, matrix)


@jit("blocks", "table_stride", "first")
def _finish(
    x: tl.tensor, gain: tl.tensor, eps: float, out: tl.tensor, pool: tl.tensor, tables: tl.tensor,
    first: int, sizes: tl.tensor, tiles: tl.tensor, blocks: int, table_stride: int, x_stride: int,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr,
    SLABS: tl.constexpr, PAGE: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr,
) -> None:
    """The gated norm, in place. And the rows' rings, which nothing reads any more."""
    RING_HEADS: tl.constexpr = 2 * KEY_HEADS + HEADS
    head, d, i = tl.program_id(0), tl.arange(0, SIZE), tl.arange(0, BT)[:, None]
    wait_for_inputs(PDL)
    let_next_start(PDL)
    for index in range(tl.program_id(1), tl.load(sizes), tl.num_programs(1)):
        token, count, position, row, before, after, _cell = _read_tile(tiles, index)
        at = out + ((token + i) * HEADS + head) * SIZE + d[None, :]
        gates = x + (token + i) * x_stride + (RING_HEADS + head) * SIZE + d[None, :]
        found, gate = tl.load(at, i < count, 0.0), tl.load(gates, i < count, 0.0)
        gains = tl.load(gain + d[None, :]).to(tl.float32)
        result = gated_norm(found.to(tl.float32), gate.to(tl.float32), gains, eps, SIZE)
        tl.store(at, result.to(out.dtype.element_ty), i < count)
        if after == 0:
            table = tables + row * table_stride
            for ring_head in range(head, RING_HEADS, HEADS):
                for back in tl.static_range(1, TAPS + 1):
                    new, place = count - back >= -before, (position + count + TAPS - back) % TAPS
                    line = first + HEADS * SIZE + place * RING_HEADS + ring_head
                    given = x + (token + count - back) * x_stride + ring_head * SIZE + d
                    to = locate(pool, blocks, table, line, SLABS, PAGE, SIZE) + d
                    tl.store(to, tl.load(given, new).to(tl.float32), new)


@delta_prefill.register_kernel("cuda")
def delta_prefill_triton(
    x: Tensor, gates: Tensor, conv: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor,
    eps: float, pool: Tensor, tables: Tensor, first: int, sizes: Tensor, tiles: Tensor,
    firsts: Tensor, out: Tensor,
) -> None:
    tokens, heads, size = len(x), len(bias), len(gain)
    mixed, solved = x.new_empty((tokens, len(conv))), x.new_empty((tokens, heads, 2, TILE))
    sums = x.new_empty((tokens, heads), dtype=torch.float32)
    shape = sizes_of(pool, conv, bias, gain)
    paging, strides = (pool, tables, first, sizes, tiles), (pool.shape[1], tables.stride(0))
    exact = x.dtype == torch.float32
    precision = "ieee" if exact else "tf32"
    chunks = min(len(firsts) - 1, _CHUNKS_AT_ONCE)
    programs = cdiv(tokens, TILE) + chunks  # a tile each, unless many are short

    launch(
        _convolve, (len(conv) // size, programs, TILE // 16), x, conv, mixed, *paging, *strides,
        x.stride(0), **shape, BT=16,
    )
    if is_invariant():
        columns = min(size, 16)
        launch(
            scan_tokens, (size // columns, heads, chunks), mixed, gates, log_rate, bias, out,
            *paging, firsts, *strides, gates.stride(0), **shape, BV=columns, num_warps=1,
        )
    else:
        launch(
            _solve, (heads, programs), mixed, gates, log_rate, bias, sums, solved, sizes, tiles,
            gates.stride(0), shape["KEY_HEADS"], heads, size, TILE, precision,
        )
        columns = min(size, 32)
        launch(
            _scan, (size // columns, heads, chunks), mixed, sums, solved, out, *paging, firsts,
            *strides, **shape, BT=TILE, BV=columns, PRECISION=precision,
            num_stages=1 if exact else 3 if card(x).shared_bytes > 128 << 10 else 2,
        )
    launch(
        _finish, (heads, programs), x, gain, eps, out, *paging, *strides, x.stride(0), **shape,
        BT=TILE, num_warps=8,
    )
