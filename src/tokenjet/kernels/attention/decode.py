"""Paged attention for sequences that add one token."""

from __future__ import annotations

from functools import partial

from torch import Tensor, float32

from tokenjet.kernels.approx import exp2
from tokenjet.kernels.attention import decode_fp8
from tokenjet.kernels.attention.reference import attend_sequence
from tokenjet.kernels.attention.softmax import (
    attend_cached,
    cut_keys,
    find_piece,
    kernel_terms,
    outlast_previous,
    prefetch_cached,
    start_softmax,
    store_output,
)
from tokenjet.kernels.attention.splits import keys_ahead, prefix_tile, tile_for
from tokenjet.kernels.launch import (
    card,
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.ops import custom_op

_FEWEST_SPLITS, _MOST_SPLITS = 4, 32  # of a shared prefix


@custom_op("tokenjet::decode_attention", mutates_args=("out",))
def decode_attention(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor,
    pieces: Tensor | None, merges: Tensor | None, prefix: Tensor | None, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, scale: float, k_scale: float,
    v_scale: float, beside: bool = False,
) -> None:
    """Write `out[i]` for token i of sequence i, which has `lengths[i]` tokens and row `rows[i]`.

    A length of 0 is padding, and writes nothing. The rest only divides the work, as `Splitter`
    lists it: `pieces` of the sequences' keys, the `merges` of those, and the length and row of a
    `prefix` that is read once for all who share it. Without them each sequence is one piece.

    `beside` promises that the last launch was `prefill_attention`'s, for other tokens of `out`.
    """
    for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        if length:
            attend_sequence(
                qkv[i : i + 1], cache, tables[row], length, out[i : i + 1], sinks, out_scale,
                window, scale, k_scale, v_scale,
            )


@jit()
def store_part(
    parts: tl.tensor, part_logs: tl.tensor, index: tl.tensor, acc: tl.tensor, top: tl.tensor,
    total: tl.tensor, kept: tl.tensor, SIZE: tl.constexpr,
) -> None:
    d = tl.arange(0, acc.shape[1])[None, :]
    total = tl.maximum(total, 1e-30)  # of an empty piece, whose `top` gives it no weight
    tl.store(parts + index[:, None] * SIZE + d, acc / total[:, None], kept[:, None] & (d < SIZE))
    tl.store(part_logs + index, top + tl.log2(total), kept)


@jit("table_stride", "count", "first_part", "wave", "beside")
def _decode_prefix(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, lengths: tl.tensor, prefix: tl.tensor,
    parts: tl.tensor, part_logs: tl.tensor, num_splits: tl.tensor, table_stride: int, count: int,
    first_part: int, wave: int, beside: int, scale: float, v_scale: float, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, FEWEST: tl.constexpr, MOST: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # A tile holds the queries of many sequences, whether or not they share the prefix. A mixed
    # step is mostly padding, so the keys are split to suit the tiles that are left without it.
    length, table = tl.load(prefix), tables + tl.load(prefix + 1) * table_stride
    sequences = 0
    for start in range(0, tl.where(length > 0, count, 0), 256):
        each = start + tl.arange(0, 256)
        decodes = tl.load(lengths + each, each < count, 0) > 0
        sequences = tl.maximum(sequences, tl.max(tl.where(decodes, each + 1, 0)))
    tiles = tl.maximum(tl.cdiv(sequences * GROUP, BM), 1)
    splits = tl.minimum(tl.maximum(wave // tiles, FEWEST), MOST)
    kv_head, tile, split = tl.program_id(0), tl.program_id(1) // splits, tl.program_id(1) % splits
    lane = tile * BM + tl.arange(0, BM)
    sequence, head = lane // GROUP, kv_head * GROUP + lane % GROUP
    live = tl.load(lengths + sequence, sequence < sequences, 0) > 0
    if beside == 0:
        wait_for_inputs(PDL)
    let_next_start(PDL)
    if tile * BM < sequences * GROUP:
        tl.store(num_splits, splits)
        first, end = cut_keys(0, length, split, splits)
        d = tl.arange(0, BD)[None, :]
        at = qkv + (sequence * (GROUP + 2) * KV_HEADS + head)[:, None] * SIZE + d
        acc, top, total = start_softmax(None, head, False, BD)
        acc, top, total = attend_cached(
            acc, top, total, tl.load(at, live[:, None] & (d < SIZE), 0.0), None, None,
            cache + kv_head * (2 * PAGE * SIZE), table, first, end, scale, KV_HEADS, SIZE, PAGE, BN,
        )
        index = (first_part + sequence * splits + split) * (GROUP * KV_HEADS) + head
        store_part(parts, part_logs, index, acc * v_scale, top, total, live, SIZE)
    outlast_previous(PDL)


@jit("window", "table_stride", "ahead", "beside")
def _decode(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    pieces: tl.tensor, prefix: tl.tensor, out: tl.tensor, sinks: tl.tensor, out_scale: tl.tensor,
    parts: tl.tensor, part_logs: tl.tensor, window: int, table_stride: int, ahead: int,
    beside: int, scale: float, v_scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, PAGE: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr, BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # One tile holds all the query heads of a KV head, so its keys are read once.
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    let_next_start(PDL)
    sequence, leads, alone, live, first, end = find_piece(piece, pieces, lengths, prefix, window)
    row = tl.load(rows + sequence)
    member, d = tl.arange(0, BG), tl.arange(0, BD)[None, :]
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    acc, top, total = start_softmax(sinks, head, leads, BD)
    cache, table = cache + kv_head * (2 * PAGE * SIZE), tables + row * table_stride
    if beside == 0:
        if PDL:
            stop = tl.where(live, tl.minimum(first + ahead, end), 0)
            prefetch_cached(cache, table, first, stop, KV_HEADS, SIZE, PAGE)
        wait_for_inputs(PDL)
    if live:
        inside = (member < GROUP)[:, None] & (d < SIZE)
        q_at = qkv + (sequence * (GROUP + 2) * KV_HEADS + head[:, None]) * SIZE + d
        acc, top, total = attend_cached(
            acc, top, total, tl.load(q_at, inside, 0.0), None, None, cache, table, first, end,
            scale, KV_HEADS, SIZE, PAGE, BN,
        )
        if pieces is None or alone:
            to = out + (sequence * GROUP * KV_HEADS + head)[:, None] * SIZE + d
            store_output(to, acc * (v_scale / total)[:, None], inside, out_scale)
        else:
            part = piece * (GROUP * KV_HEADS) + head
            store_part(parts, part_logs, part, acc * v_scale, top, total, member < GROUP, SIZE)
    outlast_previous(PDL)


@jit("num_merges", "first_part")
def _merge(
    parts: tl.tensor, part_logs: tl.tensor, merges: tl.tensor, out: tl.tensor,
    out_scale: tl.tensor, num_merges: int, first_part: int, num_splits: tl.tensor,
    SIZE: tl.constexpr, BD: tl.constexpr, BS: tl.constexpr, PDL: tl.constexpr,
) -> None:
    head, heads, turn = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    let_next_start(PDL)
    at, d = merges + 4 * turn, tl.arange(0, BD)[None, :]
    sequence, first, count, shares = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
    wait_for_inputs(PDL)
    while count > 0:
        splits = 0 if num_splits is None else tl.load(num_splits, shares > 0, 0)
        acc, top, total = tl.zeros((1, BD), tl.float32), -1e30, 0.0
        own, i = tl.cdiv(count, BS) * BS, tl.arange(0, BS)[:, None]  # the prefix's parts follow
        for start in range(0, own + splits, BS):
            part = start + tl.where(start < own, first, first_part + sequence * splits - own)
            used = i < tl.where(start < own, count, own + splits) - start
            index = part * heads + head
            values = tl.load(parts + index * SIZE + d + i * (heads * SIZE), used & (d < SIZE), 0.0)
            logs = tl.load(part_logs + index + i * heads, used, float("-inf"))
            new_top = tl.maximum(top, tl.max(logs))
            weights, decay, top = exp2(logs - new_top), exp2(top - new_top), new_top
            acc = acc * decay + tl.sum(values * weights, 0, keep_dims=True)
            total = total * decay + tl.sum(weights)
        store_output(out + (sequence * heads + head) * SIZE + d, acc / total, d < SIZE, out_scale)
        turn += tl.num_programs(1)
        at, more = merges + 4 * turn, turn < num_merges
        sequence, first = tl.load(at, more, 0), tl.load(at + 1, more, 0)
        count, shares = tl.load(at + 2, more, 0), tl.load(at + 3, more, 0)


@decode_attention.register_kernel("cuda")
def decode_attention_triton(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor,
    pieces: Tensor | None, merges: Tensor | None, prefix: Tensor | None, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, scale: float, k_scale: float,
    v_scale: float, beside: bool = False,
) -> None:
    terms = kernel_terms(cache, out, scale, k_scale, v_scale)
    count, kv_heads, size, group = len(rows), terms["KV_HEADS"], terms["SIZE"], terms["GROUP"]
    programs, heads = count if pieces is None else len(pieces), kv_heads * group
    prefix = None if window else prefix
    (queries, keys, stages), wave = prefix_tile(cache), card(cache).multiprocessors // kv_heads
    tiles = 0 if prefix is None else cdiv(count * group, queries)
    sharing = min(max(wave, _FEWEST_SPLITS * tiles), _MOST_SPLITS * tiles)  # programs, at most
    parts = part_logs = None
    if pieces is not None:
        num_parts = programs + cdiv(sharing * queries, group)
        parts = qkv.new_empty((num_parts, heads, size), dtype=float32)
        part_logs = parts.new_empty(parts.shape[:2])
    splits = 0 if prefix is None else prefix.new_empty(1)
    read_prefix = partial(
        launch, _decode_prefix, (kv_heads, sharing), qkv, cache, tables, lengths, prefix, parts,
        part_logs, splits, tables.stride(0), count, programs, wave, int(beside), **terms,
        BM=queries, BN=keys, FEWEST=_FEWEST_SPLITS, MOST=_MOST_SPLITS, num_stages=stages,
    )
    if prefix is not None and not beside:
        read_prefix()
    grid, ahead = (kv_heads, programs), keys_ahead(cache, count, programs)
    shared = pieces if prefix is None else prefix  # no piece uses it then, and one form serves both
    args = (
        qkv, cache, tables, rows, lengths, pieces, shared, out, sinks, out_scale, parts, part_logs,
        window, tables.stride(0), ahead, int(beside or prefix is not None),
    )
    if decode_fp8.suits(cache, group, count):
        decode_fp8.run(grid, count, *args, **terms)
    else:
        keys, warps, stages = tile_for(cache, count)
        launch(
            _decode, grid, *args, **terms, BG=max(power_of_two(group), 16), BN=keys,
            num_warps=warps, num_stages=stages,
        )
    if prefix is not None and beside:  # most such steps share none, and it must not delay them
        read_prefix()
    if parts is not None and merges is not None:
        merge_pieces(parts, part_logs, merges, out, out_scale, programs, splits)


def merge_pieces(
    parts: Tensor, part_logs: Tensor | None, merges: Tensor, out: Tensor, out_scale: Tensor | None,
    first_part: int, splits: Tensor | int,
) -> None:
    """Join `parts [n, heads, size]`. From `first_part` on, a sequence has `splits` of a prefix.

    That is 0, or the cell where the prefix's kernel leaves the number.
    """
    _, heads, size = parts.shape
    width = max(power_of_two(size), 16)
    # A thread has four dimensions of every part, so no sum crosses warps. Unless it is given a
    # limit, ptxas saves registers by waiting for each load before it starts the next.
    launch(
        _merge, (heads, min(len(merges), 32)), parts, part_logs, merges, out, out_scale,
        len(merges), first_part, splits if isinstance(splits, Tensor) else None, SIZE=size,
        BD=width, BS=16, num_warps=cdiv(width, 128), maxnreg=128,
    )
