"""The grouped GEMM whose operands have one type: 16 bits, or FP8 with a scale for each 128 inputs.

A program multiplies up to BM pairs of one expert by two blocks of BN weight rows: the gates and
their ups in the first GEMM, and neighbours in the second.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tokenjet.kernels.launch import (
    TensorDescriptor,
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.moe.pairs import (
    Groups,
    Projection,
    activate,
    activation,
    empty_fp8,
    find_tile,
)
from tokenjet.kernels.quantize import GROUP, quantize_triton, to_fp8


@jit()
def _accumulate(
    acc: tl.tensor, xs: tl.tensor, ws: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor
) -> tl.tensor:
    """wgmma wants 64 rows on its left but only 8 on its right, so few pairs go on the right."""
    if xs.shape[0] < 64:
        if x_scale is None:
            acc = tl.dot(ws, xs.T, acc)
        else:
            acc += tl.dot(ws, xs.T) * (tl.expand_dims(w_scale, -1) * x_scale[None, :])
    elif x_scale is None:
        acc = tl.dot(xs, ws.T, acc)
    else:
        acc += tl.dot(xs, ws.T) * (tl.expand_dims(w_scale, 0) * x_scale[:, None])
    return acc


@jit()
def _multiply(
    tensors: tl.tensor, limit: tl.tensor, expert: tl.tensor, pair: tl.tensor, live: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, SHARED: tl.constexpr, GROUPS: tl.constexpr,
    COUNT: tl.constexpr, GATED: tl.constexpr, ACT: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, x_scales: tl.tensor, w_tiles: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    weights: tl.tensor, out_scales: tl.tensor,
) -> None:
    x, w, out = tensors
    BM: tl.constexpr = pair.shape[0]
    WIDTH: tl.constexpr = N // 2 if GATED else N
    APART: tl.constexpr = N // 2 if GATED else BN
    X_GROUPS: tl.constexpr = (K + 127) // 128
    n0, k = tl.program_id(0) * (BN if GATED else 2 * BN), tl.arange(0, BK)[None, :]
    column = n0 + tl.arange(0, BN)
    row_a = expert * N + tl.minimum(column, N - 1)
    row_b = expert * N + tl.minimum(column + APART, N - 1)
    source = pair // COUNT if GATED else pair
    x += source.to(tl.int64)[:, None] * K + k
    w_a, w_b = w + row_a.to(tl.int64)[:, None] * K + k, w + row_b.to(tl.int64)[:, None] * K + k
    if scales is not None:
        if SHARED == 1:
            scales_a, scales_b = scales + row_a * GROUPS, scales + row_b * GROUPS
        else:
            scales_a = scales + (expert * N + n0) // SHARED * GROUPS
            scales_b = scales + (expert * N + tl.minimum(n0 + APART, N - 1)) // SHARED * GROUPS
        x_scales += source * X_GROUPS
        next_x = tl.load(x_scales)
        if GROUPS > 1:
            next_a, next_b = tl.load(scales_a), tl.load(scales_b)

    a = tl.zeros((BN, BM) if BM < 64 else (BM, BN), tl.float32)
    b = tl.zeros_like(a)
    for start in range(0, K, BK):
        inside = k < (BK if K % BK == 0 else K - start)
        xs = tl.load(x + start, live[:, None] & inside, 0.0)
        if w_tiles is None:
            ws_a, ws_b = tl.load(w_a + start, inside, 0.0), tl.load(w_b + start, inside, 0.0)
        else:
            ws_a = w_tiles.load([expert * N + n0, start])
            ws_b = w_tiles.load([expert * N + n0 + APART, start])
        if scales is None:
            a, b = _accumulate(a, xs, ws_a, None, None), _accumulate(b, xs, ws_b, None, None)
        else:
            # Triton pipelines only the operands, so the scales are loaded a turn ahead by hand.
            scale_x, scale_a, scale_b = next_x, tl.cast(1, tl.float32), tl.cast(1, tl.float32)
            ahead = tl.minimum(start // 128 + 1, X_GROUPS - 1)
            next_x = tl.load(x_scales + ahead)
            if GROUPS > 1:
                scale_a, scale_b = next_a, next_b
                next_a, next_b = tl.load(scales_a + ahead), tl.load(scales_b + ahead)
            a = _accumulate(a, xs, ws_a, scale_x, scale_a)
            b = _accumulate(b, xs, ws_b, scale_x, scale_b)
    if BM < 64:
        a, b = a.T, b.T

    if scales is not None and GROUPS == 1:  # in the loop, a scale for each row would spill
        a, b = a * tl.load(scales_a), b * tl.load(scales_b)
    if bias is not None:
        a += tl.load(bias + row_a).to(tl.float32)[None, :]
        b += tl.load(bias + row_b).to(tl.float32)[None, :]
    at = out + pair.to(tl.int64)[:, None] * WIDTH + column[None, :]
    if GATED:
        a = activate(a, b, limit, ACT)
        if out_scales is not None:
            a = tl.where(column[None, :] < WIDTH, a, 0.0)
            found = tl.maximum(tl.max(tl.abs(a), 1) / 448.0, 1e-30)
            tl.store(out_scales + pair * tl.num_programs(0) + tl.program_id(0), found, live)
            a = to_fp8(a, found[:, None])
    else:
        if weights is not None:
            weight = tl.load(weights + pair)[:, None]
            a, b = a * weight, b * weight
        tl.store(at + BN, b.to(out.dtype.element_ty), live[:, None] & (column + BN < N)[None, :])
    tl.store(at, a.to(out.dtype.element_ty), live[:, None] & (column < WIDTH)[None, :])


@jit("tokens")
def grouped_gemm(
    x: tl.tensor, x_scales: tl.tensor, w: tl.tensor, w_tiles: tl.tensor, scales: tl.tensor,
    bias: tl.tensor, out: tl.tensor, out_scales: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    members: tl.tensor, counts: tl.tensor, tokens: int, limit: float, EXPERTS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, SHARED: tl.constexpr, GROUPS: tl.constexpr,
    COUNT: tl.constexpr, GATED: tl.constexpr, ACT: tl.constexpr, BE: tl.constexpr,
    BC: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tile = tl.program_id(1)
    # The second GEMM starts after the first one's wait, so it can find its tile before its own.
    if GATED:
        wait_for_inputs(PDL)
        let_next_start(PDL)
    if members is None:
        # All tokens fit one tile, each in its own row, and an expert's first pair runs them all.
        expert, token, place = tl.load(ids + tile), tl.arange(0, BM), tl.arange(0, BC)[None, :]
        every = token[:, None] * COUNT + place
        chosen = tl.load(ids + every, (token[:, None] < tokens) & (place < COUNT), -2)
        pair = tl.max(tl.where(chosen == expert, every, -1), 1)
        count = ((expert >= 0) & (tl.min(tl.where(pair < 0, tile, pair)) == tile)).to(tl.int32)
    else:
        expert, done, count = find_tile(counts, tl.arange(0, BE), tile, EXPERTS, BM)
        members += expert * tokens + done
    if not GATED:
        wait_for_inputs(PDL)
        let_next_start(PDL)

    if members is None:
        if count > 0:
            _multiply(
                (x, w, out), limit, expert, tl.maximum(pair, 0), pair >= 0, N, K, SHARED, GROUPS,
                COUNT, GATED, ACT, BN, BK, x_scales, w_tiles, scales, bias, weights, out_scales,
            )
        elif weights is not None:
            column = tl.program_id(0) * 2 * BN + tl.arange(0, 2 * BN)
            tl.store(out + tile * N + column, 0.0, (expert < 0) & (column < N))  # padding
    else:
        # An expert's last tile is rarely full, so it takes the smallest of SIZES heights that fits.
        for halvings in tl.static_range(SIZES):
            fewest = 0 if halvings == SIZES - 1 else BM >> (halvings + 1)
            if (count > fewest) & (count <= BM >> halvings):
                _multiply_members(
                    (x, w, out), limit, expert, members, count, BM >> halvings, N, K, SHARED,
                    GROUPS, COUNT, GATED, ACT, BN, BK, x_scales, w_tiles, scales, bias,
                    out_scales,
                )


@jit()
def _multiply_members(
    tensors: tl.tensor, limit: tl.tensor, expert: tl.tensor, members: tl.tensor, count: tl.tensor,
    BM: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SHARED: tl.constexpr, GROUPS: tl.constexpr,
    COUNT: tl.constexpr, GATED: tl.constexpr, ACT: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, x_scales: tl.tensor, w_tiles: tl.tensor, scales: tl.tensor, bias: tl.tensor,
    out_scales: tl.tensor,
) -> None:
    m = tl.arange(0, BM)
    _multiply(
        tensors, limit, expert, tl.load(members + m, m < count, 0), m < count, N, K, SHARED, GROUPS,
        COUNT, GATED, ACT, BN, BK, x_scales, w_tiles, scales, bias, None, out_scales,
    )


@dataclass(frozen=True, slots=True)
class BaseTile(ABC):
    """One GEMM's tiles: `tokens` pairs by `rows` of the weight, 128 bytes of K at a time."""

    tokens: int
    rows: int
    stages: int

    @abstractmethod
    def _launch(
        self, x: Tensor, x_scales: Tensor | None, matrix: Projection, out: Tensor,
        out_scales: Tensor | None, ids: Tensor, weights: Tensor | None, groups: Groups | None,
        limit: float, gated: bool,
    ) -> None: ...

    def gate_up(
        self, x: Tensor, x_scales: Tensor | None, up: Projection, ids: Tensor,
        groups: Groups | None, limit: float,
    ) -> tuple[Tensor, Tensor | None]:
        """Each pair's activations, `[pairs, inner]`, in FP8 with their scales if `x` is."""
        shape = ids.numel(), up.weight.shape[1] // 2
        out, scales = (x.new_empty(shape), None) if x_scales is None else empty_fp8(x, *shape)
        if scales is None or self.rows == 2 * GROUP:
            self._launch(x, x_scales, up, out, scales, ids, None, groups, limit, True)
            return out, scales
        wide = scales.new_empty(shape)
        self._launch(x, x_scales, up, wide, None, ids, None, groups, limit, True)
        return quantize_triton(wide, scales), scales

    def down(
        self, x: Tensor, x_scales: Tensor | None, down: Projection, ids: Tensor,
        weights: Tensor | None, groups: Groups | None, out: Tensor,
    ) -> Tensor:
        self._launch(x, x_scales, down, out, None, ids, weights, groups, 0.0, False)
        return out


