"""What the attention kernels share: a running softmax over tiles of cached keys."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from tokenjet.kernels.launch import gl, gluon_jit, jit, power_of_two, prefetch, tl, wait_for_inputs
from tokenjet.kernels.quantize import FP8, to_fp8


@jit()
def start_softmax(
    sinks: tl.tensor, head: tl.tensor, counted: tl.tensor, BD: tl.constexpr
) -> tl.tensor:
    """The running output, maximum and sum. Logits are in base 2 throughout."""
    top, total = tl.full(head.shape, -1e30, tl.float32), tl.zeros(head.shape, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * 1.4426950408889634
        top, total = tl.where(counted, sink, top), tl.where(counted, 1.0, total)
    return tl.zeros((head.shape[0], BD), tl.float32), top, total


@jit()
def absorb(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, logits: tl.tensor, v: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """Fold one tile of unscaled logits, and its values, into the running softmax."""
    new_top = tl.maximum(top, tl.max(logits, 1) * scale)
    weights, decay = tl.exp2(logits * scale - new_top[:, None]), tl.exp2(top - new_top)
    total = total * decay + tl.sum(weights, 1)
    acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    return acc, new_top, total


@jit()
def dealt(
    keys: tl.tensor, stream: tl.tensor, RUN: tl.constexpr, STREAMS: tl.constexpr
) -> tl.tensor:
    """How many of a sequence's first `keys` go to this stream, with runs dealt to each in turn."""
    rest = keys % (RUN * STREAMS) - stream * RUN
    return keys // (RUN * STREAMS) * RUN + tl.minimum(tl.maximum(rest, 0), RUN)


@jit()
def fold(ours: tl.tensor, theirs: tl.tensor) -> tl.tensor:
    """Join two softmaxes. Left to itself, the compiler could fuse either product into the sum."""
    top = tl.maximum(ours[1], theirs[1])
    a, b = tl.exp2(ours[1] - top), tl.exp2(theirs[1] - top)
    acc = tl.fma(ours[0], a[:, None], theirs[0] * b[:, None])
    return acc, top, tl.fma(ours[2], a, theirs[2] * b)


@jit()
def _locate(
    cache: tl.tensor, table: tl.tensor, key: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
) -> tl.tensor:
    """Where each key is, as a column. Its value is PAGE · SIZE further on."""
    held = tl.minimum(key, end - 1).to(tl.uint32)  # what lies past the end may be NaN
    block = tl.load(table + held // PAGE).to(tl.int64)
    return cache + (block * (KV_HEADS * 2 * PAGE * SIZE) + held % PAGE * SIZE)[:, None]


@jit()
def prefetch_cached(
    cache: tl.tensor, table: tl.tensor, first: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
) -> None:
    """Start to pull one head's keys and values into L2, from `first` up to `end`."""
    BYTES: tl.constexpr = SIZE * cache.dtype.element_ty.primitive_bitwidth // 8
    for start in range(first, end, 64):
        at = _locate(cache, table, start + tl.arange(0, 64), end, KV_HEADS, SIZE, PAGE)
        prefetch(at, tl.arange(0, 2)[None, :], BYTES)
        prefetch(at + PAGE * SIZE, tl.arange(0, 2)[None, :], BYTES)


@jit()
def attend_cached(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, q: tl.tensor, position: tl.tensor,
    window: tl.tensor, cache: tl.tensor, table: tl.tensor, first: tl.tensor, end: tl.tensor,
    scale: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tensor:
    """Absorb one head's keys from `first` up to `end`. Queries with no `position` see all."""
    d = tl.arange(0, q.shape[1])[None, :]
    if cache.dtype.element_ty.is_fp8():
        q = q.to(tl.float16)  # the one type that FP8 widens to in a single instruction
    for start in range(first, end, BN):
        key = start + tl.arange(0, BN)
        at = _locate(cache, table, key, end, KV_HEADS, SIZE, PAGE)
        if q.shape[1] != SIZE:
            k, v = tl.load(at + d, d < SIZE, 0.0), tl.load(at + PAGE * SIZE + d, d < SIZE, 0.0)
        else:
            k, v = tl.load(at + d), tl.load(at + PAGE * SIZE + d)
        logits = tl.dot(q, k.to(q.dtype).T, input_precision="ieee")
        visible = (key < end)[None, :]
        if position is not None:
            age = position[:, None] - key[None, :]
            visible &= (age >= 0) & (age < window)
        logits = tl.where(visible, logits, float("-inf"))
        acc, top, total = absorb(acc, top, total, logits, v.to(q.dtype), scale)
    return acc, top, total


@jit()
def cut_keys(first: tl.tensor, end: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """One of `count` pieces of these keys. The last ones may be empty."""
    share = tl.cdiv(tl.cdiv(end - first, count), 64) * 64
    return first + index * share, tl.minimum(first + (index + 1) * share, end)


@jit()
def find_piece(
    piece: tl.tensor, pieces: tl.tensor, lengths: tl.tensor, prefix: tl.tensor, window: tl.tensor
) -> tl.tensor:
    """Its sequence; whether it is that one's first, its only, and no padding; and its keys."""
    sequence, index, count, shares = piece, piece * 0, 1, 0
    if pieces is not None:
        sequence, index = tl.load(pieces + 4 * piece), tl.load(pieces + 4 * piece + 1)
        count, shares = tl.load(pieces + 4 * piece + 2), tl.load(pieces + 4 * piece + 3)
    length = tl.load(lengths + sequence)
    shared = 0 if pieces is None else shares * tl.load(prefix)
    first = tl.where(window > 0, tl.maximum(length - window, 0), shared)
    first, end = cut_keys(first, length, index, tl.maximum(count, 1))
    return sequence, index == 0, count + shares == 1, (length > 0) & (count > 0), first, end


@jit()
def outlast_previous(PDL: tl.constexpr) -> None:
    """End no sooner than the kernel ahead, since the next waits for this one alone."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        wait_for_inputs(PDL)


@gluon_jit()
def widen_fp8(words: tl.tensor) -> tl.tensor:
    """Words of four FP8 values to twice as many words of two float16 ones."""
    pairs = gl.inline_asm_elementwise(
        """{
        .reg .b16 low, high;
        mov.b32 {low, high}, $2;
        cvt.rn.f16x2.e4m3x2 $0, low;
        cvt.rn.f16x2.e4m3x2 $1, high;
        }""", "=r,=r,r", [words], (gl.int32, gl.int32), True, 1,
    )
    return gl.reshape(gl.join(pairs[0], pairs[1]), (words.shape[0], 2 * words.shape[1]))


@jit()
def store_output(at: tl.tensor, values: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> None:
    if scale is not None:
        values = to_fp8(values, tl.load(scale))
    tl.store(at, values.to(at.dtype.element_ty), mask)


def kernel_terms(
    cache: Tensor, out: Tensor, scale: float, k_scale: float, v_scale: float
) -> dict[str, Any]:
    """The arguments that the kernels derive from the cache's shape and scales."""
    _, kv_heads, _, block_size, size = cache.shape
    if cache.dtype != FP8:
        k_scale = v_scale = 1.0
    return {
        "scale": k_scale * scale * math.log2(math.e),
        "v_scale": v_scale,
        "KV_HEADS": kv_heads,
        "GROUP": out.shape[1] // (size * kv_heads),
        "SIZE": size,
        "PAGE": block_size,
        "BD": max(power_of_two(size), 16),
    }
