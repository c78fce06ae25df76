"""What decode and prefill attention share: the reference, and the loop over cached keys.

Both ops read queries from `qkv` and the cache as `rope_cache` left them. Sequence i has
`lengths[i]` tokens, this step's included, and its blocks are `tables[rows[i]]`. A `window` above
0 limits a query to that many keys, its own included. `sinks [heads]` are logits that join the
softmax's denominator only. With `out_scale`, `out` is FP8.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels.launch import jit, power_of_two, prefetch, tl
from tokenjet.kernels.quantize import FP8, emit, to_fp8


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None) -> Tensor:
    """Attention of `q [..., heads, n, size]` over `k`, `v [..., kv_heads, keys, size]`."""
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    k, v = (t.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for t in (k, v))
    logits = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -math.inf)
    extra = sinks.to(q.dtype)[:, None, None].expand(*logits.shape[:-1], 1)
    return torch.cat((logits, extra), -1).softmax(-1)[..., :-1] @ v


def reference(
    qkv: Tensor, cache: Tensor, table: Tensor, length: int, out: Tensor, sinks: Tensor | None,
    out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
) -> None:
    """Attend from the last `len(qkv)` tokens of one sequence."""
    block_size, size = cache.shape[3:]
    count = len(qkv)
    first = max(length - count + 1 - window, 0) if window else 0
    blocks = cache[table[first // block_size : -(-length // block_size)]].float()
    kv = blocks.permute(2, 1, 0, 3, 4).flatten(2, 3).narrow(2, first % block_size, length - first)
    k, v = (kv[0] * k_scale, kv[1] * v_scale) if cache.dtype == FP8 else kv
    q = qkv[:, : out.shape[1]].unflatten(1, (-1, size)).transpose(0, 1).float()
    keys = torch.arange(first, length, device=qkv.device)
    for start in range(0, count, 512):  # bounds the memory that the logits take
        behind = keys[-count:][start : start + 512, None] - keys
        visible = (behind >= 0) & (behind < (window or length))
        y = attend(q[None, :, start : start + 512], k[None], v[None], visible, sinks)
        out[start : start + 512] = emit(y[0].transpose(0, 1).flatten(1), out_scale, out.dtype)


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
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, q: tl.tensor, oldest: tl.tensor,
    cache: tl.tensor, table: tl.tensor, first: tl.tensor, end: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr,
) -> tl.tensor:
    """Absorb one head's keys from `first` up to `end`. A query sees none before its `oldest`."""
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
        if oldest is not None:
            visible &= key[None, :] >= oldest[:, None]
        logits = tl.where(visible, logits, float("-inf"))
        acc, top, total = absorb(acc, top, total, logits, v.to(q.dtype), scale)
    return acc, top, total


@jit()
def store_output(at: tl.tensor, values: tl.tensor, mask: tl.tensor, scale: tl.tensor) -> None:
    if scale is not None:
        values = to_fp8(values, tl.load(scale))
    tl.store(at, values.to(at.dtype.element_ty), mask)


def kernel_terms(cache: Tensor, out: Tensor, k_scale: float, v_scale: float) -> dict[str, Any]:
    """The arguments that both kernels derive from the cache's shape and scales."""
    _, kv_heads, _, block_size, size = cache.shape
    if cache.dtype != FP8:
        k_scale = v_scale = 1.0
    return {
        "scale": k_scale * size**-0.5 * math.log2(math.e),
        "v_scale": v_scale,
        "KV_HEADS": kv_heads,
        "GROUP": out.shape[1] // (size * kv_heads),
        "SIZE": size,
        "PAGE": block_size,
        "BD": max(power_of_two(size), 16),
    }
