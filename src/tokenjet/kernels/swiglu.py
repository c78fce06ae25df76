"""SwiGLU, for GEMMs that cannot apply it themselves."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels.launch import jit, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.quantize import emit, empty_output, launch_rows, store_row
from tokenjet.ops import custom_op


@custom_op("tokenjet::swiglu", mutates_args=("scale",))
def swiglu(x: Tensor, scale: Tensor | None) -> Tensor:
    """silu(gate) · up for contiguous `x [rows, 2 · width]`, gate first; in FP8 if scaled."""
    gate, up = x.float().chunk(2, dim=-1)
    return emit(F.silu(gate) * up, scale, x.dtype)


@swiglu.register_fake
def _(x: Tensor, scale: Tensor | None) -> Tensor:
    return empty_output(x, x.shape[1] // 2, scale)


@jit()
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))  # half the instructions of a division
    return root * root


@jit("row_stride", "group_stride")
def _swiglu(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, width: int, row_stride: int, group_stride: int,
    KIND: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    at = x + row * 2 * width + column
    let_next_start(PDL)
    wait_for_inputs(PDL)
    gate = tl.load(at, column < width, 0.0).to(tl.float32)
    up = tl.load(at + width, column < width, 0.0).to(tl.float32)
    values = gate * sigmoid(gate) * up
    store_row(out, values, row, first, width, scale, row_stride, group_stride, KIND)


@swiglu.register_kernel("cuda")
def swiglu_triton(x: Tensor, scale: Tensor | None) -> Tensor:
    return launch_rows(_swiglu, x, x.shape[1] // 2, scale)
