"""Decode attention over an FP8 cache, with each byte widened by the thread that multiplies it.

Tensor cores take pairs of 16-bit numbers, and no instruction transposes bytes on their way from
shared memory, so the Triton kernel fetches values a byte at a time. Here a thread reads 16 at once
and the head's dimensions are permuted to suit, which changes no sum over them. Keys are the rows of
both products, so the few query heads waste little of a tile. A program is one warp.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tokenjet.kernels.attention.softmax import find_piece, outlast_previous, store_output, widen_fp8
from tokenjet.kernels.attention.splits import UNEVEN
from tokenjet.kernels.launch import (
    ampere,
    gl,
    gluon_jit,
    launch,
    let_next_start,
    power_of_two,
    prefetch,
    tl,
    wait_for_inputs,
)

SIZE = 128  # of a head: eight threads' 16 bytes


@gluon_jit()
def _locate(
    cache: tl.tensor, table: tl.tensor, key: tl.tensor, end: tl.tensor, KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    """Where each key's 32 words are. What lies past the end may be NaN."""
    held = gl.maximum(gl.minimum(key, end - 1), 0).to(gl.uint32)
    block = gl.load(table + held // PAGE).to(gl.int64)
    return cache + (block * (KV_HEADS * 2 * PAGE * 32) + held % PAGE * 32)[:, None]


@gluon_jit()
def _fetch(
    keys: tl.tensor, values: tl.tensor, at: tl.tensor, wanted: tl.tensor, PAGE: tl.constexpr
) -> None:
    if wanted:
        word = at + gl.arange(0, 32, gl.SliceLayout(0, at.type.layout))[None, :]
        ampere.async_copy.async_copy_global_to_shared(keys, word)
        ampere.async_copy.async_copy_global_to_shared(values, word + PAGE * 32)
    ampere.async_copy.commit_group()


@gluon_jit()
def _halves(pairs: tl.tensor) -> tl.tensor:
    return gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).to(gl.float16, bitcast=True)


