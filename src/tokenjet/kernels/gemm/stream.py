"""The GEMM for a few tokens on Hopper, dense or of experts, which keeps memory busy throughout.

There is at most one program for each SM. One warp copies weights into a ring, and starts before the
inputs exist: while the GEMM ahead ends, and while the short kernels between them run. Two warps
copy the inputs, and four multiply.

wgmma takes 64 rows, and few matrices have 64 for every SM. So rows are folded: `fold` neighbouring
pieces of a row, of 128 bytes each, become rows of one tile, and those of a token become columns.
The products of unlike pieces are dropped. That splits K with no second kernel to add up the parts.

A model needs some twenty forms of this, so its loops' bodies are functions. Triton's front end
reads a function once, but each level of nested loops twice over, and a cold start waits for that.
"""

from __future__ import annotations

from tokenjet.kernels.attention.ring import new_barriers, wait
from tokenjet.kernels.eviction import read_tiles_once
from tokenjet.kernels.gemm.stream_work import find_batch, find_inputs, find_pairs, share
from tokenjet.kernels.launch import gl, gluon_jit, hopper, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.moe.pairs import activate
from tokenjet.kernels.quantize import to_fp8


@gluon_jit()
def _rows(block: tl.tensor, lane: tl.tensor, width: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """The row of a matrix in each lane of a tile. A gated one has its gates first."""
    own = block * (64 // SIZES.halves // SIZES.fold) + lane % (64 // SIZES.halves) // SIZES.fold
    return gl.minimum(own, width - 1) + lane // (64 // SIZES.halves) * width


@gluon_jit()
def _fill_weights(
    ring: tl.tensor, step: tl.tensor, flight: tl.tensor, tiles: tl.tensor, expert: tl.tensor,
    block: tl.tensor, turn: tl.tensor, SIZES: tl.constexpr,
) -> None:
    slots, _, full, free = ring
    DEPTH: tl.constexpr = SIZES.depth
    slot = step % SIZES.stages
    wait(free, step - SIZES.stages)
    wait(full, step - flight)  # a longer queue would only hold up other kernels' loads
    hopper.mbarrier.expect(full.index(slot), DEPTH * 64 * 128)
    for i in gl.static_range(DEPTH):
        piece = (turn * DEPTH + i) * SIZES.fold
        at = [expert * SIZES.halves, block * tiles.block_shape[1], piece, 0]
        into = slots.index(slot * DEPTH + i)
        into = into._reinterpret(slots.dtype, tiles.block_shape, tiles.layout)
        hopper.tma.async_copy_global_to_shared(tiles, at, full.index(slot), into)


@gluon_jit()
def _fill_scales(
    ring: tl.tensor, step: tl.tensor, w_scale: tl.tensor, strides: tl.tensor, row: tl.tensor,
    lane: tl.tensor, turn: tl.tensor, pieces: tl.tensor, SIZES: tl.constexpr,
) -> None:
    _, scales, full, _ = ring
    DEPTH: tl.constexpr = SIZES.depth
    slot = step % SIZES.stages
    for i in gl.static_range(DEPTH):
        own = (turn * DEPTH + i) * SIZES.fold + lane % SIZES.fold
        at = w_scale + row // strides[2] * strides[0] + own * strides[1]
        into = scales.index(slot * DEPTH + i)
        hopper.async_copy.async_copy_global_to_shared(into, at, own < pieces)
    hopper.async_copy.mbarrier_arrive(full.index(slot), increment_count=False)


@gluon_jit()
def _copy_weights(
    ring: tl.tensor, shape: tl.tensor, tiles: tl.tensor, w_scale: tl.tensor, strides: tl.tensor,
    ids: tl.tensor, counts: tl.tensor, pacing: tl.tensor, SIZES: tl.constexpr, PDL: tl.constexpr,
) -> None:
    tokens, width, pieces, blocks, turns = shape
    lane = gl.arange(0, 64, gl.BlockedLayout([1], [32], [1], [0]))
    work = share(ids, counts, tokens, blocks, SIZES, PDL)
    flight, lead = pacing
    step, last = 0, gl.maximum((work[3] - work[2]) * turns - 1 - lead, 0)
    read_tiles_once()
    for batch in range(work[0], work[1]):
        expert, _before, first, end = find_batch(ids, work, batch, blocks)
        for block in range(first, end):
            if SIZES.blocked:
                row = expert * SIZES.halves * width + _rows(block, lane, width, SIZES)
            for turn in range(turns):
                _fill_weights(ring, step, flight, tiles, expert, block, turn, SIZES)
                if SIZES.blocked:
                    _fill_scales(ring, step, w_scale, strides, row, lane, turn, pieces, SIZES)
                if step == last:
                    let_next_start(PDL)
                step += 1


@gluon_jit()
def _fill_inputs(
    ring: tl.tensor, step: tl.tensor, turn: tl.tensor, inputs: tl.tensor, factors: tl.tensor,
    stride: tl.tensor, SIZES: tl.constexpr,
) -> None:
    """`inputs` and `factors` are each their first pieces' addresses, and how many are left."""
    slots, scales, full, free = ring
    DEPTH: tl.constexpr = SIZES.depth
    copy: tl.constexpr = hopper.async_copy.async_copy_global_to_shared
    slot = step % SIZES.stages
    wait(free, step - SIZES.stages)
    for i in gl.static_range(DEPTH):
        piece, into = (turn * DEPTH + i) * SIZES.fold, slot * DEPTH + i
        copy(slots.index(into), inputs[0] + piece * slots.shape[2], piece < inputs[1])
        if SIZES.blocked:
            copy(scales.index(into), factors[0] + piece * stride, piece < factors[1])
    hopper.async_copy.mbarrier_arrive(full.index(slot), increment_count=False)


@gluon_jit()
def _copy_inputs(
    ring: tl.tensor, shape: tl.tensor, x: tl.tensor, x_scale: tl.tensor, strides: tl.tensor,
    ids: tl.tensor, members: tl.tensor, counts: tl.tensor, SIZES: tl.constexpr, PDL: tl.constexpr,
) -> None:
    tokens, _, pieces, blocks, turns = shape
    COLUMNS: tl.constexpr = ring[0].shape[1]
    BK: tl.constexpr = ring[0].shape[2]
    ROWS: tl.constexpr = gl.BlockedLayout([1, BK // 8], [4, 8], [2, 1], [1, 0])
    column = gl.arange(0, COLUMNS, gl.SliceLayout(1, ROWS))
    k = gl.arange(0, BK, gl.SliceLayout(0, ROWS))[None, :]
    flat = gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [2], [0]))
    work = share(ids, counts, tokens, blocks, SIZES, PDL)
    step = 0
    for batch in range(work[0], work[1]):
        found = find_batch(ids, work, batch, blocks)
        row = find_inputs(ids, members, counts, tokens, found, column // SIZES.fold, SIZES)
        at = x + ((row * pieces + column % SIZES.fold) * BK)[:, None] + k
        inputs = at, gl.where(row >= 0, pieces - column % SIZES.fold, 0)[:, None]
        factors: tl.tensor = ()
        if SIZES.blocked:
            own = find_inputs(ids, members, counts, tokens, found, flat // SIZES.fold, SIZES)
            scale_at = x_scale + own * strides[0] + flat % SIZES.fold * strides[1]
            factors = scale_at, gl.where(own >= 0, pieces - flat % SIZES.fold, 0)
        wait_for_inputs(PDL)
        for _block in range(found[2], found[3]):
            for turn in range(turns):
                _fill_inputs(ring, step, turn, inputs, factors, strides[1], SIZES)
                step += 1


@gluon_jit()
def _add_stage(
    acc: tl.tensor, left: tl.tensor, right: tl.tensor, step: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    MMA: tl.constexpr = acc.type.layout
    DEPTH: tl.constexpr = SIZES.depth
    slot = step % SIZES.stages
    wait(left[2], step)
    wait(right[2], step)
    # FP8 tensor cores keep about 14 bits of a running sum, so each stage starts its own.
    parts: tl.tensor = ()
    for i in gl.static_range(DEPTH):
        w, x = left[0].index(slot * DEPTH + i), right[0].index(slot * DEPTH + i).permute((1, 0))
        if SIZES.blocked or i == 0:
            part = gl.zeros(acc.shape, gl.float32, MMA)
            part = hopper.warpgroup_mma(w, x, part, use_acc=False, is_async=True)
        else:
            part = hopper.warpgroup_mma(w, x, part, is_async=True)
        parts += (part,)
    if SIZES.blocked:
        factors: tl.tensor = ()
        for i in gl.static_range(DEPTH):
            by_row = left[1].index(slot * DEPTH + i).load(gl.SliceLayout(1, MMA))
            by_column = right[1].index(slot * DEPTH + i).load(gl.SliceLayout(0, MMA))
            factors += (by_row[:, None] * by_column[None, :],)
        parts = hopper.warpgroup_mma_wait(0, parts)
        for i in gl.static_range(DEPTH):
            acc += parts[i] * factors[i]
    else:
        acc += hopper.warpgroup_mma_wait(0, (part,))
    gl.thread_barrier()  # one thread arrives for all four warps
    hopper.mbarrier.arrive(left[3].index(slot))
    return acc


@gluon_jit()
def _products(
    left: tl.tensor, right: tl.tensor, first: tl.tensor, turns: tl.tensor, SIZES: tl.constexpr,
    MMA: tl.constexpr,
) -> tl.tensor:
    """One item's, from step `first` of the rings on."""
    COLUMNS: tl.constexpr = right[0].shape[1]
    acc = gl.zeros((64, COLUMNS), gl.float32, MMA)
    for step in range(first, first + turns):
        acc = _add_stage(acc, left, right, step, SIZES)
    return acc


@gluon_jit()
def _by_token(
    y: tl.tensor, lane: tl.tensor, column: tl.tensor, limit: tl.tensor, ACT: tl.constexpr,
    SIZES: tl.constexpr, BOTH: tl.constexpr,
) -> tl.tensor:
    """An item's products, unfolded, transposed and gated."""
    FOLD: tl.constexpr = SIZES.fold
    BM: tl.constexpr = SIZES.tokens
    OUT: tl.constexpr = gl.SliceLayout(2, BOTH)
    if FOLD > 1:
        y = gl.where(lane[:, None] % FOLD == column % FOLD, y, 0.0)
        y = gl.sum(gl.sum(gl.reshape(y, (64 // FOLD, FOLD, BM, FOLD)), 3), 1)
    if SIZES.halves == 2:
        y = gl.permute(gl.reshape(y, (2, 32 // FOLD, BM)), (2, 1, 0))
        gate, up = gl.split(gl.convert_layout(y, BOTH))
        y = gl.convert_layout(activate(gate, up, limit, ACT), OUT)
    else:
        y = gl.convert_layout(gl.permute(y, (1, 0)), OUT)
    return y


@gluon_jit()
def _multiply(
    left: tl.tensor, right: tl.tensor, shape: tl.tensor, out: tl.tensor, x_scale: tl.tensor,
    w_scale: tl.tensor, strides: tl.tensor, bias: tl.tensor, out_scale: tl.tensor, ids: tl.tensor,
    weights: tl.tensor, members: tl.tensor, counts: tl.tensor, limit: tl.tensor,
    ACT: tl.constexpr, SIZES: tl.constexpr, PDL: tl.constexpr,
) -> None:
    tokens, width, _, blocks, turns = shape
    FOLD: tl.constexpr = SIZES.fold
    BM: tl.constexpr = SIZES.tokens
    BN: tl.constexpr = 64 // FOLD // SIZES.halves
    MMA: tl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, BM * FOLD, left[0].shape[2] // 4]
    )
    LANES: tl.constexpr = min(BN, 32)
    BOTH: tl.constexpr = gl.BlockedLayout([1, 1, 2], [32 // LANES, LANES, 1], [4, 1, 1], [2, 1, 0])
    OUT: tl.constexpr = gl.SliceLayout(2, BOTH)
    lane = gl.arange(0, 64, gl.SliceLayout(1, MMA))
    column = gl.arange(0, BM * FOLD, gl.SliceLayout(0, MMA))[None, :]
    m, n = gl.arange(0, BM, gl.SliceLayout(1, OUT)), gl.arange(0, BN, gl.SliceLayout(0, OUT))
    work = share(ids, counts, tokens, blocks, SIZES, PDL)
    for batch in range(work[0], work[1]):
        found = find_batch(ids, work, batch, blocks)
        pair = find_pairs(ids, members, counts, tokens, found, m, SIZES)[:, None]
        if weights is not None:
            weight = gl.load(weights + pair, pair >= 0, 0.0)
        for block in range(found[2], found[3]):
            row = found[0] * SIZES.halves * width + _rows(block, lane, width, SIZES)
            if w_scale is not None and not SIZES.blocked:
                by_row = gl.load(w_scale + row * strides[1])[:, None]
            if bias is not None:
                addend = gl.load(bias + row, lane % FOLD == 0, 0.0)[:, None]
            wait_for_inputs(PDL)
            if w_scale is not None and not SIZES.blocked:
                by_column = gl.load(x_scale + gl.minimum(column // FOLD, tokens - 1) * strides[0])
            if out_scale is not None:
                divisor = gl.load(out_scale)

            step = (batch * blocks + block - work[2]) * turns
            y = _products(left, right, step, turns, SIZES, MMA)
            if w_scale is not None and not SIZES.blocked:
                y = y * by_row * by_column
            if bias is not None:
                y += addend.to(gl.float32)
            y = _by_token(y, lane, column, limit, ACT, SIZES, BOTH)
            if weights is not None:
                y *= weight
            if out_scale is not None:
                y = to_fp8(y, divisor)
            own = (block * BN + n)[None, :]
            kept = (pair >= 0) & (own < width)
            gl.store(out + pair * width + own, y.to(out.dtype.element_ty), kept)
    wait_for_inputs(PDL)  # even with no work: the next kernel waits for this one alone
    if weights is not None:
        zeros = gl.arange(0, 1024, gl.BlockedLayout([8], [32], [4], [0]))
        for padding in range(gl.program_id(0), tokens * SIZES.places, gl.num_programs(0)):
            for start in range(0, gl.where(gl.load(ids + padding) < 0, width, 0), 1024):
                gl.store(out + padding * width + start + zeros, 0.0, start + zeros < width)


@gluon_jit()
def _ring(
    dtype: tl.constexpr, HEIGHT: tl.constexpr, WRITERS: tl.constexpr, free: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """Tiles, any scales of their rows, and for each stage a barrier for being full, and `free`."""
    BITS: tl.constexpr = dtype.primitive_bitwidth
    TILES: tl.constexpr = SIZES.stages * SIZES.depth
    LAYOUT: tl.constexpr = gl.NVMMASharedLayout(128, BITS)
    slots = gl.allocate_shared_memory(dtype, [TILES, HEIGHT, 1024 // BITS], LAYOUT)
    scales = slots
    if SIZES.blocked:
        FLAT: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scales = gl.allocate_shared_memory(gl.float32, [TILES, HEIGHT], FLAT)
    return slots, scales, new_barriers(SIZES.stages, WRITERS), free


_VARYING = "tokens", "width", "pieces", "xs_m", "xs_k", "ws_n", "ws_k", "ws_span", "flight", "lead"


@gluon_jit(*_VARYING)
def grouped_streamed(
    out: tl.tensor, x: tl.tensor, tiles: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor,
    bias: tl.tensor, out_scale: tl.tensor, tokens: int, width: int, pieces: int, xs_m: int,
    xs_k: int, ws_n: int, ws_k: int, ws_span: int, flight: int, lead: int, ids: tl.tensor,
    weights: tl.tensor, members: tl.tensor, counts: tl.tensor, limit: float, ACT: tl.constexpr,
    SIZES: tl.constexpr, PDL: tl.constexpr,
) -> None:
    free = new_barriers(SIZES.stages, 1)
    left = _ring(x.dtype.element_ty, 64, 33 if SIZES.blocked else 1, free, SIZES)
    right = _ring(x.dtype.element_ty, SIZES.tokens * SIZES.fold, 64, free, SIZES)
    hopper.fence_async_shared()  # the copy engine is to find the barriers set
    blocks, turns = gl.cdiv(width, tiles.block_shape[1]), gl.cdiv(pieces, SIZES.depth * SIZES.fold)
    shape = tokens, width, pieces, blocks, turns
    gl.warp_specialize([
        (_multiply, (left, right, shape, out, x_scale, w_scale, (xs_m, ws_n), bias, out_scale, ids,
                     weights, members, counts, limit, ACT, SIZES, PDL)),
        (_copy_inputs, (right, shape, x, x_scale, (xs_m, xs_k), ids, members, counts, SIZES, PDL)),
        (_copy_weights, (left, shape, tiles, w_scale, (ws_n, ws_k, ws_span), ids, counts,
                         (flight, lead), SIZES, PDL)),
    ], [2, 1], [SIZES.copier_registers, SIZES.copier_registers])


# One matrix, under a name that a profile can tell from the experts'.
@gluon_jit(*_VARYING)
def streamed(
    out: tl.tensor, x: tl.tensor, tiles: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor,
    bias: tl.tensor, out_scale: tl.tensor, tokens: int, width: int, pieces: int, xs_m: int,
    xs_k: int, ws_n: int, ws_k: int, ws_span: int, flight: int, lead: int, SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    grouped_streamed(
        out, x, tiles, x_scale, w_scale, bias, out_scale, tokens, width, pieces, xs_m, xs_k, ws_n,
        ws_k, ws_span, flight, lead, None, None, None, None, 0.0, "silu", SIZES, PDL,
    )
