"""A soft cap on logits, in place."""

from __future__ import annotations

from torch import Tensor

from tokenjet.kernels.launch import cdiv, jit, launch, let_next_start, tl, wait_for_inputs
from tokenjet.ops import custom_op


@custom_op("tokenjet::soft_cap", mutates_args=("logits",))
def soft_cap(logits: Tensor, cap: float) -> None:
    """cap · tanh(logits / cap), for `logits [rows, width]` with contiguous rows."""
    logits.copy_((logits.float() / cap).tanh_().mul_(cap))


@jit()
def _soft_cap(
    logits: tl.tensor, width: int, stride: int, cap: float, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.program_id(0).to(tl.int64) * stride + column
    let_next_start(PDL)
    wait_for_inputs(PDL)
    x = tl.load(at, column < width, 0.0).to(tl.float32)
    decay = tl.exp(tl.abs(x) * (-2.0 / cap))
    capped = tl.where(x < 0, -cap, cap) * (1.0 - decay) / (1.0 + decay)
    tl.store(at, capped.to(logits.dtype.element_ty), column < width)


@soft_cap.register_kernel("cuda")
def soft_cap_triton(logits: Tensor, cap: float) -> None:
    rows, width = logits.shape
    launch(_soft_cap, (rows, cdiv(width, 2048)), logits, width, logits.stride(0), cap, BLOCK=2048)