@gluon_jit()
def _key_operand(keys: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    """Column 64 c + 8 p + 2 t + e is dimension 64 c + 16 t + 2 p + e."""
    BN: tl.constexpr = keys.shape[0]
    k = _halves(widen_fp8(keys.load(gl.BlockedLayout([1, 4], [8, 4], [1, 1], [1, 0]))))
    k = gl.reshape(gl.permute(gl.reshape(k, (BN, 2, 4, 8, 2)), (0, 1, 3, 2, 4)), (BN, 128))
    return gl.convert_layout(k, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon_jit()
def _value_operand(values: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    """Transposed. Row 8 b + g is dimension 16 g + b."""
    BN: tl.constexpr = values.shape[0]
    WORDS: tl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [1, 0], [8, 0], [16, 0]], [[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]], [],
        [], [BN, 32],
    )
    even, odd = gl.split(gl.permute(gl.reshape(values.load(WORDS), (BN // 2, 2, 32)), (0, 2, 1)))
    low, high = gl.inline_asm_elementwise(
        "prmt.b32 $0, $2, $3, 0x5140;\nprmt.b32 $1, $2, $3, 0x7362;", "=&r,=r,r,r", [even, odd],
        (gl.int32, gl.int32), True, 1,
    )
    v = _halves(widen_fp8(gl.reshape(gl.join(low, high), (BN // 2, 64))))
    v = gl.reshape(gl.permute(gl.reshape(v, (BN // 2, 8, 16, 2)), (2, 1, 0, 3)), (128, BN))
    return gl.convert_layout(v, gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)


@gluon_jit("window", "table_stride", "ahead", "beside")
def _decode_fp8(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    pieces: tl.tensor, prefix: tl.tensor, out: tl.tensor, sinks: tl.tensor, out_scale: tl.tensor,
    parts: tl.tensor, part_logs: tl.tensor, window: int, table_stride: int, ahead: int,
    beside: int, scale: float, v_scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, PAGE: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:
    BN: tl.constexpr = 32
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8])
    RIGHT: tl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    COPY: tl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [1, 1], [1, 0])
    kv_head, piece = gl.program_id(0), gl.program_id(1)
    let_next_start(PDL)
    sequence, leads, alone, live, first, end = find_piece(piece, pieces, lengths, prefix, window)
    table = tables + gl.load(rows + sequence) * table_stride
    words = cache.to(gl.pointer_type(gl.int32)) + kv_head * (2 * PAGE * 32)
    key = first + gl.arange(0, BN, gl.SliceLayout(1, COPY))
    member = gl.arange(0, BG, gl.SliceLayout(0, MMA))
    head = kv_head * GROUP + gl.minimum(member, GROUP - 1)
    total = gl.zeros((BG,), gl.float32, gl.SliceLayout(0, MMA))
    top = total - 1e30
    if sinks is not None:
        top = gl.where(leads, gl.load(sinks + head).to(gl.float32) * 1.44269504, top)
        total += gl.where(leads, 1.0, 0.0)
    if beside == 0:
        if PDL:
            LINES: tl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [1, 1], [1, 0])
            line = gl.arange(0, 2, gl.SliceLayout(0, LINES))[None, :]
            for early in range(first, gl.where(live, gl.minimum(first + ahead, end), 0), 64):
                each = early + gl.arange(0, 64, gl.SliceLayout(1, LINES))
                place = _locate(words, table, each, end, KV_HEADS, PAGE)
                prefetch(place, line, 128)
                prefetch(place + PAGE * 32, line, 128)
    if live:
        keys = gl.allocate_shared_memory(
            gl.int32, [STAGES, BN, 32], gl.SwizzledSharedLayout(16, 1, 2, [1, 0])
        )
        values = gl.allocate_shared_memory(
            gl.int32, [STAGES, BN, 32], gl.SwizzledSharedLayout(4, 1, 8, [1, 0])
        )
        places: tl.tensor = ()
        for stage in gl.static_range(STAGES):
            places += (_locate(words, table, key + stage * BN, end, KV_HEADS, PAGE),)
        column = gl.arange(0, 128, gl.SliceLayout(1, RIGHT))[:, None]
        d = (column & 65) + column // 8 % 8 * 2 + column // 2 % 4 * 16
        query = gl.minimum(gl.arange(0, BG, gl.SliceLayout(0, RIGHT)), GROUP - 1)[None, :]
        q_at = qkv + (sequence * (GROUP + 2) * KV_HEADS + kv_head * GROUP + query) * 128 + d
        if beside == 0:
            wait_for_inputs(PDL)
        q = gl.load(q_at).to(gl.float16)
        for stage in gl.static_range(STAGES - 1):
            wanted = first + stage * BN < end
            _fetch(keys.index(stage), values.index(stage), places[stage], wanted, PAGE)

        acc, at, slot = gl.zeros((128, BG), gl.float32, MMA), places[STAGES - 1], 0
        for start in range(0, end - first, BN):
            free, wanted = (slot + STAGES - 1) % STAGES, first + start + (STAGES - 1) * BN < end
            _fetch(keys.index(free), values.index(free), at, wanted, PAGE)
            at = _locate(words, table, key + start + STAGES * BN, end, KV_HEADS, PAGE)
            ampere.async_copy.wait_group(STAGES - 1)
            blank = gl.zeros((BN, BG), gl.float32, MMA)
            logits = ampere.mma_v2(_key_operand(keys.index(slot), MMA), q, blank)
            seen = gl.arange(0, BN, gl.SliceLayout(1, MMA))[:, None] < end - first - start
            logits = gl.where(seen, logits * scale, float("-inf"))
            new_top = gl.maximum(top, gl.max(logits, 0))
            weights, decay = gl.exp2(logits - new_top[None, :]), gl.exp2(top - new_top)
            top, total = new_top, total * decay + gl.sum(weights, 0)
            weights = gl.convert_layout(weights.to(gl.float16), RIGHT)
            v = _value_operand(values.index(slot), MMA)
            acc, slot = ampere.mma_v2(v, weights, acc * decay[None, :]), (slot + 1) % STAGES

        total = gl.maximum(total, 1e-30)  # of an empty piece, whose `top` gives it no weight
        result = gl.permute(gl.reshape(acc * (v_scale / total)[None, :], (16, 8, BG)), (2, 1, 0))
        result = gl.convert_layout(gl.reshape(result, (BG, 128)), COPY)
        row = gl.arange(0, BG, gl.SliceLayout(1, COPY))[:, None]
        cell = (kv_head * GROUP + row) * 128 + gl.arange(0, 128, gl.SliceLayout(0, COPY))[None, :]
        if pieces is None or alone:
            to = out + sequence * (GROUP * KV_HEADS * 128) + cell
            store_output(to, result, row < GROUP, out_scale)
        else:
            gl.store(parts + piece * (GROUP * KV_HEADS * 128) + cell, result, row < GROUP)
            logs = part_logs + piece * (GROUP * KV_HEADS) + head
            gl.store(logs, top + gl.log2(total), member < GROUP)
    outlast_previous(PDL)


def suits(cache: Tensor, group: int, count: int) -> bool:
    return cache.element_size() == 1 and cache.shape[4] == SIZE and group <= 16 and count > 1


def run(grid: tuple[int, int], count: int, *args: Any, **terms: Any) -> None:
    queries, stages = max(power_of_two(terms["GROUP"]), 8), 2 if count < UNEVEN else 4
    launch(_decode_fp8, grid, *args, **terms, BG=queries, STAGES=stages, num_warps=1)
