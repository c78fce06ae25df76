"""Causal attention for sequences that add many tokens. `attention` describes the arguments."""

from __future__ import annotations

from torch import Tensor

from tokenjet.kernels import attention
from tokenjet.kernels.attention import absorb, attend_cached, start_softmax, store_output
from tokenjet.kernels.launch import (
    TensorDescriptor,
    card,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.ops import custom_op


@custom_op("tokenjet::prefill_attention", mutates_args=("out",))
def prefill_attention(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
    offsets: Tensor, skip: int,
) -> None:
    """Write `out[offsets[i] : offsets[i + 1]]` for each sequence i but the first `skip`.

    Those have one token each, and are `decode_attention`'s.
    """
    bounds = offsets.tolist()
    for i in range(skip, len(rows)):
        tokens = slice(bounds[i], bounds[i + 1])
        attention.reference(
            qkv[tokens], cache, tables[rows[i]], int(lengths[i]), out[tokens], sinks, out_scale,
            window, k_scale, v_scale,
        )


@jit()
def _find_tile(
    tile: tl.tensor, offsets: tl.tensor, skip: tl.tensor, count: tl.tensor, TOKENS: tl.constexpr
) -> tl.tensor:
    """The sequence that owns `tile`. Each is given one spare tile, which spares a prefix sum."""
    sequence = skip - 1
    for start in range(skip, count, 128):
        i = start + tl.arange(0, 128)
        first_tile = (tl.load(offsets + i, i < count, 0) - skip) // TOKENS + i - skip
        sequence += tl.sum(((first_tile <= tile) & (i < count)).to(tl.int32))
    return sequence


@jit("window", "table_stride", "skip", "count")
def _prefill(
    qkv: tl.tensor, qkv_tiles: tl.tensor, cache: tl.tensor, tables: tl.tensor, rows: tl.tensor,
    lengths: tl.tensor, offsets: tl.tensor, out: tl.tensor, sinks: tl.tensor, out_scale: tl.tensor,
    window: int, table_stride: int, skip: int, count: int, scale: float, v_scale: float,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, WINDOWED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    # A tile holds all the query heads of a KV head for a few tokens, so little of it is masked.
    TOKENS: tl.constexpr = BM // GROUP
    WIDTH: tl.constexpr = (GROUP + 2) * KV_HEADS * SIZE
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the longest rows first
    sequence = _find_tile(tile, offsets, skip, count, TOKENS)
    offset = tl.load(offsets + sequence)
    added = tl.load(offsets + sequence + 1) - offset
    past = tl.load(lengths + sequence) - added
    table = tables + tl.load(rows + sequence) * table_stride
    begin = (tile - (offset - skip) // TOKENS - sequence + skip) * TOKENS
    wait_for_inputs(PDL)
    let_next_start(PDL)
    if begin < added:
        end = tl.minimum(begin + TOKENS, added)
        lane, d = tl.arange(0, BM), tl.arange(0, BD)[None, :]
        token, head = begin + lane // GROUP, kv_head * GROUP + lane % GROUP
        inside = (token < end)[:, None] & (d < SIZE)
        chunk = qkv + offset.to(tl.int64) * WIDTH
        q = tl.load(chunk + (token * WIDTH + head * SIZE)[:, None] + d, inside, 0.0)
        acc, top, total = start_softmax(sinks, head, True, BD)

        first, oldest = 0, None  # counted from this step's first token
        if WINDOWED:
            first, oldest = begin + 1 - window, past + token + 1 - window
        acc, top, total = attend_cached(
            acc, top, total, q, oldest, cache + kv_head * (2 * PAGE * SIZE), table,
            tl.maximum(past + first, 0) if WINDOWED else 0, past, scale, KV_HEADS, SIZE, PAGE, BN,
        )

        # This step's own keys are read from qkv, where they are neither paged nor in FP8.
        first = tl.maximum(first, 0)
        k_column = (GROUP * KV_HEADS + kv_head) * SIZE
        if qkv_tiles is not None:
            first = (begin + 1) // BN * BN
            for start in range(0, first, BN):
                k = qkv_tiles.load([offset + start, k_column])
                v = qkv_tiles.load([offset + start, k_column + KV_HEADS * SIZE])
                acc, top, total = absorb(acc, top, total, tl.dot(q, k.T), v, scale)
        for start in tl.range(first, end, BN, num_stages=None if qkv_tiles is None else 1):
            key = start + tl.arange(0, BN)
            at, held = chunk + key[:, None] * WIDTH + k_column + d, (key < end)[:, None]
            if BD != SIZE:
                held &= d < SIZE
            k, v = tl.load(at, held, 0.0), tl.load(at + KV_HEADS * SIZE, held, 0.0)
            logits = tl.dot(q, k.T, input_precision="ieee")
            if WINDOWED:
                behind = token[:, None] - key[None, :]
                logits = tl.where((behind >= 0) & (behind < window), logits, float("-inf"))
            elif start + BN > begin + 1:
                logits = tl.where(token[:, None] >= key[None, :], logits, float("-inf"))
            acc, top, total = absorb(acc, top, total, logits, v, scale)

        index = (offset + token).to(tl.int64) * (GROUP * KV_HEADS) + head
        acc *= (v_scale / total)[:, None]
        store_output(out + index[:, None] * SIZE + d, acc, inside, out_scale)


def tile_for(qkv: Tensor, size: int) -> tuple[int, int, int, int, bool]:
    """Query rows and keys a tile, warps, pipeline stages, and whether keys come by TMA."""
    key_bytes = power_of_two(size) * qkv.element_size()
    if key_bytes > 256 or qkv.element_size() == 4:
        return 32, 32 if key_bytes <= 512 else 16, 4, 2, False
    if card(qkv).capability != 90:
        return 64, 64, 4, 2, False
    # Small tiles let several programs share an SM, so one's softmax hides behind another's GEMM.
    return 64, 64, 4, 3, size == 128


@prefill_attention.register_kernel("cuda")
def prefill_attention_triton(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
    offsets: Tensor, skip: int,
) -> None:
    terms = attention.kernel_terms(cache, out, k_scale, v_scale)
    queries, keys, warps, stages, tma = tile_for(qkv, terms["SIZE"])
    queries = max(queries, power_of_two(terms["GROUP"]))
    tiles = (len(qkv) - skip) // (queries // terms["GROUP"]) + len(rows) - skip
    qkv_tiles = None
    if tma and not window:
        qkv_tiles = TensorDescriptor.from_tensor(qkv, [keys, terms["SIZE"]])
    launch(
        _prefill, (tiles * terms["KV_HEADS"],), qkv, qkv_tiles, cache, tables, rows, lengths,
        offsets, out, sinks, out_scale, window, tables.stride(0), skip, len(rows), **terms,
        BM=queries, BN=keys, WINDOWED=window > 0, num_warps=warps, num_stages=stages,
    )
