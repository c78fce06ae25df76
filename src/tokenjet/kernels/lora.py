"""Low-rank adapters: each token adds `x · Aᵀ · Bᵀ`, with the matrices in its own slot.

`slots [tokens]` is -1 for a token with no adapter. It comes from an upload, so the kernels read
it, and fetch the matrices, while those ahead of them finish. Nothing is sorted: a program takes a
tile of tokens, and masks those of other slots.

A fused layer has a pair of matrices for each of its modules. `a [slots, modules · rank, inputs]`
has them one under another. `b [slots, outputs, rank]` has a row for each output, which belongs to
the module in `modules [outputs]`. The rank is a multiple of `RANK_UNIT`, padded with zeros.

Programs that start early crowd onto the few multiprocessors that the GEMM ahead has left free. So
each has little to do once its wait ends.
"""

from __future__ import annotations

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
_TILE = 64  # tokens, for more
_SPAN = 256  # the fewest inputs that a tile's program takes
_MOST_PARTS = 64
_PROGRAMS = 2048  # past so many, longer spans cost less than starting those that find no token
_REGISTERS = 64  # left to itself, ptxas saves a few by waiting for one load before the next


def _are_few(slots: Tensor) -> bool:
    return len(slots) <= _FEW_TOKENS and not is_invariant()


def _tokens_by_slot(slots: Tensor) -> list[tuple[int, Tensor]]:
    return [(slot, (slots == slot).nonzero()[:, 0]) for slot in set(slots.tolist()) - {-1}]


@custom_op("tokenjet::lora_shrink")
def lora_shrink(x: Tensor, a: Tensor, slots: Tensor) -> Tensor:
    """`x · Aᵀ`: `[tokens, modules · rank]`."""
    low = x.new_zeros((len(x), a.shape[1]))
    for slot, tokens in _tokens_by_slot(slots):
        low[tokens] = (x[tokens].float() @ a[slot].float().t()).to(x.dtype)
    return low


lora_shrink.register_fake(lambda x, a, slots: x.new_empty((x.shape[0], a.shape[1])))


