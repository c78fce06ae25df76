"""Paged attention for sequences that add a token and its drafts, which read the keys once."""

from __future__ import annotations

from torch import Tensor, float32

from tokenjet.kernels.attention.decode import merge_pieces, store_part
from tokenjet.kernels.attention.reference import attend_sequence
from tokenjet.kernels.attention.softmax import (
    attend_cached,
    cut_keys,
    kernel_terms,
    outlast_previous,
    prefetch_cached,
    start_softmax,
    store_output,
)
from tokenjet.kernels.attention.splits import keys_ahead, tile_for
from tokenjet.kernels.launch import cdiv, jit, launch, let_next_start, tl, wait_for_inputs
from tokenjet.ops import custom_op


@custom_op("tokenjet::verify_attention", mutates_args=("out",))
def verify_attention(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor,
    pieces: Tensor | None, merges: Tensor | None, out: Tensor, sinks: Tensor | None,
    out_scale: Tensor | None, window: int, scale: float, k_scale: float, v_scale: float,
    beside: bool = False,
) -> None:
    """As `decode_attention`, for `rows` and `lengths` of `[sequences, columns]` tokens.

    A sequence's tokens have one row and consecutive lengths, and its padding comes last.
    """
    for i, (row, own) in enumerate(zip(rows[:, 0].tolist(), lengths.tolist(), strict=True)):
        if count := len(own) - own.count(0):
            tokens = slice(i * len(own), i * len(own) + count)
            attend_sequence(
                qkv[tokens], cache, tables[row], max(own), out[tokens], sinks, out_scale, window,
                scale, k_scale, v_scale,
            )


@jit("columns", "window", "table_stride", "ahead", "beside")
def _verify(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    pieces: tl.tensor, out: tl.tensor, sinks: tl.tensor, out_scale: tl.tensor, parts: tl.tensor,
    part_logs: tl.tensor, columns: int, window: int, table_stride: int, ahead: int, beside: int,
    scale: float, v_scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # The drafts take the lanes that a decode leaves idle. Tiles of the same keys run side by side.
    kv_head, piece = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    let_next_start(PDL)
    sequence, index, count = piece, piece * 0, 1
    if pieces is not None:
        at = pieces + 4 * piece
        sequence, index, count = tl.load(at), tl.load(at + 1), tl.load(at + 2)
    lane, d = tl.program_id(0) // KV_HEADS * BM + tl.arange(0, BM), tl.arange(0, BD)[None, :]
    column, head, token = lane // GROUP, kv_head * GROUP + lane % GROUP, sequence * columns
    own, every = tl.load(lengths + token + column, column < columns, 0), tl.arange(0, 16)
    length = tl.max(tl.load(lengths + token + every, every < columns, 0))
    reach = tl.where(window > 0, window, length)
    first = tl.maximum(tl.load(lengths + token) - reach, 0)
    first, end = cut_keys(first, length, index, tl.maximum(count, 1))
    live = (count > 0) & (length > 0)
    acc, top, total = start_softmax(sinks, head, index == 0, BD)
    cache += kv_head * (2 * PAGE * SIZE)
    table = tables + tl.maximum(tl.load(rows + token), 0) * table_stride
    if beside == 0:
        if PDL:
            stop = tl.where(live, tl.minimum(first + ahead, end), 0)
            prefetch_cached(cache, table, first, stop, KV_HEADS, SIZE, PAGE)
        wait_for_inputs(PDL)
    if live:
        inside = (own > 0)[:, None] & (d < SIZE)
        q_at = qkv + ((token + column) * (GROUP + 2) * KV_HEADS + head)[:, None] * SIZE + d
        acc, top, total = attend_cached(
            acc, top, total, tl.load(q_at, inside, 0.0), own - 1, reach, cache, table, first, end,
            scale, KV_HEADS, SIZE, PAGE, BN,
        )
        if pieces is None or count == 1:
            to = out + ((token + column) * GROUP * KV_HEADS + head)[:, None] * SIZE + d
            store_output(to, acc * (v_scale / tl.maximum(total, 1e-30))[:, None], inside, out_scale)
        else:
            part = (piece * columns + column) * (GROUP * KV_HEADS) + head
            store_part(parts, part_logs, part, acc * v_scale, top, total, column < columns, SIZE)
    outlast_previous(PDL)


@verify_attention.register_kernel("cuda")
def verify_attention_triton(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor,
    pieces: Tensor | None, merges: Tensor | None, out: Tensor, sinks: Tensor | None,
    out_scale: Tensor | None, window: int, scale: float, k_scale: float, v_scale: float,
    beside: bool = False,
) -> None:
    terms, (count, columns) = kernel_terms(cache, out, scale, k_scale, v_scale), rows.shape
    kv_heads, size, queries = terms["KV_HEADS"], terms["SIZE"], columns * terms["GROUP"]
    programs = count if pieces is None else len(pieces)
    keys, warps, stages = tile_for(cache, count)
    lanes = 32 if queries > 16 and terms["BD"] * qkv.element_size() <= 256 else 16
    parts = part_logs = None
    if pieces is not None:
        parts = qkv.new_empty((programs, queries * kv_heads, size), dtype=float32)
        part_logs = parts.new_empty(parts.shape[:2])
    launch(
        _verify, (kv_heads * cdiv(queries, lanes), programs), qkv, cache, tables, rows, lengths,
        pieces, out, sinks, out_scale, parts, part_logs, columns, window, tables.stride(0),
        keys_ahead(cache, count, programs), int(beside), **terms, BM=lanes, BN=keys,
        num_warps=4 if lanes > 16 else warps, num_stages=stages,
    )
    if parts is not None and merges is not None:  # to it, a sequence's tokens are more heads
        merge_pieces(parts, part_logs, merges, out, out_scale, programs, 0)
