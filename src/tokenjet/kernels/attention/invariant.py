"""Paged attention whose bits depend on a token's own sequence alone, in a prompt or a decode.

Runs of 256 keys are dealt in turn to 16 streams, by their positions. Each stream has a softmax of
its own, and the streams are folded in order. A prompt's program does all that itself. A decode
spreads the streams over programs, and a second kernel folds them. Both use one shape of tile, and
keys that a query cannot see change none of its bits.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, float32

from tokenjet.kernels.attention import prefill_hopper
from tokenjet.kernels.attention.prefill import tile_tokens
from tokenjet.kernels.attention.reference import attend_sequence
from tokenjet.kernels.attention.softmax import (
    absorb,
    dealt,
    fold,
    kernel_terms,
    outlast_previous,
    prefetch_cached,
    start_softmax,
    store_output,
)
from tokenjet.kernels.launch import (
    PREFETCH_BYTES,
    card,
    cdiv,
    jit,
    launch,
    let_next_start,
    tl,
    wait_for_inputs,
)
from tokenjet.ops import custom_op

_RUN, _STREAMS = 256, 16


@custom_op("tokenjet::invariant_attention", mutates_args=("out",))
def invariant_attention(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor | None, columns: int,
    tiles: Tensor | None, out: Tensor, sinks: Tensor | None, out_scale: Tensor | None, window: int,
    scale: float, k_scale: float, v_scale: float,
) -> None:
    """`verify_attention` on flat `rows` and `lengths`, and `prefill_attention` on `tiles`."""
    decodes = [] if lengths is None else zip(lengths.tolist(), rows.tolist(), strict=True)
    listed = [[i, min(length, 1), length, row] for i, (length, row) in enumerate(decodes)]
    for first, count, length, row in listed + ([] if tiles is None else tiles.tolist()):
        if count:
            own = slice(first, first + count)
            attend_sequence(
                qkv[own], cache, tables[row], length, out[own], sinks, out_scale, window, scale,
                k_scale, v_scale,
            )


@jit()
def _attend_stream(
    q: tl.tensor, position: tl.tensor, head: tl.tensor, sinks: tl.tensor, stream: tl.tensor,
    cache: tl.tensor, table: tl.tensor, first: tl.tensor, end: tl.tensor, reach: tl.tensor,
    scale: tl.tensor, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BN: tl.constexpr, RUN: tl.constexpr, STREAMS: tl.constexpr,
) -> tl.tensor:
    """The softmax over one stream's keys from `first` up to `end`. Other keys may be NaN."""
    d = tl.arange(0, q.shape[1])[None, :]
    acc, top, total = start_softmax(sinks, head, stream == 0, q.shape[1])
    begin = dealt(first // BN * BN, stream, RUN, STREAMS)
    for i in range(begin, dealt(end, stream, RUN, STREAMS), BN):
        key = (i // RUN * STREAMS + stream) * RUN + i % RUN + tl.arange(0, BN)
        held = tl.minimum(tl.maximum(key, first), end - 1).to(tl.uint32)
        block = tl.load(table + held // PAGE).to(tl.int64)
        at = cache + (block * (KV_HEADS * 2 * PAGE * SIZE) + held % PAGE * SIZE)[:, None] + d
        k, v = tl.load(at, d < SIZE, 0.0), tl.load(at + PAGE * SIZE, d < SIZE, 0.0)
        logits = tl.dot(q, k.to(q.dtype).T, input_precision="ieee")
        age = (position[:, None] - key[None, :]).to(tl.uint32)  # a later key's is huge
        logits = tl.where(age < reach.to(tl.uint32), logits, float("-inf"))
        acc, top, total = absorb(acc, top, total, logits, v.to(q.dtype), scale)
    return acc, top, total


@jit()
def _load_queries(
    qkv: tl.tensor, cache: tl.tensor, token: tl.tensor, head: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tensor:
    d = tl.arange(0, inside.shape[1])[None, :]
    q = tl.load(qkv + (token * WIDTH + head)[:, None] * SIZE + d, inside, 0.0)
    if cache.dtype.element_ty.is_fp8():
        q = q.to(tl.float16)  # the one type that FP8 widens to in a single instruction
    return q


@jit("window", "table_stride")
def _prompt_streams(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    sinks: tl.tensor, out_scale: tl.tensor, window: int, table_stride: int, scale: float,
    v_scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, RUN: tl.constexpr,
    STREAMS: tl.constexpr, PDL: tl.constexpr,
) -> None:
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + tl.program_id(1) * 4
    first_lane = tl.program_id(0) // KV_HEADS * BM
    offset, count, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = tables + tl.load(tile + 3) * table_stride
    wait_for_inputs(PDL)
    let_next_start(PDL)
    if first_lane < count * GROUP:
        lane, d = first_lane + tl.arange(0, BM), tl.arange(0, BD)[None, :]
        token, head = (offset + lane // GROUP).to(tl.int64), kv_head * GROUP + lane % GROUP
        inside = (lane < count * GROUP)[:, None] & (d < SIZE)
        q = _load_queries(qkv, cache, token, head, inside, (GROUP + 2) * KV_HEADS, SIZE)
        reach = tl.where(window > 0, window, length)
        first = tl.maximum(length - count + 1 - reach, 0)
        state = start_softmax(None, head, False, BD)
        for stream in range(tl.minimum(tl.cdiv(length, RUN), STREAMS)):
            state = fold(state, _attend_stream(
                q, length - count + lane // GROUP, head, sinks, stream,
                cache + kv_head * (2 * PAGE * SIZE), table, first, length, reach, scale, KV_HEADS,
                SIZE, PAGE, BN, RUN, STREAMS,
            ))
        at = out + (token * GROUP * KV_HEADS + head)[:, None] * SIZE + d
        store_output(at, state[0] * (v_scale / state[2])[:, None], inside, out_scale)


@jit("columns", "window", "table_stride", "ahead", "beside")
def _decode_streams(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    parts: tl.tensor, sums: tl.tensor, sinks: tl.tensor, columns: int, window: int,
    table_stride: int, ahead: int, beside: int, scale: float, v_scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, RUN: tl.constexpr, STREAMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    kv_head, piece = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    offset, every = tl.program_id(2) * columns, tl.arange(0, 16)
    let_next_start(PDL)
    lane, d = tl.program_id(0) // KV_HEADS * BM + tl.arange(0, BM), tl.arange(0, BD)[None, :]
    token, head = offset + lane // GROUP, kv_head * GROUP + lane % GROUP
    own = tl.load(lengths + token, lane < columns * GROUP, 0)
    length = tl.max(tl.load(lengths + offset + every, every < columns, 0))
    table = tables + tl.maximum(tl.load(rows + offset), 0) * table_stride
    reach = tl.where(window > 0, window, length)
    first = tl.maximum(tl.load(lengths + offset) - reach, 0)
    streams = tl.minimum(tl.cdiv(length, RUN), STREAMS)
    cache += kv_head * (2 * PAGE * SIZE)
    if PDL:
        stop = tl.minimum(tl.minimum((piece + 1) * RUN, first + ahead), length)
        prefetch_cached(cache, table, tl.maximum(piece * RUN, first), stop, KV_HEADS, SIZE, PAGE)
    if piece < streams:  # the others make room at once
        if beside == 0:
            wait_for_inputs(PDL)
        inside = (own > 0)[:, None] & (d < SIZE)
        q = _load_queries(qkv, cache, token, head, inside, (GROUP + 2) * KV_HEADS, SIZE)
        for stream in range(piece, streams, tl.num_programs(1)):
            acc, top, total = _attend_stream(
                q, own - 1, head, sinks, stream, cache, table, first, length, reach, scale,
                KV_HEADS, SIZE, PAGE, BN, RUN, STREAMS,
            )
            part = (token * STREAMS + stream) * (GROUP * KV_HEADS) + head
            tl.store(parts + part[:, None].to(tl.int64) * SIZE + d, acc, inside)
            tl.store(sums + 2 * part, top, own > 0)
            tl.store(sums + 2 * part + 1, total, own > 0)
    outlast_previous(PDL)


@jit()
def _fold_streams(
    parts: tl.tensor, sums: tl.tensor, lengths: tl.tensor, out: tl.tensor, out_scale: tl.tensor,
    v_scale: float, HEADS: tl.constexpr, SIZE: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr,
    RUN: tl.constexpr, STREAMS: tl.constexpr, PDL: tl.constexpr,
) -> None:
    token, head = tl.program_id(1).to(tl.int64), tl.program_id(0) * BH + tl.arange(0, BH)
    let_next_start(PDL)
    length, d = tl.load(lengths + token), tl.arange(0, BD)[None, :]
    wait_for_inputs(PDL)
    state = start_softmax(None, head, False, BD)
    for stream in tl.static_range(STREAMS):
        part, used = (token * STREAMS + stream) * HEADS + head, head < HEADS
        used &= stream * RUN < length
        acc = tl.load(parts + part[:, None] * SIZE + d, used[:, None] & (d < SIZE), 0.0)
        top, total = tl.load(sums + 2 * part, used, -1e30), tl.load(sums + 2 * part + 1, used, 0.0)
        state = fold(state, (acc, top, total))
    at = out + (token * HEADS + head)[:, None] * SIZE + d
    if length > 0:
        inside = (head < HEADS)[:, None] & (d < SIZE)
        store_output(at, state[0] * (v_scale / state[2])[:, None], inside, out_scale)


def _tile(qkv: Tensor, size: int) -> dict[str, Any]:
    """A prompt's program holds two outputs, which must fit its registers."""
    if size <= 128 and qkv.element_size() == 2:
        # With five stages a tile loads while the last is multiplied, and two programs fit an SM.
        return {"BM": 64, "BN": 64, "num_stages": 5 if card(qkv).shared_bytes >= 200 << 10 else 3}
    side = 32 if size * qkv.element_size() <= 512 else 16
    return {"BM": side, "BN": side, "num_stages": 2}


def _count_pieces(cache: Tensor, sequences: int) -> int:
    """The programs that share a sequence's streams. A short one leaves some idle, at a cost."""
    waves = 8 * card(cache).multiprocessors
    return min(max(waves // (sequences * cache.shape[1]), 4), _STREAMS)


@invariant_attention.register_kernel("cuda")
def invariant_attention_triton(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor | None, columns: int,
    tiles: Tensor | None, out: Tensor, sinks: Tensor | None, out_scale: Tensor | None, window: int,
    scale: float, k_scale: float, v_scale: float,
) -> None:
    terms: dict[str, Any] = kernel_terms(cache, out, scale, k_scale, v_scale)
    kv_heads, group, size = terms["KV_HEADS"], terms["GROUP"], terms["SIZE"]
    terms, tile = terms | {"RUN": _RUN, "STREAMS": _STREAMS}, _tile(qkv, terms["BD"])
    if tiles is not None:
        args = cache, tables, tiles, out, sinks, out_scale
        if size <= 128 and not window and sinks is None and prefill_hopper.suits(qkv, group, size):
            prefill_hopper.run(qkv, *args, None, tables.stride(0), **terms, BN=tile["BN"])
        else:
            blocks = kv_heads * cdiv(tile_tokens(qkv, group, size) * group, tile["BM"])
            launch(
                _prompt_streams, (blocks, len(tiles)), qkv, *args, window, tables.stride(0),
                **terms, **tile,
            )
    if lengths is not None:
        tokens, heads, sequences = len(rows), kv_heads * group, len(rows) // columns
        parts = qkv.new_empty((tokens, _STREAMS, heads, size), dtype=float32)
        sums = parts.new_empty((tokens, _STREAMS, heads, 2))
        ahead = PREFETCH_BYTES // (sequences * kv_heads * 2 * size * cache.element_size())
        blocks = kv_heads * cdiv(columns * group, tile["BM"])
        launch(
            _decode_streams, (blocks, _count_pieces(cache, sequences), sequences), qkv, cache,
            tables, rows, lengths, parts, sums, sinks, columns, window, tables.stride(0),
            ahead // 64 * 64, int(tiles is not None), **terms, **tile,
        )
        folded = cdiv(512, terms["BD"])
        launch(
            _fold_streams, (cdiv(heads, folded), tokens), parts, sums, lengths, out, out_scale,
            terms["v_scale"], HEADS=heads, SIZE=size, BH=folded, BD=terms["BD"], RUN=_RUN,
            STREAMS=_STREAMS,
        )