@jit()
def _shrink_tokens(
    low: tl.tensor, x: tl.tensor, a: tl.tensor, slots: tl.tensor, K: int, x_stride: int,
    slot_stride: int, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    rank, token, k = tl.program_id(0), tl.program_id(1), tl.arange(0, BK)
    let_next_start(PDL)
    slot = tl.load(slots + token)
    end = tl.where(slot < 0, 0, K)
    a += slot.to(tl.int64) * slot_stride + rank * K
    weights = tl.load(a + k, k < end, 0.0)
    wait_for_inputs(PDL)
    x += token * x_stride
    total = tl.sum(weights.to(tl.float32) * tl.load(x + k, k < end, 0.0).to(tl.float32))
    for start in range(BK, end, BK):
        weights = tl.load(a + start + k, start + k < K, 0.0)
        inputs = tl.load(x + start + k, start + k < K, 0.0)
        total += tl.sum(weights.to(tl.float32) * inputs.to(tl.float32))
    tl.store(low + token * tl.num_programs(0) + rank, total.to(low.dtype.element_ty))


@jit("tokens")
def _shrink_tiles(
    parts: tl.tensor, x: tl.tensor, a: tl.tensor, slots: tl.tensor, tokens: int, K: int, W: int,
    span: int, x_stride: int, slot_stride: int, BM: tl.constexpr, BR: tl.constexpr,
    BK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # Neighbouring programs read the same tokens, which so stay in L2.
    m = tl.program_id(0) // tl.cdiv(W, BR) * BM + tl.arange(0, BM)[:, None]
    r = tl.program_id(0) % tl.cdiv(W, BR) * BR + tl.arange(0, BR)
    part, slot = tl.program_id(1), tl.program_id(2)
    let_next_start(PDL)
    own = tl.load(slots + m, m < tokens, -1) == slot
    # The first always stays to wait, or this kernel could end before the one ahead of it.
    if (tl.max(own.to(tl.int32)) == 0) & (tl.program_id(0) + part + slot > 0):
        return
    first = part * span
    end = tl.minimum(first + span, K)
    rows = a + slot.to(tl.int64) * slot_stride + tl.minimum(r, W - 1)[:, None] * K
    if PDL:
        size = (end - first) * (a.dtype.element_ty.primitive_bitwidth // 8)
        prefetch(rows + first, tl.arange(0, 8)[None, :], tl.minimum(size, 1024))
    wait_for_inputs(PDL)
    acc = tl.zeros((BM, BR), tl.float32)
    for start in range(first, end, BK):
        k = start + tl.arange(0, BK)[None, :]
        inputs = tl.load(x + m.to(tl.int64) * x_stride + k, own & (k < K), 0.0)
        acc = tl.dot(inputs, tl.load(rows + k, k < K, 0.0).T, acc, input_precision="ieee")
    tl.store(parts + (part * tokens + m) * W + r[None, :], acc, own & (r < W)[None, :])


@jit("count")
def _add_parts(
    low: tl.tensor, parts: tl.tensor, slots: tl.tensor, count: int, size: int, W: int,
    PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    i, part = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PARTS)[:, None]
    let_next_start(PDL)
    written = (tl.load(slots + i // W, i < size, -1) >= 0)[None, :] & (part < count)
    wait_for_inputs(PDL)
    total = tl.sum(tl.load(parts + part * size + i[None, :], written, 0.0), 0)
    tl.store(low + i, total.to(low.dtype.element_ty), i < size)


@lora_shrink.register_kernel("cuda")
def lora_shrink_triton(x: Tensor, a: Tensor, slots: Tensor) -> Tensor:
    tokens, (count, width, inputs) = len(x), a.shape
    low, strides = x.new_empty((tokens, width)), (x.stride(0), a.stride(0))
    if _are_few(slots):
        block = min(power_of_two(inputs), 16384)
        launch(
            _shrink_tokens, (width, tokens), low, x, a, slots, inputs, *strides, BK=block,
            num_warps=max(block // 1024, 4), maxnreg=_REGISTERS,
        )
        return low
    ranks = min(power_of_two(width), 64)
    tiles = cdiv(tokens, _TILE) * cdiv(width, ranks)
    most = 16 if is_invariant() else min(cdiv(_PROGRAMS, tiles * count), _MOST_PARTS)
    span = cdiv(inputs, most * _SPAN) * _SPAN
    parts = x.new_empty((cdiv(inputs, span), tokens, width), dtype=torch.float32)
    launch(
        _shrink_tiles, (tiles, len(parts), count), parts, x, a, slots, tokens, inputs, width, span,
        *strides, BM=_TILE, BR=ranks, BK=128 // x.element_size(), num_stages=4,
    )
    launch(
        _add_parts, (cdiv(low.numel(), 64),), low, parts, slots, len(parts), low.numel(), width,
        PARTS=_MOST_PARTS, BLOCK=64, maxnreg=_REGISTERS,
    )
    return low


@custom_op("tokenjet::lora_lookup")
def lora_lookup(
    token_ids: Tensor, rows: Tensor, last_tokens: Tensor, a: Tensor, slots: Tensor, scale: float
) -> Tensor:
    """`lora_shrink` of one-hot vectors times `scale`. A negative id is its row's last token."""
    ids = token_ids.where(token_ids >= 0, last_tokens[rows]).clamp(0, a.shape[2] - 1)
    return (a[slots, :, ids].float() * scale * (slots >= 0)[:, None]).to(a.dtype).contiguous()


lora_lookup.register_fake(lambda ids, rows, last, a, *_: a.new_empty((ids.shape[0], a.shape[1])))


@jit("last_stride", "V")
def _lookup(
    low: tl.tensor, token_ids: tl.tensor, rows: tl.tensor, last_tokens: tl.tensor, a: tl.tensor,
    slots: tl.tensor, scale: float, last_stride: int, V: int, W: int, slot_stride: int,
    BR: tl.constexpr,
) -> None:
    token, r = tl.program_id(0), tl.arange(0, BR)
    slot, token_id = tl.load(slots + token), tl.load(token_ids + token)
    last = tl.load(last_tokens + tl.load(rows + token) * last_stride, slot >= 0, 0)
    token_id = tl.minimum(tl.maximum(tl.where(token_id < 0, last, token_id), 0), V - 1)
    at = a + slot.to(tl.int64) * slot_stride + r * V + token_id
    values = tl.load(at, (r < W) & (slot >= 0), 0.0).to(tl.float32) * scale
    tl.store(low + token * W + r, values.to(low.dtype.element_ty), r < W)


@lora_lookup.register_kernel("cuda")
def lora_lookup_triton(
    token_ids: Tensor, rows: Tensor, last_tokens: Tensor, a: Tensor, slots: Tensor, scale: float
) -> Tensor:
    low = a.new_empty((len(token_ids), width := a.shape[1]))
    launch(
        _lookup, (len(low),), low, token_ids, rows, last_tokens, a, slots, scale,
        last_tokens.stride(0), a.shape[2], width, a.stride(0), BR=power_of_two(width), num_warps=1,
    )
    return low


@custom_op("tokenjet::lora_expand", mutates_args=("y",))
def lora_expand(y: Tensor, low: Tensor, b: Tensor, modules: Tensor, slots: Tensor) -> None:
    """Add `low · Bᵀ` to contiguous `y [tokens, outputs]`."""
    low = low.float().unflatten(1, (-1, b.shape[2]))
    owners, counts = modules.unique_consecutive(return_counts=True)
    for slot, tokens in _tokens_by_slot(slots):
        runs = zip(owners.tolist(), b[slot].float().split(counts.tolist()), strict=True)
        added = torch.cat([low[tokens, module] @ rows.t() for module, rows in runs], 1)
        y[tokens] = (y[tokens] + added).to(y.dtype)


@custom_op("tokenjet::lora_swiglu")
def lora_swiglu(y: Tensor, low: Tensor, b: Tensor, modules: Tensor, slots: Tensor) -> Tensor:
    """The SwiGLU of what `lora_expand` would make of `y`."""
    lora_expand.reference(total := y.to(torch.float32, copy=True), low, b, modules, slots)
    return swiglu.reference(total, None).to(y.dtype)


lora_swiglu.register_fake(lambda y, *_: y.new_empty((y.shape[0], y.shape[1] // 2)))


@jit("tokens")
def _expand_tokens(
    y: tl.tensor, out: tl.tensor, low: tl.tensor, b: tl.tensor, modules: tl.tensor,
    slots: tl.tensor, tokens: int, N: int, W: int, slot_stride: int, GATED: tl.constexpr,
    RANK: tl.constexpr, BN: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:
    column, token = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1)
    n, r = tl.minimum(column, N - 1)[:, None], tl.arange(0, BR)[None, :]
    let_next_start(PDL)
    slot = tl.load(slots + token)
    used = (r < RANK) & (slot >= 0)
    rows = b + slot.to(tl.int64) * slot_stride + n * RANK + r
    weights, own = tl.load(rows, used, 0.0), tl.load(modules + n) * RANK
    if GATED:
        up_weights, up_own = tl.load(rows + N * RANK, used, 0.0), tl.load(modules + N + n) * RANK
    wait_for_inputs(PDL)
    ranks = tl.load(low + token * W + own + r, used, 0.0)
    if GATED:
        up_ranks = tl.load(low + token * W + up_own + r, used, 0.0)
    at = y + token * N * (1 + GATED) + column
    total = tl.load(at, column < N, 0.0).to(tl.float32)
    if GATED:
        up = tl.load(at + N, column < N, 0.0).to(tl.float32)
        up += tl.sum(up_weights.to(tl.float32) * up_ranks.to(tl.float32), 1)
    total += tl.sum(weights.to(tl.float32) * ranks.to(tl.float32), 1)
    if GATED:
        total *= sigmoid(total) * up
    tl.store(out + token * N + column, total.to(out.dtype.element_ty), column < N)


@jit()
def _modules_of(modules: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The module of each output, the first among them, and how many there are from it on."""
    own = tl.load(modules + n)
    return own, tl.min(own), tl.max(own) + 1 - tl.min(own)


@jit()
def _add_block(
    acc: tl.tensor, low: tl.tensor, own: tl.tensor, rows: tl.tensor, modules: tl.tensor,
    block: tl.tensor, RANK: tl.constexpr, BR: tl.constexpr,
) -> tl.tensor:
    """A block of ranks, for the `own` tokens. Each of the `rows` of B meets only its module's."""
    own_module, first, count = modules
    module, r = block // (RANK // BR), block % (RANK // BR) * BR + tl.arange(0, BR)[None, :]
    ranks = tl.load(low + (first + module) * RANK + r, own & (module < count), 0.0)
    weights = tl.load(rows + r, own_module == first + module, 0.0)
    return tl.dot(ranks, weights.T, acc, input_precision="ieee")


@jit("tokens")
def _expand_tiles(
    y: tl.tensor, out: tl.tensor, low: tl.tensor, b: tl.tensor, modules: tl.tensor,
    slots: tl.tensor, tokens: int, N: int, W: int, slot_stride: int, GATED: tl.constexpr,
    RANK: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BR: tl.constexpr, PDL: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BN + tl.arange(0, BN)
    m, n = tl.program_id(1) * BM + tl.arange(0, BM)[:, None], tl.minimum(column, N - 1)[:, None]
    let_next_start(PDL)
    owners = tl.load(slots + m, m < tokens, -1)
    end = tl.max(owners) + 1
    least = tl.min(tl.where(owners < 0, end, owners))
    own = _modules_of(modules, n)
    spanned = own[2]
    if GATED:
        up_own = _modules_of(modules, N + n)
        spanned = tl.maximum(spanned, up_own[2])
    if PDL:
        ROW_BYTES: tl.constexpr = RANK * b.dtype.element_ty.primitive_bitwidth // 8
        half = tl.arange(0, BN * (1 + GATED))[:, None]
        fetched = tl.minimum(tl.program_id(0) * BN + half % BN, N - 1) + half // BN * N
        for slot in range(least, end):
            rows = b + tl.cast(slot, tl.int64) * slot_stride + fetched * RANK
            prefetch(rows, tl.arange(0, 1)[None, :], ROW_BYTES)
    wait_for_inputs(PDL)
    total, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    count = tl.maximum(end - least, 1)  # the pipeline divides by it even if there is nothing to do
    for i in range(spanned * (RANK // BR) * (end - least)):
        block, slot = i // count, least + i % count
        ranks, rows = low + m * W, b + slot.to(tl.int64) * slot_stride + n * RANK
        total = _add_block(total, ranks, owners == slot, rows, own, block, RANK, BR)
        if GATED:
            up = _add_block(up, ranks, owners == slot, rows + N * RANK, up_own, block, RANK, BR)
    row = m.to(tl.int64) * N
    inside = ((m < tokens) if GATED else (owners >= 0)) & (column < N)[None, :]
    at = y + row * (1 + GATED) + column[None, :]
    total += tl.load(at, inside, 0.0).to(tl.float32)
    if GATED:
        total *= sigmoid(total) * (up + tl.load(at + N, inside, 0.0).to(tl.float32))
    tl.store(out + row + column[None, :], total.to(out.dtype.element_ty), inside)


def _launch_expand(
    out: Tensor, y: Tensor, low: Tensor, b: Tensor, modules: Tensor, slots: Tensor
) -> None:
    (tokens, outputs), rank, gated = out.shape, b.shape[2], out is not y
    args = y, out, low, b, modules, slots, tokens, outputs, low.shape[1], b.stride(0), gated, rank
    if _are_few(slots):
        width = max(2048 // (ranks := power_of_two(rank)), 16)
        grid = cdiv(outputs, width), tokens
        launch(_expand_tokens, grid, *args, BN=width, BR=ranks, maxnreg=_REGISTERS)
    else:
        grid = cdiv(outputs, 64), cdiv(tokens, _TILE)
        launch(_expand_tiles, grid, *args, BM=_TILE, BN=64, BR=RANK_UNIT, num_stages=4)


@lora_expand.register_kernel("cuda")
def lora_expand_triton(y: Tensor, low: Tensor, b: Tensor, modules: Tensor, slots: Tensor) -> None:
    _launch_expand(y, y, low, b, modules, slots)


@lora_swiglu.register_kernel("cuda")
def lora_swiglu_triton(y: Tensor, low: Tensor, b: Tensor, modules: Tensor, slots: Tensor) -> Tensor:
    _launch_expand(out := y.new_empty((len(y), y.shape[1] // 2)), y, low, b, modules, slots)
    return out
