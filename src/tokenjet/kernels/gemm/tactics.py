"""The GEMM behind `linear` and `scaled_mm`: its reference, and the tactics that the tuner times."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels.gemm import stream_plan
from tokenjet.kernels.gemm.kernels import OneRow, Tiled, is_blocked, run_streamed, widen
from tokenjet.kernels.launch import card, cdiv, power_of_two
from tokenjet.kernels.quantize import FP8, GROUP, emit, scale_kind
from tokenjet.kernels.swiglu import swiglu
from tokenjet.ops import Tactic, Tunable
from tokenjet.ops.invariance import is_invariant

BUCKETS = (1, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096, 8192)


def bucket_of(x: Tensor) -> int:
    """The most rows that get the same tactic as `x`, so what a default must be chosen for."""
    return BUCKETS[bisect_left(BUCKETS[:-1], len(x))]


def dequantize(values: Tensor, scale: Tensor | None) -> Tensor:
    """`values` in float32. Along each dimension, `scale` has one entry, all, or one per 128."""
    values = values.float()
    if scale is None:
        return values
    for dim in range(-scale.dim(), 0):
        if scale.shape[dim] not in (1, values.shape[dim]):
            scale = scale.repeat_interleave(GROUP, dim).narrow(dim, 0, values.shape[dim])
    return values * scale


def reference(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, bias: Tensor | None,
    out_scale: Tensor | None, gated: bool, dtype: torch.dtype, strict: bool,
) -> Tensor:
    """`x [M, K]` times `w [N, K]` transposed, plus `bias`; then SwiGLU if `gated`; as `dtype`.

    Both are contiguous. FP8 operands have scales, shaped as `scaled_mm` takes them; `w` alone may
    be FP8. `out_scale` asks for FP8, as in `quantize`. `strict` is for other people's data: FP8
    sums are kept in float32, and `w` is not read until the kernel ahead, which may write it, ends.
    """
    y = dequantize(x, x_scale) @ dequantize(w.t(), w_scale)
    if bias is not None:
        y = y + bias
    return emit(swiglu.reference(y, None) if gated else y, out_scale, dtype)


def _library(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, bias: Tensor | None,
    out_scale: Tensor | None, gated: bool, dtype: torch.dtype, strict: bool,
    out: Tensor | None = None, by_row: bool = False,
) -> Tensor:
    if x_scale is None or w_scale is None:
        w = w if w_scale is None else widen(w, w_scale, x.dtype)
        y = torch.mm(x, w.t(), out=out) if bias is None else torch.addmm(bias, x, w.t(), out=out)
    else:
        rows, blocked = len(x), is_blocked(x_scale, w, w_scale)
        if blocked:  # cuBLASLt wants a multiple of four rows, and both scales column-major
            if extra := -rows % 4:
                x = F.pad(x.view(torch.uint8), (0, 0, 0, extra)).view(FP8)
                x_scale = F.pad(x_scale, (0, 0, 0, extra))
            x_scale, w_scale = x_scale.t().contiguous().t(), w_scale.t().contiguous().t()
        elif by_row:
            x_scale = x_scale.expand(rows, 1).contiguous()
            w_scale = w_scale.expand(1, len(w)).contiguous()
        fused = bias is not None and not blocked and bias.dtype == dtype != torch.float32
        y = torch._scaled_mm(
            x, w.t(), x_scale, w_scale, bias if fused else None, out_dtype=dtype,
            use_fast_accum=not strict and not blocked, out=out if len(x) == rows else None,
        )
        if len(x) != rows:
            y = y[:rows] if out is None else out.copy_(y[:rows])
        if bias is not None and not fused:
            y += bias
    return swiglu(y, out_scale) if gated else y


def _cublas_has_blocks(x: Tensor) -> bool:
    """cuBLASLt has scales by blocks of 128 only on Hopper, and since CUDA 12.9."""
    release = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return card(x).capability == 90 and release >= (12, 9)


def _cublas_takes(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, *rest: Any
) -> bool:
    if is_invariant():
        return False
    if x_scale is None or w_scale is None:
        return True
    N, K = w.shape
    if is_blocked(x_scale, w, w_scale):
        whole = N % GROUP == K % (4 * GROUP) == 0 and w_scale.shape == (K // GROUP, N // GROUP)
        return whole and scale_kind(x_scale) == "group" and _cublas_has_blocks(x)
    return N % 16 == K % 16 == x_scale.dim() == w_scale.dim() == 0


def _rowwise_takes(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, bias: Tensor | None,
    out_scale: Tensor | None, gated: bool, dtype: torch.dtype, strict: bool,
) -> bool:
    aligned = w.shape[0] % 16 == w.shape[1] % 16 == 0
    scaled = x_scale is not None and not is_blocked(x_scale, w, w_scale)
    return scaled and aligned and dtype == torch.bfloat16 and not is_invariant()


def _row_takes(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, *rest: Any
) -> bool:
    scaled = x_scale is not None or not is_blocked(x_scale, w, w_scale)
    return len(x) == 1 and scaled and not is_invariant()


def _stream_takes(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, bias: Tensor | None,
    out_scale: Tensor | None, gated: bool, dtype: torch.dtype, strict: bool,
) -> bool:
    return len(x) <= 64 and x.dtype == w.dtype and stream_plan.suits(x, w) and not strict


def _tile_takes(
    tile: Tiled, x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None,
    bias: Tensor | None, out_scale: Tensor | None, gated: bool, dtype: torch.dtype, strict: bool,
) -> bool:
    """Whether `tile` can run this GEMM, and is near enough to its size to be worth timing."""
    (N, K), rows, gpu = w.shape, max(power_of_two(len(x)), 16), card(x)
    if x.dtype == torch.float32 or tile.shared_bytes > gpu.shared_bytes:
        return False
    if tile.splits > 1 and is_invariant():  # whole tiles all add K up in one order
        return False
    if tile.tma and not (gpu.has_hopper_features and K * w.element_size() % 16 == 0):
        return False
    if tile.splits > 1 and (gated or cdiv(N, tile.rows) * cdiv(rows, tile.tokens) > 256):
        return False
    # Hopper has FP8 only in wgmma. Outside it, a weight that alone is FP8 sums in another order.
    one_order = w_scale is not None and is_invariant() and gpu.capability == 90
    if (x_scale is not None or one_order) and tile.rows < 64 * (1 + gated):
        return False
    if w_scale is not None and tile.tokens * tile.rows > 128 * 128:
        if strict or x_scale is None or is_blocked(x_scale, w, w_scale):
            return False  # a second accumulator would not fit the registers
    most = {16: 16, 32: 32, 64: 512}.get(tile.tokens, rows)
    return tile.tokens <= rows <= most


ANY_SHAPE = Tiled(32, 128, 128, 3)
ROWS = [OneRow(*sizes) for sizes in (
    (4, 4096, 8), (8, 4096, 8), (2, 4096, 4), (4, 2048, 4), (8, 2048, 4), (2, 8192, 8),
    (4, 4096, 4), (2, 2048, 4, 2),
)]
# Tokens, weight rows, bytes of K, stages, splits and warps.
_BY_TMA: tuple[tuple[Any, ...], ...] = (
    *((tokens, *rest) for tokens in (16, 32) for rest in (
        (64, 512, 4), (64, 512, 4, 1, 8), (64, 256, 8), (64, 256, 4), (128, 256, 5),
        (128, 256, 5, 1, 8), (64, 256, 8, 2),
    )),
    (64, 64, 256, 6), (64, 64, 128, 6), (64, 128, 256, 4), (64, 128, 128, 4), (64, 64, 256, 5, 2),
    (64, 64, 128, 6, 4),
    (128, 64, 256, 4), (128, 128, 128, 3), (128, 128, 128, 6, 1, 8), (128, 256, 128, 4, 1, 8),
    (128, 64, 256, 4, 2), (256, 128, 128, 4, 1, 8),
)
TILES = [replace(Tiled(*sizes), tma=True) for sizes in _BY_TMA] + [
    Tiled(tokens, *rest) for tokens in (16, 32) for rest in (
        (64, 512, 4), (64, 256, 5), (64, 256, 4), (128, 256, 4), (64, 256, 4, 2), (64, 256, 5, 2),
        (64, 512, 4, 2), (64, 128, 4, 4), (64, 256, 4, 4), (64, 256, 3, 8),
    )
]
TACTICS = [
    Tactic("any", ANY_SHAPE),
    Tactic("cublas", _library, _cublas_takes),
    Tactic("rowwise", partial(_library, by_row=True), _rowwise_takes),
    Tactic("stream", run_streamed, _stream_takes),
    *(Tactic(str(row), row, _row_takes) for row in ROWS),
    *(Tactic(str(tile), tile, partial(_tile_takes, tile)) for tile in TILES),
]
_BY_NAME = {tactic.name: tactic for tactic in TACTICS}


def _tile_cost(x: Tensor, w: Tensor, tile: Tiled) -> tuple[int, int]:
    """What the busiest multiprocessor loads. Among equals, a deeper pipeline wins."""
    programs = cdiv(bucket_of(x), tile.tokens) * cdiv(len(w), tile.rows)
    return cdiv(programs, card(x).multiprocessors) * (tile.tokens + tile.rows), -tile.shared_bytes


def _default(*args: Any) -> str:
    """What usually wins on an H100, for shapes that were never tuned."""
    x, w, gated = args[0], args[1], args[6]
    rows, row_bytes = len(x), w.shape[1] * w.element_size()
    wanted: list[object] = [OneRow(4, 2048, 4) if row_bytes <= 4096 else OneRow(4, 4096, 8)]
    blocked = args[2] is not None and is_blocked(args[2], w, args[3])
    if blocked and row_bytes <= 2048:
        wanted.insert(0, OneRow(8, 2048, 4))
    if _stream_takes(*args) and stream_plan.pays(bucket_of(x), w, blocked):
        return "stream"
    if rows <= 32:
        tokens = 16 if rows <= 16 else 32
        if gated or len(w) > 128 * card(x).multiprocessors:
            wanted.append(Tiled(tokens, 128, 256, 4))
        elif len(w) <= 16 * card(x).multiprocessors and (blocked or row_bytes > 4096):
            wanted.append(Tiled(tokens, 64, 256, 4, 4))
        elif blocked and len(w) <= 64 * card(x).multiprocessors:
            wanted.append(Tiled(tokens, 64, 256, 5, 2))
        wanted += [Tiled(tokens, 64, 512, 4), Tiled(tokens, 64, 256, 4)]
    elif (x.dtype != w.dtype and rows <= 256) or (gated and rows <= 128):
        # For cuBLAS, a weight that alone is FP8 must first be widened, which few rows do not repay.
        wanted += [Tiled(128, 128, 128, 3, tma=True), Tiled(64, 128, 256, 4, tma=True)]
    elif gated and rows > 1024:
        wanted.append(Tiled(128, 256, 128, 4, warps=8, tma=True))
    elif blocked and rows <= 128 and len(w) <= 16 * card(x).multiprocessors:
        wanted.append(Tiled(64, 64, 128, 6, 4, tma=True))  # cuBLAS would leave most SMs idle
    elif rows <= 64:  # and it overlaps with no other kernel
        narrow = [Tiled(64, 64, 256, 5, 2, tma=True)] * (len(w) <= 3072)
        wanted += [*narrow, Tiled(64, 64, 256, 6, tma=True)]
    wanted.append("cublas")
    if is_invariant():
        wanted += sorted((tile for tile in TILES if tile.tma), key=partial(_tile_cost, x, w))
    if rows <= 128:
        wanted += [Tiled(64, 64, 256, 6, tma=True), Tiled(64, 128, 256, 4, tma=True)]
    wanted += ["rowwise", Tiled(128, 128, 128, 3, tma=True), "any"]
    return next(str(name) for name in wanted if _BY_NAME[str(name)].supports(*args))


def _describe(
    x: Tensor, w: Tensor, x_scale: Tensor | None, w_scale: Tensor | None, bias: Tensor | None,
    out_scale: Tensor | None, gated: bool, dtype: torch.dtype, strict: bool,
) -> str:
    def form(scale: Tensor | None) -> str:
        return "-" if scale is None else str(scale.shape[1] if scale.dim() else "static")

    scales = "" if w_scale is None else f" {form(x_scale)} {list(w_scale.shape)} {form(out_scale)}"
    extras = " bias" * (bias is not None) + " gated" * gated
    return f"{w.shape[0]}x{w.shape[1]} {w.dtype}{scales}{extras} {dtype}".replace("torch.", "")


def tunable(name: str, tolerance: float) -> Tunable:
    return Tunable(
        name, reference=reference, tactics=TACTICS, dynamic={0: 0, 2: 0, 5: 0}, buckets=BUCKETS,
        default=_default, weights=(1,), mutates=(5,), tolerance=tolerance, key=_describe,
    )
