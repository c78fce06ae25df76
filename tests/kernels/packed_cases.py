"""Ragged calls of the kernels for packed weights."""

from functools import partial

import torch

from tokenjet.kernels.moe.experts import GELU
from tokenjet.kernels.packed import experts, linear
from tokenjet.kernels.packed.gemm import Tile
from tokenjet.kernels.packed.gemv import Row
from tokenjet.kernels.packed.layout import Matrix

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def matrix(*shape, kind="int4", group=128, dtype=BF16, ordered=False, device="cpu"):
    """Random weights `[*experts, N, K]`. A kind that starts with u has zeros."""
    (*lead, N, K), planes = shape, 2 if kind.endswith("8") else 1
    chunks = -(-K // 128)
    words = (*lead, N // 16, chunks, planes, 16, 32)
    codes = torch.randint(-(2**15), 2**15, words, dtype=torch.int16, device=device)
    scales = torch.rand(*lead, N // 16, chunks * 128 // group, 16, device=device) + 0.5
    zeros = torch.randint_like(scales, 16**planes).to(dtype) if kind[0] == "u" else None
    order = torch.randint(K, (*lead, chunks * 128), device=device).int() if ordered else None
    scales *= 4 / 16**planes / K**0.5
    return Matrix(codes, scales.to(dtype), zeros, order, kind == "e2m1")


def linear_args(M, N, K, gated=False, dtype=BF16, **form):
    w, x = matrix(N, K, dtype=dtype, **form), torch.randn(M, K, dtype=dtype)
    return x, *w[:3], w.floating, torch.randn(N, dtype=dtype), gated


def experts_args(tokens, limit=0.0, dtype=BF16, **form):
    ids = torch.rand(tokens, 5).topk(2).indices.int()
    ids[1:2] = -1
    up, down = matrix(5, 160, 144, dtype=dtype, **form), matrix(5, 144, 80, dtype=dtype, **form)
    return torch.randn(tokens, 144, dtype=dtype), ids, torch.rand(tokens, 2), *up, *down, limit


def _linear(runner, *sizes, **options):
    return (
        linear.packed_linear,
        partial(linear.run, runner),
        partial(linear_args, *sizes, **options),
    )


def _experts(runner, *sizes, **options):
    args = partial(experts_args, *sizes, **options)
    return experts.packed_experts, partial(experts.run, runner), args


def _into(runner, *sizes, **options):
    def args():
        return torch.zeros(sizes[:2], dtype=BF16), *linear_args(*sizes, **options)[:-1]

    def kernel(out, *rest):
        linear.run(runner, *rest, False, out=out)

    return linear.packed_linear_into, kernel, args


_PLAIN = partial(Tile, gluon=False)
# Each is an op, a kernel, and what makes their arguments.
PACKED = {
    "packed-row": _linear(Row(4), 1, 32, 4496, gated=True),
    "packed-row-ahead": _linear(Row(8, ahead=True), 1, 16, 8464),
    "packed-row-uint8": _linear(Row(4), 1, 16, 2064, kind="uint8", group=64, dtype=F16),
    "packed-row-short": _linear(Row(4), 1, 16, 1000, kind="uint4", group=32),
    "packed-gluon": _linear(Tile(16, 64, 4), 19, 96, 912, gated=True),
    "packed-gluon-split": _linear(
        Tile(32, 64, 3, 2), 9, 48, 640, kind="uint4", group=32, dtype=F16
    ),
    "packed-gluon-uint8": _linear(Tile(16, 128, 4, warps=8), 3, 48, 256, kind="uint8", group=64),
    "packed-gluon-e2m1": _linear(Tile(64, 64, 3), 5, 32, 256, kind="e2m1", group=16),
    "packed-gluon-e2m1-f16": _linear(Tile(16, 64, 3), 5, 32, 128, kind="e2m1", group=16, dtype=F16),
    "packed-tile": _into(_PLAIN(16, 64, 3, 2), 19, 80, 328, kind="uint8", group=32),
    "packed-widened": _linear(linear.Widened(), 5, 48, 656, kind="e2m1", group=16),
    "packed-experts-row": _experts(Row(4), 3, kind="uint4"),
    "packed-experts-gluon": _experts(Tile(16, 64, 3), 45, GELU, group=32),
    "packed-experts-ordered": _experts(_PLAIN(16, 32, 1), 7, dtype=F32, ordered=True),
}
