"""Triton kernels for experts: group the tokens, run two grouped GEMMs, and add the results.

A "pair" is a token and one of its experts, numbered token · count + place.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenjet.kernels.launch import (
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.mxfp4 import unpack_tile
from tokenjet.kernels.swiglu import sigmoid


@jit("pairs", "room")
def _group(
    ids: tl.tensor, members: tl.tensor, counts: tl.tensor, pairs: int, room: int,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    """List the pairs of one expert."""
    expert, count = tl.program_id(0), 0
    let_next_start(PDL)
    wait_for_inputs(PDL)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (tl.load(ids + pair, pair < pairs, -1) == expert).to(tl.int32)
        tl.store(members + expert * room + count + tl.cumsum(mine) - 1, pair, mine > 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@jit()
def _multiply(
    x: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor, bias: tl.tensor,
    out: tl.tensor, members: tl.tensor, pair_alone: tl.tensor, count: tl.tensor,
    expert: tl.tensor, n0: tl.tensor, limit: tl.tensor, N: tl.constexpr, K: tl.constexpr,
    SPAN: tl.constexpr, COUNT: tl.constexpr, GATED: tl.constexpr, CLAMPED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:
    """One tile: up to BM pairs, times BN / 2 rows from `n0` of each half of the expert's weight."""
    HALF: tl.constexpr = N // 2
    m, k, lane = tl.arange(0, BM), tl.arange(0, BK)[None, :], tl.arange(0, BN)
    if members is None:
        pair = pair_alone + 0 * m
    else:
        pair = tl.load(members + m, m < count, 0)
    rows = x + (pair // COUNT if GATED else pair).to(tl.int64)[:, None] * K + k
    column = n0 + lane // 16 * 8 + lane % 8
    n = tl.minimum(column, HALF - 1) + lane // 8 % 2 * HALF
    expert = expert.to(tl.int64)
    if gains is not None:
        CHUNKS: tl.constexpr = (K + 63) // 64
        tile = tl.minimum(n0 // 8 + tl.arange(0, BN // 16), N // 16 - 1)[:, None]
        word, byte = tl.arange(0, BK * 4)[None, :], tl.arange(0, BK // 2)[None, :]
        w += expert * (N * CHUNKS * 16) + (tile * (CHUNKS * 256) + word)
        scales += expert * (N * CHUNKS * 2) + (tile * (CHUNKS * 32) + byte)
    else:
        w += (expert * N + n)[:, None] * K + k
        if scales is not None:
            scales += (expert * N + n)[:, None] * ((K + SPAN - 1) // SPAN)

    acc = tl.zeros((BN, BM), tl.float32)
    for start in range(0, K, BK):
        inside = (m < count)[:, None]
        if K % BK != 0:
            inside &= k < K - start
        xs = tl.load(rows + start, inside, 0.0)
        if gains is not None:
            if CHUNKS * 64 % BK == 0:
                ws = unpack_tile(tl.load(w + start * 4), tl.load(scales + start // 2))
            else:
                left = CHUNKS * 64 - start
                words = tl.load(w + start * 4, word < left * 4, 0)
                ws = unpack_tile(words, tl.load(scales + start // 2, byte < left // 2, 0))
        else:
            ws = tl.load(w + start, k < K - start, 0.0)
            if scales is not None:
                ws = ws.to(tl.float32) * tl.load(scales + start // SPAN)
        acc = tl.dot(ws.to(xs.dtype), xs.T, acc, input_precision="ieee")

    if gains is not None:
        acc *= tl.load(gains + expert)
    if bias is not None:
        acc += tl.load(bias + expert * N + n).to(tl.float32)[:, None]
    first, second = tl.split(tl.permute(tl.reshape(acc, (BN // 16, 2, 8, BM)), (0, 2, 3, 1)))
    first, second = tl.reshape(first, (BN // 2, BM)), tl.reshape(second, (BN // 2, BM))
    column = n0 + tl.arange(0, BN // 2)[:, None]
    at = out + pair.to(tl.int64)[None, :] * (HALF if GATED else N) + column
    kept = (m < count)[None, :] & (column < HALF)
    if not GATED:
        tl.store(at + HALF, second.to(out.dtype.element_ty), kept)
    elif CLAMPED:
        gate = tl.minimum(first, limit)
        first = gate * sigmoid(1.702 * gate) * (tl.clamp(second, -limit, limit) + 1.0)
    else:
        first *= sigmoid(first) * second
    tl.store(at, first.to(out.dtype.element_ty), kept)


@jit("room")
def _grouped_gemm(
    x: tl.tensor, w: tl.tensor, scales: tl.tensor, gains: tl.tensor, bias: tl.tensor,
    out: tl.tensor, ids: tl.tensor, members: tl.tensor, counts: tl.tensor, room: int, limit: float,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr,
    COUNT: tl.constexpr, GATED: tl.constexpr, CLAMPED: tl.constexpr, BE: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SIZES: tl.constexpr, PDL: tl.constexpr,
) -> None:
    tile, n0 = tl.program_id(1), tl.program_id(0) * (BN // 2)
    wait_for_inputs(PDL)
    let_next_start(PDL)
    if members is None:  # a tile for each pair
        expert = tl.load(ids + tile)
        count = (expert >= 0).to(tl.int32)
    else:
        each = tl.arange(0, BE)
        sizes = tl.load(counts + each, each < EXPERTS, 0)
        tiles = tl.cdiv(sizes, BM)
        before = tl.cumsum(tiles) <= tile
        expert = tl.sum(before.to(tl.int32))
        done = (tile - tl.sum(tl.where(before, tiles, 0))) * BM
        count = tl.minimum(tl.sum(tl.where(each == expert, sizes, 0)) - done, BM)
        members += expert * room + done
    # An expert's last tile is rarely full, so it takes the smallest of SIZES heights that fits.
    for halvings in tl.static_range(SIZES):
        fewest = 0 if halvings == SIZES - 1 else BM >> (halvings + 1)
        if (count > fewest) & (count <= BM >> halvings):
            _multiply(
                x, w, scales, gains, bias, out, members, tile, count, expert, n0, limit, N, K,
                SPAN, COUNT, GATED, CLAMPED, BM >> halvings, BN, BK,
            )


@jit()
def _add_pairs(
    parts: tl.tensor, ids: tl.tensor, weights: tl.tensor, out: tl.tensor, width: int,
    COUNT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    let_next_start(PDL)
    wait_for_inputs(PDL)
    acc = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(COUNT):  # a fixed order, so the same bits every time
        pair = token * COUNT + place
        part = tl.load(parts + pair * width + column, column < width, 0.0).to(tl.float32)
        acc += tl.where(tl.load(ids + pair) >= 0, part * tl.load(weights + pair), 0.0)
    tl.store(out + token * width + column, acc.to(out.dtype.element_ty), column < width)


@dataclass(frozen=True, slots=True)
class Grouped:
    """Runs experts in tiles of `tokens` × `rows`. With `tokens` 1, each pair is its own tile."""

    tokens: int
    rows: int
    depth: int
    stages: int
    warps: int = 4
    sizes: int = 1

    def __str__(self) -> str:
        tile = f"n{self.rows}-k{self.depth}-s{self.stages}-w{self.warps}"
        return f"few-{tile}" if self.tokens == 1 else f"grouped-m{self.tokens}x{self.sizes}-{tile}"

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor,
        up: Tensor, up_scales: Tensor | None, up_gains: Tensor | None, up_bias: Tensor | None,
        down: Tensor, down_scales: Tensor | None, down_gains: Tensor | None,
        down_bias: Tensor | None, limit: float,
    ) -> Tensor:
        (tokens, width), count, experts = x.shape, ids.shape[1], len(up)
        pairs, inner = tokens * count, up.shape[1] * (1 if up_gains is None else 16) // 2
        members = counts = None
        tiles = pairs
        if self.tokens > 1:
            members, counts = ids.new_empty((experts, tokens)), ids.new_empty(experts)
            block = 256 if self.tokens == 16 else 4096
            launch(_group, (experts,), ids, members, counts, pairs, tokens, BLOCK=block,
                   num_warps=4 if self.tokens == 16 else 8)
            tiles = min((pairs + experts * (self.tokens - 1)) // self.tokens, pairs)

        def gemm(
            x: Tensor, w: Tensor, scales: Tensor | None, gains: Tensor | None,
            bias: Tensor | None, rows: int, gated: bool,
        ) -> Tensor:
            out, columns = x.new_empty((pairs, rows // (1 + gated))), x.shape[1]
            by_blocks = scales is not None and gains is None and scales.shape[2] > 1
            launch(
                _grouped_gemm, (cdiv(rows, self.rows), tiles), x, w, scales, gains, bias, out, ids,
                members, counts, tokens, limit, EXPERTS=experts, N=rows, K=columns,
                SPAN=128 if by_blocks else columns, COUNT=count, GATED=gated, CLAMPED=limit > 0,
                BE=power_of_two(experts), BM=max(self.tokens, 16), BN=self.rows,
                BK=min(self.depth, 128) if by_blocks else self.depth, SIZES=self.sizes,
                num_warps=self.warps, num_stages=self.stages,
            )
            return out

        active = gemm(x, up, up_scales, up_gains, up_bias, 2 * inner, True)
        parts = gemm(active, down, down_scales, down_gains, down_bias, width, False)
        out = torch.empty_like(x)
        launch(_add_pairs, (tokens, cdiv(width, 1024)), parts, ids, weights, out, width,
               COUNT=count, BLOCK=1024)
        return out