@dataclass(frozen=True, slots=True)
class Tile(BaseTile):
    """A program for each tile."""

    warps: int = 4
    sizes: int = 1  # tile heights to choose from, each half of the one before
    tma: bool = False

    def __str__(self) -> str:
        tile = f"m{self.tokens}x{self.sizes}-n{self.rows}-s{self.stages}-w{self.warps}"
        return tile + "-tma" * self.tma

    @property
    def shared_bytes(self) -> int:
        return (self.tokens + self.rows) * 128 * self.stages

    def _launch(
        self, x: Tensor, x_scales: Tensor | None, matrix: Projection, out: Tensor,
        out_scales: Tensor | None, ids: Tensor, weights: Tensor | None, groups: Groups | None,
        limit: float, gated: bool,
    ) -> None:
        w, (tokens, count) = matrix.weight, ids.shape
        (experts, rows, columns), size = w.shape, w.element_size()
        tiles = ids.numel() if groups is None else groups.most_tiles(ids.numel(), self.tokens)
        block = [self.rows // 2, 128 // size]
        w_tiles = TensorDescriptor.from_tensor(w.view(-1, columns), block) if self.tma else None
        launch(
            grouped_gemm, (cdiv(rows, self.rows), tiles), x, x_scales, w, w_tiles, matrix.scales,
            matrix.bias, out, out_scales, ids, weights, *(groups or (None, None)), tokens, limit,
            EXPERTS=experts, N=rows, K=columns, **matrix.scale_layout, COUNT=count, GATED=gated,
            ACT=activation(limit), BE=power_of_two(experts), BC=power_of_two(count),
            BM=self.tokens, BN=block[0], BK=block[1], SIZES=self.sizes,
            num_warps=self.warps, num_stages=self.stages,
        )
