"""Join experts to the dense MLP that runs beside them, as in Gemma 4."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tokenjet.kernels.launch import jit, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.quantize import launch_rows, store_row
from tokenjet.kernels.rms_norm import normalize, normalize_row
from tokenjet.ops import custom_op


@custom_op("tokenjet::add_normed")
def add_normed(
    dense: Tensor, sparse: Tensor, dense_gain: Tensor, sparse_gain: Tensor, eps: float
) -> Tensor:
    """The norm of `dense [rows, width]`, plus that of the sum of `sparse [rows, parts, width]`."""
    first = normalize(dense, dense_gain, eps)
    return (first + normalize(sparse.float().sum(1), sparse_gain, eps)).to(dense.dtype)


@add_normed.register_fake
def _(dense: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(dense)


@jit("row_stride", "group_stride")
def _add_normed(
    dense: tl.tensor, out: tl.tensor, scale: tl.tensor, width: int, row_stride: int,
    group_stride: int, sparse: tl.tensor, dense_gain: tl.tensor, sparse_gain: tl.tensor, eps: float,
    PARTS: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < width
    let_next_start(PDL)
    gains = tl.load(dense_gain + column, inside, 0.0), tl.load(sparse_gain + column, inside, 0.0)
    wait_for_inputs(PDL)
    first = tl.load(dense + row * width + column, inside, 0.0)
    second = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        at = sparse + (row * PARTS + part) * width + column
        second += tl.load(at, inside, 0.0).to(tl.float32)
    total = normalize_row(first, gains[0], width, eps) + normalize_row(second, gains[1], width, eps)
    store_row(out, total, row, 0, width, scale, row_stride, group_stride, KIND)


@add_normed.register_kernel("cuda")
def add_normed_triton(
    dense: Tensor, sparse: Tensor, dense_gain: Tensor, sparse_gain: Tensor, eps: float
) -> Tensor:
    args = dense, dense.shape[1], None, sparse, dense_gain, sparse_gain, eps, sparse.shape[1]
    # Unless it is given a limit, ptxas saves registers by loading the parts a few at a time.
    limit = 64 if sparse.shape[1] > 1 else None
    return launch_rows(_add_normed, *args, whole_rows=True, per_warp=256, maxnreg=limit)
