"""Low-rank adapters: each token adds `x · Aᵀ · Bᵀ`, with the matrices in its own slot.

`slots [tokens]` is -1 for a token with no adapter. It comes from an upload, so the kernels read
it, and fetch the matrices, while those ahead of them finish. Nothing is sorted: a program takes a
tile of tokens, and masks those of other slots.

A fused layer has a pair of matrices for each of its modules. `a [slots, modules · rank, inputs]`
has them one under another. `b [slots, outputs, rank]` has a row for each output, which belongs to
the module in `modules [outputs]`. The rank is a multiple of `RANK_UNIT`, padded with zeros.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tokenjet.kernels.launch import (
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    prefetch,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.swiglu import sigmoid, swiglu
from tokenjet.ops import custom_op
from tokenjet.ops.invariance import is_invariant

RANK_UNIT = 16  # the least that tensor cores multiply
_FEW_TOKENS = 16  # each of so few has programs of its own, which hold B while they wait


def _tiling(tokens: int) -> tuple[int, int]:
    """The tokens in a tile, and the parts of the inputs: few tokens need many, to fill the card."""
    if is_invariant():
        return 32, 8
    return (16, 16) if tokens <= _FEW_TOKENS else (32, 8) if tokens <= 1024 else (64, 2)


def _empty_parts(x: Tensor, a: Tensor) -> Tensor:
    return x.new_empty((_tiling(x.shape[0])[1], x.shape[0], a.shape[1]), dtype=torch.float32)


def _span(x: Tensor) -> int:
    return cdiv(x.shape[1], 64 * _tiling(x.shape[0])[1]) * 64


def _tokens_by_slot(slots: Tensor) -> list[tuple[int, Tensor]]:
    return [(slot, (slots == slot).nonzero()[:, 0]) for slot in set(slots.tolist()) - {-1}]


@custom_op("tokenjet::lora_shrink")
def lora_shrink(x: Tensor, a: Tensor, slots: Tensor) -> Tensor:
    """`x · Aᵀ` in float32, in parts to add up: `[parts, tokens, modules · rank]`."""
    parts, span = _empty_parts(x, a).zero_(), _span(x)
    for slot, tokens in _tokens_by_slot(slots):
        pairs = zip(x[tokens].float().split(span, 1), a[slot].float().split(span, 1), strict=True)
        products = torch.stack([inputs @ weights.t() for inputs, weights in pairs])
        parts[: len(products), tokens] = products
    return parts


lora_shrink.register_fake(lambda x, a, slots: _empty_parts(x, a))


@jit("tokens")
def _shrink(
    x: tl.tensor, a: tl.tensor, slots: tl.tensor, parts: tl.tensor, tokens: int, K: int, W: int,
    span: int, x_stride: int, slot_stride: int,
    BM: tl.constexpr, BR: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # Neighbouring programs read the same tokens, which so stay in L2.
    m = tl.program_id(0) // (W // BR) * BM + tl.arange(0, BM)
    r = tl.program_id(0) % (W // BR) * BR + tl.arange(0, BR)
    part, slot = tl.program_id(1), tl.program_id(2)
    let_next_start(PDL)
    owners = tl.load(slots + m, m < tokens, -1)
    own = owners == slot
    first = part * span
    end = tl.where(tl.max(own.to(tl.int32)) > 0, tl.minimum(first + span, K), first)
    rows = a + slot.to(tl.int64) * slot_stride + r[:, None] * K
    if PDL:
        size = (end - first) * (a.dtype.element_ty.primitive_bitwidth // 8)
        prefetch(rows + first, tl.arange(0, 8)[None, :], size)
    wait_for_inputs(PDL)
    acc = tl.zeros((BM, BR), tl.float32)
    for start in range(first, end, BK):
        k = start + tl.arange(0, BK)[None, :]
        inside = (k < K) & (k < first + span)
        inputs = tl.load(x + m[:, None].to(tl.int64) * x_stride + k, own[:, None] & inside, 0.0)
        acc = tl.dot(inputs, tl.load(rows + k, inside, 0.0).T, acc, input_precision="ieee")
    stored = own | ((owners < 0) & (m < tokens) & (slot == 0))
    tl.store(parts + (part * tokens + m[:, None]) * W + r[None, :], acc, stored[:, None])


@lora_shrink.register_kernel("cuda")
def lora_shrink_triton(x: Tensor, a: Tensor, slots: Tensor) -> Tensor:
    parts, (count, width, inputs) = _empty_parts(x, a), a.shape
    tile = _tiling(len(x))[0]
    ranks = math.gcd(width, tile)
    launch(
        _shrink, (cdiv(len(x), tile) * (width // ranks), len(parts), count), x, a, slots, parts,
        len(x), inputs, width, _span(x), x.stride(0), a.stride(0), BM=tile, BR=ranks,
        BK=8192 // tile // x.element_size(),
    )
    return parts


@custom_op("tokenjet::lora_expand", mutates_args=("y",))
def lora_expand(y: Tensor, parts: Tensor, b: Tensor, modules: Tensor, slots: Tensor) -> None:
    """Add the sum of `parts`, times `Bᵀ`, to contiguous `y [tokens, outputs]`."""
    low = parts.sum(0).to(b.dtype).float().unflatten(1, (-1, b.shape[2]))
    owners, counts = modules.unique_consecutive(return_counts=True)
    for slot, tokens in _tokens_by_slot(slots):
        runs = zip(owners.tolist(), b[slot].float().split(counts.tolist()), strict=True)
        added = torch.cat([low[tokens, module] @ rows.t() for module, rows in runs], 1)
        y[tokens] = (y[tokens] + added).to(y.dtype)


@custom_op("tokenjet::lora_swiglu")
def lora_swiglu(y: Tensor, parts: Tensor, b: Tensor, modules: Tensor, slots: Tensor) -> Tensor:
    """The SwiGLU of what `lora_expand` would make of `y`."""
    lora_expand.reference(total := y.to(torch.float32, copy=True), parts, b, modules, slots)
    return swiglu.reference(total, None).to(y.dtype)


lora_swiglu.register_fake(lambda y, *_: y.new_empty((y.shape[0], y.shape[1] // 2)))


@jit()
def _modules_of(modules: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The module of each output, the first among them, and the one past the last."""
    own = tl.load(modules + n)
    return own, tl.min(own), tl.max(own) + 1


