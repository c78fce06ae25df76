"""Multiply each head by its own matrix: queries into the latent space, and outputs out of it."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenjet.kernels.attention.softmax import store_output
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
from tokenjet.kernels.quantize import emit, empty_output
from tokenjet.ops import custom_op


@custom_op("tokenjet::project_heads")
def project_heads(x: Tensor, weight: Tensor, out_scale: Tensor | None) -> Tensor:
    """`x [tokens, heads, K]` times `weight [heads, K, N]`, as `[tokens, heads · N]`.

    Only the last dimension of `x` must be contiguous. With a static `out_scale`, it emits FP8.
    """
    product = torch.bmm(x.transpose(0, 1).float(), weight.float())
    return emit(product.transpose(0, 1).flatten(1).contiguous(), out_scale, x.dtype)


@project_heads.register_fake
def _(x: Tensor, weight: Tensor, out_scale: Tensor | None) -> Tensor:
    return empty_output(x, weight.shape[0] * weight.shape[2], out_scale)


@jit("tokens")
def _project_heads(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, out_scale: tl.tensor, tokens: int,
    X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr, W_HEAD: tl.constexpr, W_IN: tl.constexpr,
    W_OUT: tl.constexpr, K: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    head, k = tl.program_id(1), tl.arange(0, BK)
    n = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    token = tl.program_id(2).to(tl.int64) * BM + tl.arange(0, BM)[:, None]
    x += token * X_TOKEN + head * X_HEAD + k[None, :]
    weight += head * W_HEAD + k[:, None] * W_IN + n * W_OUT
    let_next_start(PDL)
    w = tl.load(weight, (k[:, None] < K) & (n < N), 0.0)
    wait_for_inputs(PDL)
    y = tl.dot(tl.load(x, (token < tokens) & (k[None, :] < K), 0.0), w, input_precision="ieee")
    for start in range(BK, K, BK):
        w = tl.load(weight + start * W_IN, (k[:, None] < K - start) & (n < N), 0.0)
        rows = tl.load(x + start, (token < tokens) & (k[None, :] < K - start), 0.0)
        y = tl.dot(rows, w, y, input_precision="ieee")
    at = out + (token * tl.num_programs(1) + head) * N + n
    store_output(at, y, (token < tokens) & (n < N), out_scale)


@project_heads.register_kernel("cuda")
def project_heads_triton(x: Tensor, weight: Tensor, out_scale: Tensor | None) -> Tensor:
    tokens, (heads, inputs, outputs) = len(x), weight.shape
    out = empty_output(x, heads * outputs, out_scale)
    # For few tokens, a program has read all of its weights by the time that its input is ready.
    rows, columns, depth = 16, 32, 1024
    if tokens > 64:
        rows, columns, depth = 128, 128, 128
    elif tokens > 16:
        rows, columns, depth = 64, 64, 1024 if card(x).shared_bytes > 128 << 10 else 512
    launch(
        _project_heads, (cdiv(outputs, columns), heads, cdiv(tokens, rows)), x, weight, out,
        out_scale, tokens, *x.stride()[:2], *weight.stride(), K=inputs, N=outputs, BM=rows,
        BN=columns, BK=max(min(power_of_two(inputs), depth // x.element_size()), 16),
        num_warps=4 if rows == 16 else 8,
        maxnreg=128 if tokens <= 64 else None,  # without a limit, ptxas loads a few at a time
    )
    return out
