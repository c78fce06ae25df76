"""Tiles of tokens times a packed weight, dense or grouped by expert, on any card."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenjet.kernels.gemm.kernels import add_splits
from tokenjet.kernels.launch import (
    card,
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.moe.pairs import Groups, activate, find_tile
from tokenjet.kernels.packed.gemm_hopper import packed_hopper
from tokenjet.kernels.packed.layout import CHUNK, Matrix, load_chunk


@jit("M", "tiles", "chunks", "span")
def packed_tiled(
    out: tl.tensor, x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    order: tl.tensor, bias: tl.tensor, members: tl.tensor, counts: tl.tensor, M: int, K: int,
    tiles: int, chunks: int, span: int, EXPERTS: tl.constexpr, BE: tl.constexpr,
    COUNT: tl.constexpr, ACT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    STAGES: tl.constexpr, PLANES: tl.constexpr, GROUP: tl.constexpr, FLOATING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    let_next_start(PDL)
    m, lane, half = tl.arange(0, BM), tl.arange(0, BN), tiles * 8
    if members is None:
        expert, count, pair = 0, M - tl.program_id(1) * BM, tl.program_id(1) * BM + m
    else:
        expert, done, count = find_tile(counts, tl.arange(0, BE), tl.program_id(1), EXPERTS, BM)
        if count <= 0:
            return
        pair = tl.load(members + expert * M + done + m, m < count, 0)
    pair, live = pair.to(tl.int64)[:, None], (m < count)[:, None]
    tile = tl.minimum(tl.program_id(0) * (BN // 16) + lane // 16, tiles - 1)
    start, first = (expert * tiles + tile).to(tl.int64) * chunks, tl.program_id(2) * span

    # The weight is the right operand. On Hopper, Triton 3.6 gives results that vary when it
    # overlaps products whose left operand is in registers.
    acc = tl.zeros((BM, BN), tl.float32)
    for chunk in tl.range(first, tl.minimum(first + span, chunks), num_stages=STAGES):
        k = chunk * 128 + tl.arange(0, 128)[None, :]
        if order is not None:
            k = tl.load(order + expert * chunks * 128 + k)
        xs = tl.load(x + pair // COUNT * K + k, live & (k < K), 0.0)
        ws = load_chunk(codes, scales, zeros, start + chunk, lane % 16, PLANES, GROUP, FLOATING)
        acc = tl.dot(xs, ws.to(xs.dtype).T, acc, input_precision="ieee")

    if bias is not None:
        acc += tl.load(bias + tile * 8 + lane % 8 + lane // 8 % 2 * half).to(tl.float32)[None, :]
    low, high = tl.split(tl.permute(tl.reshape(acc, (BM, BN // 16, 2, 8)), (0, 1, 3, 2)))
    low, high = tl.reshape(low, (BM, BN // 2)), tl.reshape(high, (BM, BN // 2))
    column = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    at = out + (pair + tl.program_id(2) * M) * (2 * half if ACT is None else half) + column
    if ACT is not None:
        low = activate(low, high, 0.0, ACT)
    else:
        tl.store(at + half, high.to(out.dtype.element_ty), live & (column < half))
    tl.store(at, low.to(out.dtype.element_ty), live & (column < half))


@jit("tiles", "chunks")
def packed_widen(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, K: int, tiles: int,
    chunks: int, PLANES: tl.constexpr, GROUP: tl.constexpr, FLOATING: tl.constexpr,
) -> None:
    """Four chunks of one tile."""
    row, tile = tl.arange(0, 64), tl.program_id(1).to(tl.int64)
    chunk, lane = tl.program_id(0) * 4 + row // 16, row % 16
    source = tile * chunks + tl.minimum(chunk, chunks - 1)
    values = load_chunk(codes, scales, zeros, source, lane, PLANES, GROUP, FLOATING)
    n = tile * 8 + lane % 8 + lane // 8 * (tiles * 8)
    k = chunk[:, None] * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + n[:, None] * K + k, values.to(out.dtype.element_ty), k < K)


def widen(w: Matrix, columns: int) -> Tensor:
    """The first `columns` of `w`, in the type of its scales."""
    out, tiles = w.scales.new_empty((w.rows, columns)), w.rows // 16
    grid = cdiv(w.chunks, 4), tiles
    launch(packed_widen, grid, out, *w[:3], columns, tiles, w.chunks, **w.form)
    return out


@dataclass(frozen=True, slots=True)
class Tile:
    """Multiplies tiles of `tokens` × `rows`, over at most `splits` parts of the inputs.

    Gluon's tiles add up runs of 16 inputs, in order, as the 16-bit GEMMs do. In the others, Triton
    picks which inputs share an instruction, and picks by the tile. So under invariance, a weight
    that Gluon cannot take has just one tile.
    """

    tokens: int
    rows: int
    stages: int
    splits: int = 1
    warps: int = 4
    gluon: bool = True

    def __str__(self) -> str:
        tile = f"m{self.tokens}-n{self.rows}-s{self.stages}-w{self.warps}"
        split = f"-split{self.splits}" * (self.splits > 1)
        return f"{'gluon' if self.gluon else 'tile'}-{tile}{split}"

    def takes(self, x: Tensor, w: Matrix) -> bool:
        if not self.gluon:
            return x.element_size() == 2
        row_bytes = 64 * w.planes + 4 * CHUNK // w.group
        shared_bytes = self.stages * (2 * CHUNK * self.tokens + self.rows * row_bytes)
        fits = card(x).capability == 90 and shared_bytes < card(x).shared_bytes
        return fits and x.element_size() == 2 and x.shape[1] % 16 == 0

    def multiply(
        self, out: Tensor, x: Tensor, w: Matrix, bias: Tensor | None, act: str | None,
        groups: Groups | None = None,
    ) -> None:
        """With `groups`, `out` has a row for each pair, and `x` one for each token or pair."""
        (pairs, N), span = out.shape, cdiv(w.chunks, self.splits)
        splits = cdiv(w.chunks, span)
        parts = out.new_empty((splits, pairs, N), dtype=torch.float32) if splits > 1 else out
        experts, tokens = (1, pairs) if groups is None else groups.members.shape
        down = cdiv(pairs, self.tokens) if groups is None else groups.most_tiles(pairs, self.tokens)
        launch(
            packed_hopper if self.gluon else packed_tiled, (cdiv(w.rows, self.rows), down, splits),
            parts, x, *w[:4], None if splits > 1 else bias, *(groups or (None, None)), tokens,
            x.shape[1], w.rows // 16, w.chunks, span, EXPERTS=experts, BE=power_of_two(experts),
            COUNT=pairs // len(x), ACT=act, BM=self.tokens, BN=self.rows, STAGES=self.stages,
            num_warps=self.warps, **w.form,
        )
        if splits > 1:
            add_splits(parts, out, bias)
