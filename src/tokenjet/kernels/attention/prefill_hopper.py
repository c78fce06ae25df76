"""Prefill attention on Hopper: one program an SM, whose three warp groups have a job each.

One copies queries, keys and values into shared memory, and widens them if the cache is FP8. The
other two multiply, each for half of a tile's rows, so that one's softmax runs during the other's
products. They fall into turns by themselves: barriers to enforce that measured no faster.

The output for a head above 256 outgrows a group's registers. Both then take the same rows, each
finds all their logits, and each multiplies half of the values' columns.

The products stay in 16 bits with an FP8 cache: rounding the queries too would add as much error
as the keys have.

With several `STREAMS`, keys are taken in the order that `invariant.py` describes, to the same bits.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tokenjet.kernels.attention.ring import fill, new_ring, release, wait
from tokenjet.kernels.attention.softmax import dealt, fold
from tokenjet.kernels.launch import (
    card,
    gl,
    gluon_jit,
    hopper,
    launch,
    let_next_start,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.quantize import to_fp8


def tile_rows(size: int) -> int:
    """Tokens times the query heads of one KV head."""
    return 128 if size <= 256 else 64


@gluon_jit()
def _next_tile(
    tiles: tl.tensor, num_tiles: tl.tensor, turn: tl.tensor, KV_HEADS: tl.constexpr
) -> tl.tensor:
    """This program's KV head and tile. Dealing them there and back evens out the programs' work."""
    programs, me = gl.num_programs(0), gl.program_id(0)
    item = turn * programs + gl.where(turn % 2 == 0, me, programs - 1 - me)
    tile, listed = tiles + item // KV_HEADS * 4, item < num_tiles * KV_HEADS
    first, count = gl.load(tile, listed, 0), gl.load(tile + 1, listed, 0)
    return item % KV_HEADS, first, count, gl.load(tile + 2, listed, 0), gl.load(tile + 3, listed, 0)


@gluon_jit()
def _oldest_key(count: tl.tensor, length: tl.tensor, window: tl.tensor) -> tl.tensor:
    return 0 if window is None else gl.maximum(length - count + 1 - window, 0)


@gluon_jit()
def _next_keys(
    start: tl.tensor, length: tl.tensor, BN: tl.constexpr, RUN: tl.constexpr, STREAMS: tl.constexpr
) -> tl.tensor:
    """The keys after those from `start`: the rest of their stream, and then the next stream."""
    following = start + BN
    if STREAMS > 1:
        following += gl.where(following % RUN == 0, (STREAMS - 1) * RUN, 0)
        following = gl.where(following < length, following, (start // RUN % STREAMS + 1) * RUN)
    return following


@gluon_jit()
def _clamp(key: tl.tensor, oldest: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Keys that no query sees may be NaN, so a seen one stands in for them."""
    return gl.minimum(gl.maximum(key, oldest), length - 1).to(gl.uint32)