@jit()
def _token_product(
    low: tl.tensor, used: tl.tensor, weights: tl.tensor, modules: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    own, first, end = modules
    acc = tl.zeros(own.shape, tl.float32)
    for module in tl.range(first, end, num_stages=1):
        ranks = tl.sum(tl.load(low + module * RANK, used, 0.0), 0).to(weights.dtype)
        products = tl.sum(weights.to(tl.float32) * ranks.to(tl.float32)[None, :], 1)
        acc = tl.where(own == module, products, acc)
    return acc


@jit("tokens")
def _expand_tokens(
    y: tl.tensor, out: tl.tensor, parts: tl.tensor, b: tl.tensor, modules: tl.tensor,
    slots: tl.tensor, tokens: int, N: int, W: int, slot_stride: int,
    GATED: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, BN: tl.constexpr,
    BR: tl.constexpr, PDL: tl.constexpr,
) -> None:
    column, token = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1)
    n, r = tl.minimum(column, N - 1), tl.arange(0, BR)[None, :]
    let_next_start(PDL)
    slot = tl.load(slots + token)
    used = (r < RANK) & (slot >= 0)
    rows = b + slot.to(tl.int64) * slot_stride + n[:, None] * RANK + r
    weights, own = tl.load(rows, used, 0.0), _modules_of(modules, n)
    if GATED:
        up_weights, up_own = tl.load(rows + N * RANK, used, 0.0), _modules_of(modules, N + n)
    wait_for_inputs(PDL)
    low = parts + (tl.arange(0, PARTS)[:, None] * tokens + token) * W + r
    at = y + token * N * (1 + GATED) + column
    total = tl.load(at, column < N, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(at + N, column < N, 0.0).to(tl.float32)
    total += _token_product(low, used, weights, own, RANK)
    if GATED:
        total *= sigmoid(total) * (up + _token_product(low, used, up_weights, up_own, RANK))
    tl.store(out + token * N + column, total.to(out.dtype.element_ty), column < N)


@jit()
def _tile_product(
    low: tl.tensor, rows: tl.tensor, modules: tl.tensor, owners: tl.tensor, least: tl.tensor,
    most: tl.tensor, slot_stride: int, RANK: tl.constexpr, BR: tl.constexpr,
) -> tl.tensor:
    """What a tile gains. Each of its `rows` of B meets the `low` ranks of its own module."""
    own_module, first_module, end = modules
    acc = tl.zeros((owners.shape[0], rows.shape[0]), tl.float32)
    r = tl.arange(0, BR)
    for block in range(first_module * (RANK // BR), end * (RANK // BR)):
        start = block * BR
        summed = tl.sum(tl.load(low + start + r[None, None, :], owners[None, :, None] >= 0, 0.0), 0)
        ranks = summed.to(rows.dtype.element_ty)
        first = (start - own_module * RANK)[:, None]
        at = rows[:, None] + first + r[None, :] + least.to(tl.int64) * slot_stride
        for slot in range(least, most + 1):
            weights = tl.load(at, (first >= 0) & (first < RANK), 0.0)
            own = tl.where(owners[:, None] == slot, ranks, tl.zeros_like(ranks))
            acc = tl.dot(own, weights.T, acc, input_precision="ieee")
            at += slot_stride
    return acc


@jit("tokens")
def _expand_tiles(
    y: tl.tensor, out: tl.tensor, parts: tl.tensor, b: tl.tensor, modules: tl.tensor,
    slots: tl.tensor, tokens: int, N: int, W: int, slot_stride: int,
    GATED: tl.constexpr, PARTS: tl.constexpr, RANK: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:
    column, m = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * BM + tl.arange(0, BM)
    n = tl.minimum(column, N - 1)
    let_next_start(PDL)
    owners = tl.load(slots + m, m < tokens, -1)
    most = tl.max(owners)
    least = tl.min(tl.where(owners < 0, tl.maximum(most, 0), owners))
    rows, own = b + n * RANK, _modules_of(modules, n)
    if GATED:
        up_rows, up_own = rows + N * RANK, _modules_of(modules, N + n)
    if PDL:
        ROW_BYTES: tl.constexpr = RANK * b.dtype.element_ty.primitive_bitwidth // 8
        line = tl.arange(0, 1)[None, :]
        for slot in range(least, most + 1):
            offset = tl.cast(slot, tl.int64) * slot_stride
            prefetch((rows + offset)[:, None], line, ROW_BYTES)
            if GATED:
                prefetch((up_rows + offset)[:, None], line, ROW_BYTES)
    wait_for_inputs(PDL)
    low = parts + (tl.arange(0, PARTS)[:, None, None] * tokens + m[None, :, None]) * W
    row = m[:, None].to(tl.int64) * N
    inside = ((m < tokens) if GATED else (owners >= 0))[:, None] & (column < N)[None, :]
    at = y + row * (1 + GATED) + column[None, :]
    total = tl.load(at, inside, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(at + N, inside, 0.0).to(tl.float32)
    total += _tile_product(low, rows, own, owners, least, most, slot_stride, RANK, BR)
    if GATED:
        up += _tile_product(low, up_rows, up_own, owners, least, most, slot_stride, RANK, BR)
        total *= sigmoid(total) * up
    tl.store(out + row + column[None, :], total.to(out.dtype.element_ty), inside)


def _launch_expand(
    out: Tensor, y: Tensor, parts: Tensor, b: Tensor, modules: Tensor, slots: Tensor
) -> None:
    (tokens, outputs), rank, gated = out.shape, b.shape[2], out is not y
    sizes = tokens, outputs, parts.shape[2], b.stride(0)
    args = y, out, parts, b, modules, slots, *sizes, gated, len(parts), rank
    if tokens <= _FEW_TOKENS and not is_invariant():
        width = max(4096 // (ranks := power_of_two(rank)), 16)
        launch(_expand_tokens, (cdiv(outputs, width), tokens), *args, BN=width, BR=ranks)
    else:
        tile, width = _tiling(tokens)[0], 64 if gated else 128
        grid = cdiv(outputs, width), cdiv(tokens, tile)
        launch(_expand_tiles, grid, *args, BM=tile, BN=width, BR=RANK_UNIT)


@lora_expand.register_kernel("cuda")
def lora_expand_triton(y: Tensor, parts: Tensor, b: Tensor, modules: Tensor, slots: Tensor) -> None:
    _launch_expand(y, y, parts, b, modules, slots)


@lora_swiglu.register_kernel("cuda")
def lora_swiglu_triton(
    y: Tensor, parts: Tensor, b: Tensor, modules: Tensor, slots: Tensor
) -> Tensor:
    _launch_expand(out := y.new_empty((len(y), y.shape[1] // 2)), y, parts, b, modules, slots)
    return out
