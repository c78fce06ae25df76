"""Quantize activations to FP8 (e4m3), alone or as the last step of another op.

The real value is always stored value × scale. Ops that can emit FP8 take a float32 `scale`,
whose shape says which kind: `[]` is static and is read; `[rows, 1]` is per token and
`[rows, ceil(width / 128)]` per 128 inputs, and those are written.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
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
from tokenjet.ops import custom_op

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
GROUP = 128
SMALLEST_SCALE = 1e-30  # keeps an all-zero row from dividing 0 by 0


def scale_kind(scale: Tensor | None) -> str:
    if scale is None:
        return "none"
    return "static" if scale.dim() == 0 else "token" if scale.shape[1] == 1 else "group"


def scale_strides(scale: Tensor | None) -> tuple[int, int]:
    return (0, 0) if scale is None or scale.dim() == 0 else (scale.stride(0), scale.stride(1))


def emit(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The reference for an op's last step: `values` as `dtype`, or as FP8 if there is a scale."""
    if scale is None:
        return values.to(dtype)
    values, divisor, width = values.float(), scale, values.shape[1]
    if scale.dim():
        span = width if scale.shape[1] == 1 else GROUP
        groups = F.pad(values, (0, -width % span)).unflatten(1, (-1, span))
        scale.copy_((groups.abs().amax(2) / FP8_MAX).clamp(min=SMALLEST_SCALE))
        divisor = scale.repeat_interleave(span, 1)[:, :width]
    return (values / divisor.clamp(min=SMALLEST_SCALE)).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def empty_output(x: Tensor, width: int, scale: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], width), dtype=x.dtype if scale is None else FP8)


@custom_op("tokenjet::quantize", mutates_args=("scale",))
def quantize(x: Tensor, scale: Tensor) -> Tensor:
    """`x [rows, width]` as FP8."""
    return emit(x, scale, x.dtype)


@quantize.register_fake
def _(x: Tensor, scale: Tensor) -> Tensor:
    return empty_output(x, x.shape[1], scale)


@jit()
def to_fp8(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    scaled = values * (1.0 / tl.maximum(scale, 1e-30))
    return tl.clamp(scaled, -448.0, 448.0, tl.PropagateNan.ALL).to(tl.float8e4nv)


@jit()
def store_row(
    out: tl.tensor, values: tl.tensor, row: tl.tensor, first: tl.tensor, width: tl.tensor,
    scale: tl.tensor, row_stride: tl.tensor, group_stride: tl.tensor, KIND: tl.constexpr,
) -> None:
    """Store float32 `values`, which are 0 past `width`, from column `first` of a row."""
    BLOCK: tl.constexpr = values.shape[0]
    if KIND == "static":
        values = to_fp8(values, tl.load(scale))
    elif KIND == "token":
        found = tl.maximum(tl.max(tl.abs(values)) / 448.0, 1e-30)
        tl.store(scale + row * row_stride, found)
        values = to_fp8(values, found)
    elif KIND == "group":
        groups = tl.reshape(values, (BLOCK // 128, 128))
        found = tl.maximum(tl.max(tl.abs(groups), 1) / 448.0, 1e-30)
        group = first // 128 + tl.arange(0, BLOCK // 128)
        tl.store(scale + row * row_stride + group * group_stride, found, group * 128 < width)
        values = tl.reshape(to_fp8(groups, found[:, None]), (BLOCK,))
    column = first + tl.arange(0, BLOCK)
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), column < width)


@jit("row_stride", "group_stride")
def _quantize(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, width: int, row_stride: int, group_stride: int,
    KIND: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    let_next_start(PDL)
    wait_for_inputs(PDL)
    values = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    store_row(out, values, row, first, width, scale, row_stride, group_stride, KIND)


def launch_rows(
    kernel: object, x: Tensor, width: int, scale: Tensor | None, *args: object,
    whole_rows: bool = False, per_warp: int = 512, maxnreg: int | None = None,
) -> Tensor:
    """Launch a kernel that ends in `store_row`, with `per_warp` columns for each warp."""
    out, kind = empty_output(x, width, scale), scale_kind(scale)
    block = max(power_of_two(width), GROUP)
    if not whole_rows and kind != "token":
        block = min(block, 2048)
    launch(
        kernel, (x.shape[0], cdiv(width, block)), x, out, scale, width, *scale_strides(scale),
        *args, KIND=kind, BLOCK=block, num_warps=min(max(block // per_warp, 4), 16),
        maxnreg=maxnreg,
    )
    return out


@quantize.register_kernel("cuda")
def quantize_triton(x: Tensor, scale: Tensor) -> Tensor:
    return launch_rows(_quantize, x.contiguous(), x.shape[1], scale)


def quantize_fp8(x: Tensor, scale: Tensor | str = "token") -> tuple[Tensor, Tensor]:
    """Return `x [M, K]` as e4m3, and the float32 scale that `scaled_mm` takes with it.

    `scale` is a one-element tensor to use as it is, or the span of one measured scale:
    "tensor", "token" or "block" (128 inputs). Values beyond the scale's range saturate.
    """
    if x.dim() != 2 or not x.shape[1] or x.dtype not in (torch.bfloat16, torch.half, torch.float):
        raise ValueError(
            f"x must be bfloat16, float16 or float32 [M, K] with K > 0, got {x.dtype} "
            f"{list(x.shape)}."
        )
    if isinstance(scale, Tensor):
        if (scale.numel(), scale.dtype, scale.device) != (1, torch.float32, x.device):
            raise ValueError(
                f"A static scale must be one float32 on {x.device}, got {scale.dtype} "
                f"{list(scale.shape)} on {scale.device}."
            )
        found = scale.reshape(())
    elif scale == "tensor":
        largest = torch.linalg.vector_norm(x, torch.inf) if x.numel() else x.new_zeros(())
        found = (largest.float() / FP8_MAX).clamp(min=SMALLEST_SCALE)
    elif scale in ("token", "block"):
        groups = 1 if scale == "token" else cdiv(x.shape[1], GROUP)
        found = x.new_empty((x.shape[0], groups), dtype=torch.float32)
    else:
        raise ValueError(f'scale must be a tensor, "tensor", "token" or "block", got {scale!r}.')
    return quantize(x, found), found
