"""Triton GEMMs with their epilogues: one for a single row, and a tiled one for any size.

Both compute what `tactics.reference` does. A gated weight holds all gate rows, then all up rows,
and a program takes the same rows of each half, so SwiGLU never leaves its registers.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenjet.kernels.gemm.stream_plan import plan_dense
from tokenjet.kernels.launch import (
    PREFETCH_BYTES,
    TensorDescriptor,
    cdiv,
    jit,
    launch,
    let_next_start,
    prefetch,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.quantize import FP8, GROUP, quantize_triton, scale_kind, to_fp8
from tokenjet.kernels.swiglu import sigmoid
from tokenjet.ops.invariance import is_invariant


@jit()
def _column_terms(
    n: tl.tensor, w_scale: tl.tensor, stride: tl.tensor, bias: tl.tensor, BLOCKED: tl.constexpr
) -> tl.tensor:
    """The factor and the addend of weight rows `n`."""
    factor, addend = tl.full(n.shape, 1.0, tl.float32), tl.full(n.shape, -0.0, tl.float32)
    if w_scale is not None and not BLOCKED:
        factor = tl.load(w_scale + n * stride)
    if bias is not None:
        addend = tl.load(bias + n).to(tl.float32)
    return factor, addend


@jit()
def _thread_sums(w: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Each thread adds up its own 16 bytes, so that its registers go to loads and not to sums."""
    OWN: tl.constexpr = 128 // w.dtype.primitive_bitwidth
    products = w.to(tl.float32) * x.to(tl.float32)
    return tl.sum(tl.reshape(products, (w.shape[0], w.shape[1] // OWN, OWN)), 2)


@jit()
def _block_scales(
    at: tl.tensor, stride: tl.tensor, start: tl.tensor, K: tl.tensor, SUMS: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    """The scale of each of a tile's SUMS sums a row, from scales by 128 inputs. 1 without any."""
    if at is None:
        return 1.0
    else:
        k = start + tl.arange(0, SUMS)[None, :] * (BK // SUMS)
        return tl.load(at + tl.minimum(k, K - 1) // 128 * stride)


@jit("xs_k", "ws_n", "ws_k", "ws_span")
def _one_row(
    x: tl.tensor, w: tl.tensor, out: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor,
    bias: tl.tensor, out_scale: tl.tensor, N: int, K: int, xs_k: int, ws_n: int, ws_k: int,
    ws_span: int, GATED: tl.constexpr, BLOCKED: tl.constexpr, PRELOAD: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # Gate and up rows alternate in the tile.
    lane = tl.arange(0, BN)
    if GATED:
        n = tl.minimum(tl.program_id(0) * (BN // 2) + lane // 2, N - 1) + lane % 2 * N
    else:
        n = tl.minimum(tl.program_id(0) * BN + lane, N - 1)
    k = tl.arange(0, BK)[None, :]
    rows = w + n[:, None].to(tl.int64) * K + k
    if not PRELOAD:
        wait_for_inputs(PDL)
    tiles: tl.tensor = ()
    for at in tl.static_range(0, DEPTH * BK, BK):
        tiles += (tl.load(rows + at, k < K - at, 0.0, eviction_policy="evict_first"),)
    factor, addend = _column_terms(n, w_scale, ws_n, bias, BLOCKED)
    SUMS: tl.constexpr = BK * w.dtype.element_ty.primitive_bitwidth // 128
    w_blocks = w_scale + n[:, None] // ws_span * ws_n if BLOCKED else None
    x_blocks = x_scale if BLOCKED else None
    first = _block_scales(w_blocks, ws_k, 0, K, SUMS, BK)
    wait_for_inputs(PDL)
    let_next_start(PDL)
    first *= _block_scales(x_blocks, xs_k, 0, K, SUMS, BK)
    acc = _thread_sums(tiles[0], tl.load(x + k, k < K, 0.0)) * first
    for i in tl.static_range(1, DEPTH):
        acc += _thread_sums(tiles[i], tl.load(x + i * BK + k, k < K - i * BK, 0.0))
    for start in range(DEPTH * BK, K, BK):
        tile = tl.load(rows + start, k < K - start, 0.0, eviction_policy="evict_first")
        scales = _block_scales(w_blocks, ws_k, start, K, SUMS, BK)
        scales *= _block_scales(x_blocks, xs_k, start, K, SUMS, BK)
        acc += _thread_sums(tile, tl.load(x + start + k, k < K - start, 0.0)) * scales
    if x_scale is not None and not BLOCKED:
        factor *= tl.load(x_scale)
    y = tl.sum(acc, 1) * factor + addend
    if GATED:
        gate, up = tl.split(tl.reshape(y, (BN // 2, 2)))
        y = gate * sigmoid(gate) * up
    if out_scale is not None:
        y = to_fp8(y, tl.load(out_scale))
    column = tl.program_id(0) * y.shape[0] + tl.arange(0, y.shape[0])
    tl.store(out + column, y.to(out.dtype.element_ty), column < N)


@jit()
def _accumulate(
    acc: tl.tensor, w: tl.tensor, x: tl.tensor, w_scale: tl.tensor, x_scale: tl.tensor,
    BLOCKED: tl.constexpr, STRICT: tl.constexpr,
) -> tl.tensor:
    if w.dtype != x.dtype:
        # Scaling each product also makes it end before the next starts. On Hopper, Triton 3.6
        # gives results that vary when it overlaps products whose weights are in registers.
        acc += tl.dot(w.to(x.dtype), x.T, input_precision="ieee") * tl.load(w_scale)[:, None]
    # FP8 tensor cores keep about 14 bits of a running sum, so STRICT adds each tile's in float32.
    elif BLOCKED:
        acc += tl.dot(w, x.T) * tl.load(w_scale)[:, None] * tl.load(x_scale)[None, :]
    elif STRICT and w.dtype.is_fp8():
        acc += tl.dot(w, x.T)
    else:
        acc = tl.dot(w, x.T, acc, input_precision="ieee")
    return acc


@jit("M", "xs_m", "xs_k", "ws_n", "ws_k", "ws_span", "prefetch_bytes", "lead")
def _tiled(
    out: tl.tensor, x: tl.tensor, w: tl.tensor, x_tiles: tl.tensor, w_tiles: tl.tensor,
    x_scale: tl.tensor, w_scale: tl.tensor, bias: tl.tensor, out_scale: tl.tensor,
    M: int, N: int, K: int, span: int, xs_m: int, xs_k: int, ws_n: int, ws_k: int, ws_span: int,
    prefetch_bytes: int, lead: int, GATED: tl.constexpr, BLOCKED: tl.constexpr,
    STRICT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # The weight is the left operand: Hopper's wgmma needs 64 rows there, but only 8 on the right.
    # Programs sweep the weight for 2,048 tokens at a time, which stay in L2.
    BAND: tl.constexpr = 2048 // BM
    per_band = BAND * tl.cdiv(N, BN)
    band, within = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(M, BM) - band * BAND, BAND)
    own, n0 = (band * BAND + within % height) * BM, within // height * BN
    # TMA is slow to fill rows that do not exist, so the last tile overlaps the one before it.
    m0 = tl.maximum(tl.minimum(own, M - BM), 0)
    m, n = tl.minimum(m0 + tl.arange(0, BM), M - 1), tl.minimum(n0 + tl.arange(0, BN), N - 1)
    first = tl.program_id(1) * span
    k = tl.arange(0, BK)[None, :]
    gate_rows, up_rows = w + n.to(tl.int64) * K, w + (n + N).to(tl.int64) * K
    if PDL:
        if own == 0:
            lines = tl.arange(0, 4)[None, :]
            prefetch((gate_rows + first)[:, None], lines, prefetch_bytes)
            if GATED:
                prefetch((up_rows + first)[:, None], lines, prefetch_bytes)
    wait_for_inputs(PDL)
    end = tl.minimum(first + span, K)

    acc, up = tl.zeros((BN, BM), tl.float32), tl.zeros((BN, BM), tl.float32)
    # Triton pipelines only the operands, unless the loop has STAGES: then the scales as well.
    for start in tl.range(first, end, BK, num_stages=STAGES):
        # Memory would idle between two GEMMs. Starting the next as this one's last loads go out
        # puts its prefetch in that gap.
        if start + lead >= end:
            let_next_start(PDL)
        if x_tiles is not None:
            xs, ws = x_tiles.load([m0, start]), w_tiles.load([n0, start])
            if GATED:
                us = w_tiles.load([N + n0, start])
        else:
            at, inside = start + k, k < K - start
            xs = tl.load(x + m[:, None].to(tl.int64) * K + at, inside, 0.0)
            ws = tl.load(gate_rows[:, None] + at, inside, 0.0, eviction_policy="evict_first")
            if GATED:
                us = tl.load(up_rows[:, None] + at, inside, 0.0, eviction_policy="evict_first")
        x_at, gate_at, up_at = x, x, x
        if BLOCKED:
            if x_scale is not None:
                x_at = x_scale + m * xs_m + start // 128 * xs_k
            gate_at = w_scale + n // ws_span * ws_n + start // 128 * ws_k
            up_at = w_scale + (n + N) // ws_span * ws_n + start // 128 * ws_k
        acc = _accumulate(acc, ws, xs, gate_at, x_at, BLOCKED, STRICT)
        if GATED:
            up = _accumulate(up, us, xs, up_at, x_at, BLOCKED, STRICT)

    per_token = 1.0
    if x_scale is not None and not BLOCKED:
        per_token = tl.load(x_scale + m * xs_m)[None, :]
    factor, addend = _column_terms(n, w_scale, ws_n, bias, BLOCKED)
    acc = acc * factor[:, None] * per_token + addend[:, None]
    if GATED:
        factor, addend = _column_terms(n + N, w_scale, ws_n, bias, BLOCKED)
        acc *= sigmoid(acc) * (up * factor[:, None] * per_token + addend[:, None])
    if out_scale is not None:
        acc = to_fp8(acc, tl.load(out_scale))
    row, column = m0 + tl.arange(0, BM)[None, :], n0 + tl.arange(0, BN)[:, None]
    at = out + (tl.program_id(1) * M + row).to(tl.int64) * N + column
    tl.store(at, acc.to(out.dtype.element_ty), (row >= own) & (row < M) & (column < N))


@jit()
def _add_splits(
    parts: tl.tensor, out: tl.tensor, bias: tl.tensor, N: int,
    SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    let_next_start(PDL)
    wait_for_inputs(PDL)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):  # a fixed order, so the same bits every time
        acc += tl.load(parts + (split * tl.num_programs(0) + row) * N + column, column < N, 0.0)
    if bias is not None:
        acc += tl.load(bias + column, column < N, 0.0).to(tl.float32)
    tl.store(out + row * N + column, acc.to(out.dtype.element_ty), column < N)


def add_splits(parts: Tensor, out: Tensor, bias: Tensor | None) -> None:
    splits, M, N = parts.shape
    launch(_add_splits, (M, cdiv(N, 1024)), parts, out, bias, N, splits, BLOCK=1024)


@jit("ws_n", "ws_k", "ws_span")
def _widen(
    out: tl.tensor, w: tl.tensor, w_scale: tl.tensor, N: int, K: int, ws_n: int, ws_k: int,
    ws_span: int, BN: tl.constexpr,
) -> None:
    n = tl.program_id(0) * BN + tl.arange(0, BN)[:, None]
    k = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    scale = tl.load(w_scale + n // ws_span * ws_n + tl.program_id(1) * ws_k, n < N)
    at, inside = n.to(tl.int64) * K + k, (n < N) & (k < K)
    wide = tl.load(w + at, inside, 0.0).to(tl.float32) * scale
    tl.store(out + at, wide.to(out.dtype.element_ty), inside)


def widen(w: Tensor, w_scale: Tensor, dtype: torch.dtype) -> Tensor:
    """An FP8 weight times its scales, as `dtype`."""
    out, (N, K) = torch.empty_like(w, dtype=dtype), w.shape
    launch(_widen, (cdiv(N, 64), cdiv(K, GROUP)), out, w, w_scale, N, K, *_steps(w, w_scale), BN=64)
    return out


def _output(
    x: Tensor, w: Tensor, out_scale: Tensor | None, gated: bool, dtype: torch.dtype,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The tensor that a kernel writes, and the scale it applies: it cannot measure one."""
    static = out_scale if scale_kind(out_scale) == "static" else None
    if out is None:
        out = x.new_empty((len(x), len(w) // (1 + gated)), dtype=dtype if static is None else FP8)
    return out, static


def _finish(out: Tensor, out_scale: Tensor | None) -> Tensor:
    return out if out_scale is None or out.dtype == FP8 else quantize_triton(out, out_scale)


def is_blocked(x_scale: Tensor | None, w: Tensor, w_scale: Tensor | None) -> bool:
    """Whether the scales go by 128 inputs, or by 128 weight rows."""
    if w_scale is None:
        return False
    by_rows = w_scale.dim() == 2 and w_scale.shape[1] not in (1, w.shape[0])
    return by_rows or scale_kind(x_scale) == "group" or (w_scale.dim() == 2 and len(w_scale) > 1)


def _broadcast_strides(scale: Tensor | None) -> tuple[int, int]:
    if scale is None or scale.dim() < 2:
        return 0, 0
    return scale.stride(0) * (scale.shape[0] > 1), scale.stride(1) * (scale.shape[1] > 1)


def _steps(w: Tensor, w_scale: Tensor | None) -> tuple[int, int, int]:
    """The strides of a weight's scales by rows and by inputs, and the rows that share one."""
    by_inputs, by_rows = _broadcast_strides(w_scale)
    shared = w_scale is not None and w_scale.dim() == 2 and w_scale.shape[1] != len(w)
    return by_rows, by_inputs, GROUP if shared else 1


@dataclass(frozen=True, slots=True)
class OneRow:
    """Multiplies one row on the plain cores, which keeps far more loads in flight than a tile."""

    rows: int
    k_bytes: int
    warps: int
    depth: int = 1  # the tiles that it loads before it waits for its input

    def __str__(self) -> str:
        depth = f"-d{self.depth}" * (self.depth > 1)
        return f"row-n{self.rows}-k{self.k_bytes}-w{self.warps}{depth}"

    def __call__(
        self, x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None,
        bias: Tensor | None, out_scale: Tensor | None, gated: bool, dtype: torch.dtype,
        strict: bool, out: Tensor | None = None,
    ) -> Tensor:
        out, static = _output(x, w, out_scale, gated, dtype, out)
        blocked = is_blocked(x_scale, w, w_scale)
        launch(
            _one_row, (cdiv(w.shape[0], self.rows),), x, w, out, x_scale, w_scale, bias, static,
            out.shape[1], w.shape[1], _broadcast_strides(x_scale)[1], *_steps(w, w_scale),
            GATED=gated, BLOCKED=blocked, PRELOAD=not strict, BN=self.rows,
            BK=self.k_bytes // w.element_size(), DEPTH=1 if blocked else self.depth,
            num_warps=self.warps,
        )
        return _finish(out, out_scale)


@dataclass(frozen=True, slots=True)
class Tiled:
    """Multiplies tiles of `tokens` × `rows` on the tensor cores, over `splits` parts of K."""

    tokens: int
    rows: int  # of the weight; a gated GEMM takes half from each half
    k_bytes: int
    stages: int
    splits: int = 1
    warps: int = 4
    tma: bool = False

    def __str__(self) -> str:
        tile = f"m{self.tokens}-n{self.rows}-k{self.k_bytes}-s{self.stages}-w{self.warps}"
        split = f"-split{self.splits}" * (self.splits > 1)
        return f"{'tma' if self.tma else 'tile'}-{tile}{split}"

    @property
    def shared_bytes(self) -> int:
        return (self.tokens + self.rows) * self.k_bytes * self.stages

    def __call__(
        self, x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None,
        bias: Tensor | None, out_scale: Tensor | None, gated: bool, dtype: torch.dtype,
        strict: bool, out: Tensor | None = None,
    ) -> Tensor:
        out, static = _output(x, w, out_scale, gated, dtype, out)
        (M, N), K, size = out.shape, w.shape[1], w.element_size()
        blocked = is_blocked(x_scale, w, w_scale)
        bn, bk = self.rows // (1 + gated), self.k_bytes // x.element_size()
        stages, all_loads = self.stages, blocked and x_scale is not None and self.tokens <= 64
        if all_loads:  # A turn is one block, so it takes more stages to keep the bytes in flight.
            stages = max(min(stages * bk // GROUP, 8), stages)
        if x.dtype != w.dtype and is_invariant():  # each turn's sum is scaled, and so rounded
            stages, bk = min(cdiv(stages * bk, 64), 8), 64
        elif blocked:
            bk = min(bk, GROUP)
        span = cdiv(K, self.splits * bk) * bk
        tiles = [None, None]
        if self.tma:
            describe = TensorDescriptor.from_tensor
            tiles = [describe(x, [self.tokens, bk]), describe(w, [bn, bk])]
        ahead = 0
        if M <= 256:
            last_span = max(K - (self.splits - 1) * span, 0)
            ahead = min(PREFETCH_BYTES // (len(w) * self.splits), last_span * size) // 128 * 128
        split = self.splits > 1
        parts = out.new_empty((self.splits, M, N), dtype=torch.float32) if split else out
        launch(
            _tiled, (cdiv(M, self.tokens) * cdiv(N, bn), self.splits), parts, x, w, *tiles,
            x_scale, w_scale, None if split else bias, static, M, N, K, span,
            *_broadcast_strides(x_scale), *_steps(w, w_scale), ahead, stages * bk,
            GATED=gated, BLOCKED=blocked or x.dtype != w.dtype, STRICT=strict, BM=self.tokens,
            BN=bn, BK=bk, STAGES=stages if all_loads else None, num_warps=self.warps,
            num_stages=stages,
        )
        if split:
            add_splits(parts, out, bias)
        return _finish(out, out_scale)


def run_streamed(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, bias: Tensor | None,
    out_scale: Tensor | None, gated: bool, dtype: torch.dtype, strict: bool,
    out: Tensor | None = None,
) -> Tensor:
    out, static = _output(x, w, out_scale, gated, dtype, out)
    strides = *_broadcast_strides(x_scale), *_steps(w, w_scale)
    plan = plan_dense(len(x), w, is_blocked(x_scale, w, w_scale))
    plan.run(out, x, w, (x_scale, w_scale, bias, static), strides, gated)
    return _finish(out, out_scale)
