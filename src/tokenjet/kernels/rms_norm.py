"""Add a block's output to the residual stream, and normalize the sum."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenjet.kernels.launch import jit, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.quantize import emit, empty_output, launch_rows, store_row
from tokenjet.ops import custom_op


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension, in float32."""
    x = x.float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps) * weight


@custom_op("tokenjet::rms_norm", mutates_args=("x", "scale"))
def rms_norm(
    x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, scale: Tensor | None
) -> Tensor:
    """Add `delta` to contiguous `x [rows, width]` in place; return its norm, in FP8 if scaled.

    A `delta [rows, parts, width]` is the sum of its parts.
    """
    if delta is not None:
        x.add_(delta if delta.dim() == 2 else delta.float().sum(1))
    return emit(normalize(x, weight, eps), scale, x.dtype)


@rms_norm.register_fake
def _(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, scale: Tensor | None) -> Tensor:
    return empty_output(x, x.shape[1], scale)


@jit()
def sum_row(
    x: tl.tensor, delta: tl.tensor, row: tl.tensor, column: tl.tensor, width: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """A row of `x` plus the parts of its `delta`, in the type of `x`."""
    values = tl.load(x + (row * width + column), column < width, 0.0)
    total = values.to(tl.float32)
    for part in tl.static_range(PARTS):
        at = (row * PARTS + part) * width + column
        total += tl.load(delta + at, column < width, 0.0).to(tl.float32)
    return total.to(values.dtype)


@jit()
def normalize_row(
    values: tl.tensor, gain: tl.tensor, width: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    values = values.to(tl.float32)
    return values * (tl.rsqrt(tl.sum(values * values) / width + eps) * gain.to(tl.float32))


@jit("row_stride", "group_stride")
def _rms_norm(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, width: int, row_stride: int, group_stride: int,
    delta: tl.tensor, weight: tl.tensor, eps: float, PARTS: tl.constexpr,
    KIND: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if PARTS > 0:
        let_next_start(PDL)
    gain = tl.load(weight + column, column < width, 0.0)
    wait_for_inputs(PDL)
    let_next_start(PDL)  # only now in a pass's first norm: those behind read the step's lists early
    values = sum_row(x, delta, row, column, width, PARTS)
    if PARTS > 0:
        tl.store(x + (row * width + column), values, column < width)
    values = normalize_row(values, gain, width, eps)
    store_row(out, values, row, 0, width, scale, row_stride, group_stride, KIND)


@rms_norm.register_kernel("cuda")
def rms_norm_triton(
    x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, scale: Tensor | None
) -> Tensor:
    parts = 0 if delta is None else 1 if delta.dim() == 2 else delta.shape[1]
    args = x, x.shape[1], scale, delta, weight, eps, parts
    # Unless it is given a limit, ptxas saves registers by loading the parts one at a time.
    per_warp, limit = (256, 64) if parts > 1 else (512, None)
    return launch_rows(_rms_norm, *args, whole_rows=True, per_warp=per_warp, maxnreg=limit)
