"""Latent attention on Hopper: 64 queries a program, whose three warp groups have a job each.

The output of 64 queries fills the registers of two warp groups, so each has half of its columns.
The leader also computes the softmax, and hands its weights to the follower. The third group copies
the latents, which are both keys and values, and widens them if the cache is FP8.
"""

from __future__ import annotations

from torch import Tensor

from tokenjet.kernels.attention.ring import fill, new_ring, release, wait
from tokenjet.kernels.latent.cache import load_turned
from tokenjet.kernels.latent.work import find_work, own_lengths
from tokenjet.kernels.launch import (
    card,
    gl,
    gluon_jit,
    hopper,
    let_next_start,
    tl,
    wait_for_inputs,
)

QUERIES = 64


def suits(q: Tensor, rank: int, rope: int) -> bool:
    fits = rank in (128, 256, 512) and rope == 64
    return fits and q.element_size() == 2 and card(q).capability == 90


@gluon_jit()
def _copy(
    keys: tl.tensor, work: tl.tensor, cache: tl.tensor, table: tl.tensor, PAGE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = keys[0][0].shape[2]
    WIDEN: tl.constexpr = cache.dtype.element_ty.is_fp8()
    PACKED: tl.constexpr = 4 if WIDEN else 1  # a byte alone would take a register
    LAYOUT: tl.constexpr = (
        gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]) if WIDEN
        else gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    )
    first, end = work[4], work[5]
    key = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    d = gl.arange(0, HALF // PACKED, gl.SliceLayout(0, LAYOUT))[None, :]
    r = gl.arange(0, 64 // PACKED, gl.SliceLayout(0, LAYOUT))[None, :]
    if WIDEN:
        cache = cache.to(gl.pointer_type(gl.int32))
    # What lies past the end may be NaN, so the last key stands in for it.
    blocks = gl.load(table + gl.minimum(first + key, end - 1).to(gl.uint32) // PAGE)
    wait_for_inputs(PDL)
    for step in range((end - first + 63) // 64):
        here = first + step * 64 + key
        slot = blocks.to(gl.int64) * PAGE + gl.minimum(here, end - 1).to(gl.uint32) % PAGE
        at = (cache + slot * ((2 * HALF + 64) // PACKED))[:, None]
        blocks = gl.load(table + gl.minimum(here + 64, end - 1).to(gl.uint32) // PAGE)
        low, high, turned = at + d, at + HALF // PACKED + d, at + 2 * HALF // PACKED + r
        if WIDEN:
            words = gl.load(turned), gl.load(low), gl.load(high)
            fill(keys[2], step, words[0], None)
            fill(keys[0], step, words[1], None)
            fill(keys[1], step, words[2], None)
        else:
            fill(keys[2], step, turned, r < 64)
            fill(keys[0], step, low, d < HALF)
            fill(keys[1], step, high, d < HALF)


@gluon_jit()
def _load_queries(
    ring: tl.tensor, q: tl.tensor, gain: tl.tensor, lanes: tl.tensor, SIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One half of the columns, of the first `lanes` queries at `q`."""
    HALF: tl.constexpr = ring[0].shape[2]
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    lane = gl.arange(0, 64, gl.SliceLayout(1, ROWS))[:, None]
    d = SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(0, ROWS))[None, :]
    gains = gl.load(gain + d)
    wait_for_inputs(PDL)
    values = gl.load(q + lane * (2 * HALF) + d, lane < lanes, 0.0).to(gl.float32)
    fill(ring, 0, (values * gains.to(gl.float32)).to(ring[0].dtype), None)


@gluon_jit()
def _finish(
    acc: tl.tensor, total: tl.tensor, staging: tl.tensor, outputs: tl.tensor, gain: tl.tensor,
    lanes: tl.tensor, parts: tl.tensor, SIDE: tl.constexpr,
) -> None:
    """Write one half of the columns: to `parts` if a merge awaits them, and otherwise to `out`."""
    HALF: tl.constexpr = acc.shape[1]
    OUTPUT: tl.constexpr = acc.type.layout
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    out, part, merged = outputs
    d = SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(0, OUTPUT))[None, :]
    acc = acc * (1 / total)[:, None] * gl.load(gain + d).to(gl.float32)
    if merged:
        if parts is not None:
            lane = gl.arange(0, 64, gl.SliceLayout(1, OUTPUT))[:, None]
            gl.store(parts + (part + lane) * (2 * HALF) + d, acc, lane < lanes)
    else:
        # No shared memory is left to convert a layout in, but the queries' has served.
        staging.store(acc.to(out.dtype.element_ty).to(staging.dtype, bitcast=True))
        row = gl.arange(0, 64, gl.SliceLayout(1, ROWS))[:, None]
        column = SIDE * HALF + gl.arange(0, HALF, gl.SliceLayout(0, ROWS))[None, :]
        values = staging.load(ROWS).to(out.dtype.element_ty, bitcast=True)
        gl.store(out + row * (2 * HALF) + column, values, row < lanes)


@gluon_jit()
def _lead(
    queries: tl.tensor, keys: tl.tensor, handed: tl.tensor, factors: tl.tensor, work: tl.tensor,
    q: tl.tensor, gain: tl.tensor, outputs: tl.tensor, lanes: tl.tensor, parts: tl.tensor,
    part_logs: tl.tensor, turning: tl.tensor, cos_sin: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = keys[0][0].shape[2]
    LOGITS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    OUTPUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    first_lane, first, end = gl.program_id(0) * 64, work[4], work[5]
    row = gl.arange(0, 64, gl.SliceLayout(1, ROWS))[:, None]
    angles = cos_sin + (own_lengths(work, first_lane + row, HEADS) - 1) * 64
    r = gl.arange(0, 64, gl.SliceLayout(0, ROWS))[None, :]
    wait_for_inputs(PDL)
    turned = load_turned(turning + row * STRIDE, angles, r, row < lanes, 64, INTERLEAVED)
    _load_queries(queries[0], q, gain, lanes, 0, PDL)
    fill(queries[2], 0, turned.to(keys[0][0].dtype), None)
    wait(queries[1][1], 0)

    lane = gl.arange(0, 64, gl.SliceLayout(1, LOGITS))
    seen = gl.minimum(own_lengths(work, first_lane + lane, HEADS), end)
    seen_by_all = gl.minimum(own_lengths(work, first_lane, HEADS), end)
    total = gl.zeros((64,), gl.float32, gl.SliceLayout(1, LOGITS))
    top, acc = total - 1e30, gl.zeros((64, HALF), gl.float32, OUTPUT)
    steps = gl.maximum(end - first + 63, 0) // 64
    for step in range(steps):
        start = first + step * 64
        for piece in gl.static_range(3):
            wait(keys[piece][1], step)
        logits = gl.zeros((64, 64), gl.float32, LOGITS)
        for piece in gl.static_range(3):
            k = keys[piece][0].index(step % 2).permute((1, 0))
            logits = hopper.warpgroup_mma(
                queries[piece][0].index(0), k, logits, use_acc=piece > 0, is_async=True
            )
        logits = hopper.warpgroup_mma_wait(0, (logits,))
        if start + 64 > seen_by_all:
            key = gl.arange(0, 64, gl.SliceLayout(0, LOGITS))[None, :]
            logits = gl.where(key < (seen - start)[:, None], logits, float("-inf"))
        new_top = gl.maximum(top, gl.max(logits, 1) * scale)
        odds, decay = gl.exp2(logits * scale - new_top[:, None]), gl.exp2(top - new_top)
        weights, top = odds.to(keys[0][0].dtype), new_top

        wait(handed[2], step - 1)
        factors.store(decay)
        fill(handed, step, weights, None)
        acc *= gl.convert_layout(decay, gl.SliceLayout(1, OUTPUT))[:, None]
        p = gl.convert_layout(weights, gl.DotOperandLayout(0, OUTPUT, 2))
        pending = hopper.warpgroup_mma(p, keys[0][0].index(step % 2), acc, is_async=True)
        release(keys[2], step)
        total = total * decay + gl.sum(odds, 1)
        acc, p = hopper.warpgroup_mma_wait(0, (pending, p))
        release(keys[0], step)

    total = gl.maximum(total, 1e-30)  # of an empty piece, whose `top` gives it no weight
    wait(handed[2], steps - 1)
    factors.store(total)
    gl.thread_barrier()
    hopper.mbarrier.arrive(handed[1].index(0), count=128)
    if part_logs is not None:
        gl.store(part_logs + outputs[1] + lane, top + gl.log2(total), lane < lanes)
    total = gl.convert_layout(total, gl.SliceLayout(1, OUTPUT))
    _finish(acc, total, queries[0][0].index(0), outputs, gain, lanes, parts, 0)


@gluon_jit()
def _follow(
    queries: tl.tensor, keys: tl.tensor, handed: tl.tensor, factors: tl.tensor, work: tl.tensor,
    q: tl.tensor, gain: tl.tensor, outputs: tl.tensor, lanes: tl.tensor, parts: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    HALF: tl.constexpr = keys[0].shape[2]
    OUTPUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
    _load_queries(queries, q, gain, lanes, 1, PDL)
    acc = gl.zeros((64, HALF), gl.float32, OUTPUT)
    steps = gl.maximum(work[5] - work[4] + 63, 0) // 64
    for step in range(steps):
        wait(keys[1], step)
        wait(handed[1], step)  # so the leader has read these keys
        acc *= factors.load(gl.SliceLayout(1, OUTPUT))[:, None]
        pending = hopper.warpgroup_mma(
            handed[0].index(0), keys[0].index(step % 2), acc, is_async=True
        )
        acc = hopper.warpgroup_mma_wait(0, (pending,))
        release(keys, step)
        release(handed, step)
    wait(handed[1], steps)
    total = factors.load(gl.SliceLayout(1, OUTPUT))
    _finish(acc, total, queries[0].index(0), outputs, gain, lanes, parts, 1)


@gluon_jit()
def _rings(dtype: tl.constexpr, STAGES: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """For each half of the latents, and for the part that turns."""
    low, high = new_ring(dtype, STAGES, 64, HALF, 1), new_ring(dtype, STAGES, 64, HALF, 1)
    return low, high, new_ring(dtype, STAGES, 64, 64, 1)


@gluon_jit("table_stride", "columns")
def latent_hopper(
    q: tl.tensor, turning: tl.tensor, gain: tl.tensor, cos_sin: tl.tensor, cache: tl.tensor,
    tables: tl.tensor, tiles: tl.tensor, rows: tl.tensor, lengths: tl.tensor, pieces: tl.tensor,
    out: tl.tensor, parts: tl.tensor, part_logs: tl.tensor, table_stride: int, columns: int,
    scale: float, HEADS: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
    RANK: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
) -> None:
    lane = gl.program_id(0) * 64
    let_next_start(PDL)
    work, merged = find_work(tiles, rows, lengths, pieces, columns, HEADS, 64)
    lanes = work[1] * HEADS - lane
    if lanes > 0:
        WIDEN: tl.constexpr = cache.dtype.element_ty.is_fp8()
        dtype: tl.constexpr = gl.float16 if WIDEN else q.dtype.element_ty
        HALF: tl.constexpr = RANK // 2
        queries, keys = _rings(dtype, 1, HALF), _rings(dtype, 2, HALF)
        handed = new_ring(dtype, 1, 64, 64, 1)
        factors = gl.allocate_shared_memory(gl.float32, [64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        query = work[0].to(gl.int64) * HEADS + lane
        outputs = out + query * RANK, gl.program_id(1) * columns * HEADS + lane, merged
        q, turning = q + query * RANK, turning + query * STRIDE
        gl.warp_specialize([
            (_lead, (queries, keys, handed, factors, work, q, gain, outputs, lanes, parts,
                     part_logs, turning, cos_sin, scale, HEADS, STRIDE, INTERLEAVED, PDL)),
            (_follow, (queries[1], keys[1], handed, factors, work, q, gain, outputs, lanes, parts,
                       PDL)),
            (_copy, (keys, work, cache, tables + work[3] * table_stride, PAGE, PDL)),
        ], [4, 4], [168 if WIDEN else 200, 112 if WIDEN else 64])
    wait_for_inputs(PDL)  # even with no work: the next kernel waits for this one alone
