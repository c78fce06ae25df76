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
    """Add `delta` to contiguous `x [rows, width]` in place; return its norm, in FP8 if scaled."""
    if delta is not None:
        x.add_(delta)
    return emit(normalize(x, weight, eps), scale, x.dtype)


@rms_norm.register_fake
def _(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, scale: Tensor | None) -> Tensor:
    return empty_output(x, x.shape[1], scale)


@jit("row_stride", "group_stride")
def _rms_norm(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, width: int, row_stride: int, group_stride: int,
    delta: tl.tensor, weight: tl.tensor, eps: float,
    KIND: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, at = column < width, row * width + column
    let_next_start(PDL)
    gain = tl.load(weight + column, inside, 0.0)
    wait_for_inputs(PDL)
    values = tl.load(x + at, inside, 0.0)
    if delta is not None:
        added = values.to(tl.float32) + tl.load(delta + at, inside, 0.0).to(tl.float32)
        values = added.to(values.dtype)
        tl.store(x + at, values, inside)
    values = values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps) * gain.to(tl.float32)
    store_row(out, values, row, 0, width, scale, row_stride, group_stride, KIND)


@rms_norm.register_kernel("cuda")
def rms_norm_triton(
    x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, scale: Tensor | None
) -> Tensor:
    return launch_rows(_rms_norm, x, x.shape[1], scale, delta, weight, eps, whole_rows=True)