@gluon_jit()
def _load_words(at: tl.tensor, word: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """FP8 values in fours. Carried through a loop as bytes, each would take a register."""
    return gl.load(at.to(gl.pointer_type(gl.int32)) + word, word < SIZE // 4, 0)


@gluon_jit()
def _query_offset(
    lane: tl.tensor, count: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    return gl.minimum(lane // GROUP, count - 1) * ((GROUP + 2) * KV_HEADS) + lane % GROUP


@gluon_jit()
def _copy(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor, num_tiles: tl.tensor,
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, table_stride: tl.tensor, window: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    RUN: tl.constexpr, STREAMS: tl.constexpr, PDL: tl.constexpr,
) -> None:
    BN: tl.constexpr = keys[0].shape[1]
    BD: tl.constexpr = keys[0].shape[2]
    BV: tl.constexpr = values[0][0].shape[2]
    WIDEN: tl.constexpr = cache.dtype.element_ty.is_fp8()
    ROW: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    # Widened, a thread's 16 values are two stores, which meet no bank twice in this layout.
    KV: tl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]) if WIDEN else ROW
    key = gl.arange(0, BN, gl.SliceLayout(1, KV))
    d = gl.arange(0, BD // 4 if WIDEN else BD, gl.SliceLayout(0, KV))[None, :]
    dv = gl.arange(0, BV // 4 if WIDEN else BV, gl.SliceLayout(0, KV))[None, :]
    turn, step = 0, 0
    kv_head, first, count, length, row = _next_tile(tiles, num_tiles, turn, KV_HEADS)
    while count > 0:
        table, head = tables + row * table_stride, cache + kv_head * (2 * PAGE * SIZE)
        oldest = _oldest_key(count, length, window)
        start = oldest // BN * BN
        blocks = gl.load(table + _clamp(start + key, oldest, length) // PAGE)
        lane = gl.arange(0, 64, gl.SliceLayout(1, ROW))[:, None]
        column = gl.arange(0, BD, gl.SliceLayout(0, ROW))[None, :]
        q = qkv + (first.to(gl.int64) * (GROUP + 2) * KV_HEADS + kv_head * GROUP) * SIZE + column
        low = q + _query_offset(lane, count, KV_HEADS, GROUP) * SIZE
        high = q + _query_offset(lane + 64, count, KV_HEADS, GROUP) * SIZE
        wait_for_inputs(PDL)
        let_next_start(PDL)
        if WIDEN and BV < BD:
            fill(queries[0], turn, gl.load(low, column < SIZE, 0.0).to(gl.float16), None)
        elif WIDEN:
            q_low, q_high = gl.load(low, column < SIZE, 0.0), gl.load(high, column < SIZE, 0.0)
            fill(queries[0], turn, q_low.to(gl.float16), None)
            fill(queries[1], turn, q_high.to(gl.float16), None)
        else:
            fill(queries[0], turn, low, column < SIZE)
            if BV == BD:
                fill(queries[1], turn, high, column < SIZE)
        for _ in range(oldest // BN * BN, length, BN):
            at = head + blocks.to(gl.int64) * (KV_HEADS * 2 * PAGE * SIZE)
            at = (at + _clamp(start + key, oldest, length) % PAGE * SIZE)[:, None]
            start = _next_keys(start, length, BN, RUN, STREAMS)
            blocks = gl.load(table + _clamp(start + key, oldest, length) // PAGE)
            if WIDEN and BD > 128:  # the other warp groups leave too few registers for both
                fill(keys, step, _load_words(at, d, SIZE), None)
                for part in gl.static_range(BD // BV):
                    words = _load_words(at + (PAGE * SIZE + part * BV), dv, SIZE - part * BV)
                    fill(values[part], step, words, None)
            elif WIDEN:
                k, v = _load_words(at, d, SIZE), _load_words(at + PAGE * SIZE, d, SIZE)
                fill(keys, step, k, None)
                fill(values[0], step, v, None)
            else:
                fill(keys, step, at + d, d < SIZE)
                for part in gl.static_range(BD // BV):
                    source = at + (PAGE * SIZE + part * BV) + dv
                    fill(values[part], step, source, dv < SIZE - part * BV)
            step += 1
        turn += 1
        kv_head, first, count, length, row = _next_tile(tiles, num_tiles, turn, KV_HEADS)
    wait_for_inputs(PDL)  # even with no tile: the next kernel waits for this one alone


@gluon_jit()
def _start_logits(q: tl.tensor, keys: tl.tensor, step: tl.tensor, MMA: tl.constexpr) -> tl.tensor:
    k = keys[0].index(step % keys[0].shape[0]).permute((1, 0))
    BN: tl.constexpr = k.shape[1]
    blank = gl.zeros((64, BN), gl.float32, MMA)
    return hopper.warpgroup_mma(q, k, blank, use_acc=False, is_async=True)


@gluon_jit()
def _pack(weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    """In pairs of the values' type. Carried through a loop singly, each would take a register."""
    FP16: tl.constexpr = values[0].dtype == gl.float16
    CVT: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if FP16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    low, high = gl.split(gl.reshape(weights, (64, weights.shape[1] // 2, 2)))
    return gl.inline_asm_elementwise(CVT, "=r,r,r", [low, high], gl.int32, True, 1)


@gluon_jit()
def _operand(pairs: tl.tensor, acc: tl.tensor, values: tl.tensor) -> tl.tensor:
    p = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    p = gl.reshape(p, (64, pairs.shape[1] * 2))
    p = gl.convert_layout(p, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    return p.to(values[0].dtype, bitcast=True)


@gluon_jit()
def _start_output(p: tl.tensor, values: tl.tensor, step: tl.tensor, acc: tl.tensor) -> tl.tensor:
    return hopper.warpgroup_mma(p, values[0].index(step % values[0].shape[0]), acc, is_async=True)


@gluon_jit()
def _softmax(
    logits: tl.tensor, top: tl.tensor, total: tl.tensor, age: tl.tensor, window: tl.tensor,
    scale: tl.tensor, MASKED: tl.constexpr,
) -> tl.tensor:
    """`age` is how far each query stands past the first of these keys."""
    if MASKED:
        key = gl.arange(0, logits.shape[1], gl.SliceLayout(0, logits.type.layout))
        # Two bits of a key depend on the thread. The rest become constants in the comparisons.
        age, key = age[:, None] - (key & 6)[None, :], (key & ~6)[None, :]
        seen = key <= age
        if window is not None:
            seen &= key > age - window
        logits = gl.where(seen, logits, float("-inf"))
    new_top = gl.maximum(top, gl.max(logits, 1) * scale)
    weights, decay = gl.exp2(logits * scale - new_top[:, None]), gl.exp2(top - new_top)
    return weights, decay, new_top, total * decay + gl.sum(weights, 1)


@gluon_jit()
def _begin(
    acc: tl.tensor, top: tl.tensor, total: tl.tensor, step: tl.tensor, q: tl.tensor,
    keys: tl.tensor, values: tl.tensor, age: tl.tensor, window: tl.tensor, scale: tl.tensor,
) -> tl.tensor:
    """The state for `_absorb`, from the first tile's softmax."""
    LOGITS: tl.constexpr = age.type.layout.parent
    wait(keys[1], step)
    pending = _start_logits(q, keys, step, LOGITS)
    wait(values[1], step)
    logits = hopper.warpgroup_mma_wait(0, (pending,))
    release(keys, step)
    weights, _, top, total = _softmax(logits, top, total, age, window, scale, True)
    return acc, _pack(weights, values), top, total, step


@gluon_jit()
def _absorb(
    state: tl.tensor, q: tl.tensor, keys: tl.tensor, values: tl.tensor, position: tl.tensor,
    begin: tl.tensor, end: tl.tensor, window: tl.tensor, scale: tl.tensor, MASKED: tl.constexpr,
    RUN: tl.constexpr, STREAMS: tl.constexpr,
) -> tl.tensor:
    """Each tile's softmax runs while the tile before it multiplies its values."""
    LOGITS: tl.constexpr = position.type.layout.parent
    acc, weights, top, total, step = state
    for start in range(begin, end, keys[0].shape[1]):
        p = _operand(weights, acc, values)
        wait(keys[1], step + 1)
        pending = _start_logits(q, keys, step + 1, LOGITS)
        output = _start_output(p, values, step, acc)
        logits = hopper.warpgroup_mma_wait(1, (pending,))
        release(keys, step + 1)
        age = position - (start + start // RUN * (RUN * (STREAMS - 1)))
        odds, decay, top, total = _softmax(logits, top, total, age, window, scale, MASKED)
        # A wait is a loop, which ptxas does not move code across. So this one keeps the softmax
        # ahead of the wait for the product.
        wait(values[1], step + 1)
        acc, p = hopper.warpgroup_mma_wait(0, (output, p))
        release(values, step)
        acc *= gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout))[:, None]
        weights, step = _pack(odds, values), step + 1
    return acc, weights, top, total, step


@gluon_jit()
def _multiply(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tiles: tl.tensor, num_tiles: tl.tensor,
    out: tl.tensor, sinks: tl.tensor, out_scale: tl.tensor, window: tl.tensor, scale: tl.tensor,
    v_scale: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    HALF: tl.constexpr, HOLD_QUERIES: tl.constexpr, RUN: tl.constexpr, STREAMS: tl.constexpr,
) -> None:
    BN: tl.constexpr = keys[0].shape[1]
    BD: tl.constexpr = values[0].shape[2]
    FIRST_ROW: tl.constexpr = HALF * 64 if BD >= SIZE else 0
    FIRST_COLUMN: tl.constexpr = 0 if BD >= SIZE else HALF * BD
    LOGITS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BN, 16])
    OUTPUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BD, 16])
    STORED: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    lane = FIRST_ROW + gl.arange(0, 64, gl.SliceLayout(1, LOGITS))
    turn, step = 0, 0
    kv_head, first, count, length, _ = _next_tile(tiles, num_tiles, turn, KV_HEADS)
    while count > 0:
        following = _next_tile(tiles, num_tiles, turn + 1, KV_HEADS)
        position = length - count + lane // GROUP
        total = gl.zeros((64,), gl.float32, gl.SliceLayout(1, LOGITS))
        top = total - 1e30
        if sinks is not None:
            top = gl.load(sinks + kv_head * GROUP + lane % GROUP).to(gl.float32) * 1.44269504
            total += 1.0
        wait(queries[1], turn)
        q = queries[0].index(turn % queries[0].shape[0])
        if HOLD_QUERIES:
            q = q.load(gl.DotOperandLayout(0, LOGITS, 2))
            release(queries, turn)
        rows = gl.zeros((64,), gl.float32, gl.SliceLayout(1, OUTPUT))
        folded = gl.zeros((64, BD), gl.float32, OUTPUT), rows - 1e30, rows
        streams = 1 if STREAMS == 1 else gl.minimum(gl.cdiv(length, RUN), STREAMS)
        for stream in range(streams):
            # Only keys on the diagonal need a mask, or all if the window's edge is in sight.
            begin, edge = _oldest_key(count, length, window) // BN * BN, length - count + 1
            end, shifted = length, position - stream * RUN
            if STREAMS > 1:  # count in this stream's keys
                edge, end = dealt(edge, stream, RUN, STREAMS), dealt(end, stream, RUN, STREAMS)
            edge = gl.maximum(edge // BN * BN, begin + BN)
            if window is not None:
                edge = gl.where(length - window > begin + BN, begin + BN, edge)
            acc = gl.zeros((64, BD), gl.float32, OUTPUT)
            state = _begin(acc, top, total, step, q, keys, values, shifted - begin, window, scale)
            state = _absorb(
                state, q, keys, values, shifted, begin + BN, edge, window, scale, False, RUN,
                STREAMS,
            )
            acc, weights, own_top, own_total, step = _absorb(
                state, q, keys, values, shifted, edge, end, window, scale, True, RUN, STREAMS
            )
            if not HOLD_QUERIES:
                if stream == streams - 1:
                    release(queries, turn)
            p = _operand(weights, acc, values)
            acc, p = hopper.warpgroup_mma_wait(0, (_start_output(p, values, step, acc), p))
            release(values, step)
            own_top = gl.convert_layout(own_top, gl.SliceLayout(1, OUTPUT))
            own = acc, own_top, gl.convert_layout(own_total, gl.SliceLayout(1, OUTPUT))
            folded, step = own if STREAMS == 1 else fold(folded, own), step + 1

        output = folded[0] * (v_scale / folded[2])[:, None]
        if out_scale is not None:
            output = to_fp8(output, gl.load(out_scale))
        row = FIRST_ROW + gl.arange(0, 64, gl.SliceLayout(1, STORED))[:, None]
        d = FIRST_COLUMN + gl.arange(0, BD, gl.SliceLayout(0, STORED))[None, :]
        token = (first + row // GROUP).to(gl.int64)
        at = out + (token * GROUP * KV_HEADS + kv_head * GROUP + row % GROUP) * SIZE + d
        result = gl.convert_layout(output.to(out.dtype.element_ty), STORED)
        gl.store(at, result, (row // GROUP < count) & (d < SIZE))
        turn += 1
        kv_head, first, count, length, _ = following


@gluon_jit("window", "table_stride", "num_tiles")
def _prefill_hopper(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    sinks: tl.tensor, out_scale: tl.tensor, window: int | None, table_stride: int, num_tiles: int,
    scale: float, v_scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, BD: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
    REGISTERS: tl.constexpr, HOLD_QUERIES: tl.constexpr, RUN: tl.constexpr, STREAMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # float16 is the one type that FP8 widens to in a single instruction.
    dtype: tl.constexpr = gl.float16 if cache.dtype.element_ty.is_fp8() else qkv.dtype.element_ty
    Q_STAGES: tl.constexpr = 2 if BD <= 128 else 1
    if BD <= 256:  # a ring for each warp group, or one for both
        queries = new_ring(dtype, Q_STAGES, 64, BD, 1), new_ring(dtype, Q_STAGES, 64, BD, 1)
        values = (new_ring(dtype, STAGES, BN, BD, 2),) * 2
    else:
        queries = (new_ring(dtype, Q_STAGES, 64, BD, 2),) * 2
        values = new_ring(dtype, STAGES, BN, 256, 1), new_ring(dtype, STAGES, BN, 256, 1)
    keys = new_ring(dtype, STAGES, BN, BD, 2)
    gl.warp_specialize([
        (_multiply, (queries[0], keys, values[0], tiles, num_tiles, out, sinks, out_scale, window,
                     scale, v_scale, KV_HEADS, GROUP, SIZE, gl.constexpr(0), HOLD_QUERIES, RUN,
                     STREAMS)),
        (_multiply, (queries[1], keys, values[1], tiles, num_tiles, out, sinks, out_scale, window,
                     scale, v_scale, KV_HEADS, GROUP, SIZE, gl.constexpr(1), HOLD_QUERIES, RUN,
                     STREAMS)),
        (_copy, (queries, keys, values, tiles, num_tiles, qkv, cache, tables, table_stride, window,
                 KV_HEADS, GROUP, SIZE, PAGE, RUN, STREAMS, PDL)),
    ], [4, 4], [REGISTERS, 504 - 2 * REGISTERS])


def suits(qkv: Tensor, group: int, size: int) -> bool:
    fits = group <= tile_rows(size) and 32 < size <= 512 and size % 16 == 0
    return fits and qkv.element_size() == 2 and card(qkv).capability == 90


def run(
    qkv: Tensor, cache: Tensor, tables: Tensor, tiles: Tensor, out: Tensor, sinks: Tensor | None,
    out_scale: Tensor | None, window: int | None, table_stride: int, **terms: Any,
) -> None:
    widen, wide = cache.element_size() == 1, terms["BD"] > 128
    short, streams = window is not None and window <= 256, "STREAMS" in terms
    # A multiplying thread has these registers, and a copying one what is left of 504.
    registers = 232 if not widen else 216 if wide else 208 if streams else 200
    keys = 32 if terms["BD"] > 256 else 64 if wide or short else 128
    launch(
        _prefill_hopper, (min(len(tiles) * terms["KV_HEADS"], card(qkv).multiprocessors),), qkv,
        cache, tables, tiles, out, sinks, out_scale, window, table_stride, len(tiles),
        **{"BN": keys, "RUN": keys, "STREAMS": 1} | terms,
        STAGES=4 if (short or streams) and not wide else 2,
        REGISTERS=registers, HOLD_QUERIES=not (widen or wide or streams),
    )
