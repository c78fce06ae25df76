"""Paged attention for sequences that add one token. `attention` describes the arguments."""

from __future__ import annotations

from torch import Tensor, float32

from tokenjet.kernels import attention
from tokenjet.kernels.attention import attend_cached, prefetch_cached, start_softmax, store_output
from tokenjet.kernels.attention_tiles import MAX_SPLITS, keys_ahead, tile_for
from tokenjet.kernels.launch import jit, launch, let_next_start, power_of_two, tl, wait_for_inputs
from tokenjet.ops import custom_op


@custom_op("tokenjet::decode_attention", mutates_args=("out",))
def decode_attention(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
    span: Tensor, splits: int,
) -> None:
    """Write `out[i]` for token i of sequence i. A length of 0 is padding, and writes nothing.

    To fill the GPU from a small batch, a sequence's keys are shared among up to `splits`
    programs, each taking at least `span[0]` of them.
    """
    for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        if length:
            attention.reference(
                qkv[i : i + 1], cache, tables[row], length, out[i : i + 1], sinks, out_scale,
                window, k_scale, v_scale,
            )


@jit()
def _share(
    length: tl.tensor, window: tl.tensor, span: tl.tensor, splits: tl.tensor
) -> tl.tensor:
    """A sequence's first visible key, and how many keys each of its programs takes."""
    oldest = tl.where(window > 0, tl.maximum(length - window, 0), 0)
    return oldest, tl.cdiv(tl.maximum(tl.cdiv(length - oldest, splits), tl.load(span)), 64) * 64


@jit("window", "table_stride", "ahead")
def _decode(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    out: tl.tensor, sinks: tl.tensor, out_scale: tl.tensor, span: tl.tensor, parts: tl.tensor,
    part_logs: tl.tensor, window: int, table_stride: int, ahead: int, scale: float,
    v_scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, BD: tl.constexpr, BG: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # One tile holds all the query heads of a KV head, so its keys are read once.
    kv_head, sequence, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    let_next_start(PDL)
    length, row = tl.load(lengths + sequence), tl.load(rows + sequence)
    oldest, share = _share(length, window, span, tl.num_programs(2))
    first = oldest + split * share
    member, d = tl.arange(0, BG), tl.arange(0, BD)[None, :]
    head = kv_head * GROUP + tl.minimum(member, GROUP - 1)
    acc, top, total = start_softmax(sinks, head, split == 0, BD)
    end = tl.minimum(first + share, length)
    cache, table = cache + kv_head * (2 * PAGE * SIZE), tables + row * table_stride
    if PDL:
        prefetch_cached(cache, table, first, tl.minimum(first + ahead, end), KV_HEADS, SIZE, PAGE)
    wait_for_inputs(PDL)
    if first < length:
        inside = (member < GROUP)[:, None] & (d < SIZE)
        q_at = qkv + (sequence * (GROUP + 2) * KV_HEADS + head[:, None]) * SIZE + d
        q = tl.load(q_at, inside, 0.0)
        acc, top, total = attend_cached(
            acc, top, total, q, None, cache, table, first, end, scale, KV_HEADS, SIZE, PAGE, BN
        )
        acc *= (v_scale / total)[:, None]
        index = sequence * GROUP * KV_HEADS + head
        if parts is None:
            store_output(out + index[:, None] * SIZE + d, acc, inside, out_scale)
        else:
            index = index * tl.num_programs(2) + split
            tl.store(parts + index[:, None] * SIZE + d, acc, inside)
            tl.store(part_logs + index, top + tl.log2(total), member < GROUP)


@jit("window", "splits")
def _merge(
    parts: tl.tensor, part_logs: tl.tensor, lengths: tl.tensor, out: tl.tensor,
    out_scale: tl.tensor, span: tl.tensor, window: int, splits: int,
    SIZE: tl.constexpr, BD: tl.constexpr, BS: tl.constexpr, PDL: tl.constexpr,
) -> None:
    index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    let_next_start(PDL)
    length = tl.load(lengths + tl.program_id(1))
    oldest, share = _share(length, window, span, splits)
    split, d = tl.arange(0, BS)[:, None], tl.arange(0, BD)[None, :]
    used = split * share < length - oldest
    wait_for_inputs(PDL)
    logs = tl.load(part_logs + index * splits + split, used, -1e30)
    values = tl.load(parts + (index * splits + split) * SIZE + d, used & (d < SIZE), 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(values * weights, 0, keep_dims=True) / tl.sum(weights)
    store_output(out + index * SIZE + d, merged, (d < SIZE) & (length > 0), out_scale)


@decode_attention.register_kernel("cuda")
def decode_attention_triton(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
    span: Tensor, splits: int,
) -> None:
    terms = attention.kernel_terms(cache, out, k_scale, v_scale)
    count, kv_heads, size = len(rows), terms["KV_HEADS"], terms["SIZE"]
    heads = out.shape[1] // size
    keys, warps, stages = tile_for(cache, count)
    parts = part_logs = None
    if splits > 1:
        parts = qkv.new_empty((count, heads, splits, size), dtype=float32)
        part_logs = qkv.new_empty((count, heads, splits), dtype=float32)
    launch(
        _decode, (kv_heads, count, splits), qkv, cache, tables, rows, lengths, out, sinks,
        out_scale, span, parts, part_logs, window, tables.stride(0),
        keys_ahead(cache, count, splits), **terms, BG=max(power_of_two(terms["GROUP"]), 16),
        BN=keys, num_warps=warps, num_stages=stages,
    )
    if parts is not None:
        launch(
            _merge, (heads, count), parts, part_logs, lengths, out, out_scale, span, window,
            splits, SIZE=size, BD=terms["BD"], BS=8 if splits <= 8 else MAX_SPLITS,
        )
