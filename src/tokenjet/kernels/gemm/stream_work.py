"""What one program of the streamed GEMM does: an equal run of items, which are tiles of weights.

A batch is one matrix's tokens, as many as a tile takes, and has an item for each block of its rows.
A dense GEMM has one batch. Experts have theirs from `members` and `counts` or, if one tile takes
all tokens, from `ids`. Each warp works all this out for itself, so none waits for another.
"""

from __future__ import annotations

from tokenjet.kernels.launch import gl, gluon_jit, tl, wait_for_inputs


@gluon_jit()
def _in_each_warp(SIZE: tl.constexpr) -> tl.tensor:
    OWN: tl.constexpr = max(SIZE // 32, 1)
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, OWN], [1, 32], [gl.num_warps(), 1], [1, 0])
    return gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon_jit()
def _sum(values: tl.tensor) -> tl.tensor:
    return gl.sum(gl.sum(values, 1), 0)


@gluon_jit()
def _chosen(ids: tl.tensor, pairs: tl.tensor, expert: tl.tensor, BP: tl.constexpr) -> tl.tensor:
    """1 for each `expert` that is among `ids`. A warp joins 32 experts' bits in one instruction."""
    pair = _in_each_warp(BP)
    found, marks = gl.load(ids + pair, pair < pairs, -1), expert * 0
    for word in gl.static_range((expert.shape[1] + 31) // 32):
        bits = gl.sum(gl.reduce_or(gl.where(found >> 5 == word, 1 << (found & 31), 0), 1), 0)
        marks = gl.where(expert >> 5 == word, bits >> (expert & 31) & 1, marks)
    return marks


@gluon_jit()
def share(
    ids: tl.tensor, counts: tl.tensor, tokens: tl.tensor, blocks: tl.tensor, SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """This program's batches and items, as two ranges, and the end of each expert's batches."""
    batches, ends = 1, 0
    if ids is not None:
        expert = _in_each_warp(SIZES.experts_block)
        if SIZES.halves == 2:  # the second GEMM starts after this wait, so it can look at once
            wait_for_inputs(PDL)
        if counts is None:
            own = _chosen(ids, tokens * SIZES.places, expert, SIZES.pairs_block)
        else:
            own = gl.cdiv(gl.load(counts + expert, expert < SIZES.experts, 0), SIZES.tokens)
        batches, ends = _sum(own), tl.cumsum(own, 1)
    items, program, programs = batches * blocks, gl.program_id(0), gl.num_programs(0)
    first, end = items * program // programs, items * (program + 1) // programs
    if ids is None:
        return 0, 1, first, end, ends
    else:
        return first // blocks, gl.cdiv(end, blocks), first, end, ends


@gluon_jit()
def find_batch(ids: tl.tensor, work: tl.tensor, batch: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Its expert, that expert's batches before it, and the range of blocks for this program."""
    _, _, first, end, ends = work
    expert, before = 0, 0
    if ids is not None:
        expert = _sum((ends <= batch).to(gl.int32))
        before = batch - gl.sum(gl.max(gl.where(ends <= batch, ends, 0), 1), 0)
    first, end = gl.maximum(first - batch * blocks, 0), gl.minimum(end - batch * blocks, blocks)
    return expert, before, first, end


@gluon_jit()
def find_pairs(
    ids: tl.tensor, members: tl.tensor, counts: tl.tensor, tokens: tl.tensor, found: tl.tensor,
    m: tl.tensor, SIZES: tl.constexpr,
) -> tl.tensor:
    """The pair, or in a dense GEMM the token, at each place `m` of a batch. -1 is none."""
    if ids is None:
        return gl.where(m < tokens, m, -1)
    elif members is None:
        pair = m * 0 - 1
        for place in range(SIZES.places):
            own = m * SIZES.places + place
            pair = gl.where(gl.load(ids + own, m < tokens, -1) == found[0], own, pair)
        return pair
    else:
        place = found[1] * SIZES.tokens + m
        pair = gl.load(members + found[0] * tokens + place, place < tokens, -1)
        return gl.where(place < gl.load(counts + found[0]), pair, -1)


@gluon_jit()
def find_inputs(
    ids: tl.tensor, members: tl.tensor, counts: tl.tensor, tokens: tl.tensor, found: tl.tensor,
    m: tl.tensor, SIZES: tl.constexpr,
) -> tl.tensor:
    """The same for the rows to multiply. The experts' first GEMM reads those of the tokens."""
    if SIZES.halves == 1:
        return find_pairs(ids, members, counts, tokens, found, m, SIZES)
    elif members is None:  # all of them cost less than looking
        return find_pairs(None, None, None, tokens, found, m, SIZES)
    else:
        pair = find_pairs(ids, members, counts, tokens, found, m, SIZES)
        return gl.where(pair < 0, -1, pair // SIZES.places)
