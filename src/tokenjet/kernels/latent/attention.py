"""Attention over cached latents: one op for sequences that add a token, and one for prompts.

`q [tokens, heads · rank]` has absorbed the keys' up-projection, and `turning [tokens, heads, rope]`
is the rest of the queries, not yet rotated. `gain [rank]` is that of the latents' norm. `out` is
as `q`, and still lacks the values' up-projection. The lists are those of `kernels.attention`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tokenjet.kernels.attention.decode import merge_pieces, store_part
from tokenjet.kernels.latent import attention_hopper
from tokenjet.kernels.latent.cache import load_turned, turn
from tokenjet.kernels.latent.work import find_work, own_lengths
from tokenjet.kernels.launch import (
    card,
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    prefetch,
    tl,
    wait_for_inputs,
)
from tokenjet.ops import custom_op

_TILE_TOKENS = 16
_MOST_LOGITS = 1 << 24  # that the reference holds at once


def _attend_sequence(
    q: Tensor, turning: Tensor, gain: Tensor, cos_sin: Tensor, cache: Tensor, table: Tensor,
    length: int, out: Tensor, interleaved: bool, scale: float,
) -> None:
    """Attend from the last `len(q)` tokens of one sequence."""
    (count, heads, _), rank = turning.shape, len(gain)
    cached = cache[table[: cdiv(length, cache.shape[3])]].flatten(0, 3)[:length].float()
    turned = turn(turning, cos_sin[length - count : length], interleaved)
    queries = torch.cat((q.view(count, heads, rank).float() * gain, turned), 2) * scale
    keys, step = torch.arange(length, device=q.device), cdiv(_MOST_LOGITS, heads * length)
    for start in range(0, count, step):
        some, end = slice(start, start + step), min(length - count + start + step, length)
        later = keys[:end] > keys[-count:][some, None, None]
        weights = (queries[some] @ cached[:end].t()).masked_fill_(later, -math.inf).softmax(2)
        out[some] = (weights @ cached[:end, :rank] * gain).flatten(1)


@custom_op("tokenjet::latent_decode", mutates_args=("out",))
def latent_decode(
    q: Tensor, turning: Tensor, gain: Tensor, cos_sin: Tensor, cache: Tensor, tables: Tensor,
    rows: Tensor, lengths: Tensor, pieces: Tensor | None, merges: Tensor | None, out: Tensor,
    interleaved: bool, scale: float,
) -> None:
    """`rows` and `lengths` are `[sequences, columns]`: for a token, and for any drafts after it.

    A length of 0 is padding, and writes nothing.
    """
    for i, (row, own) in enumerate(zip(rows[:, 0].tolist(), lengths.tolist(), strict=True)):
        if count := len(own) - own.count(0):
            tokens = slice(i * len(own), i * len(own) + count)
            _attend_sequence(
                q[tokens], turning[tokens], gain, cos_sin, cache, tables[row], max(own),
                out[tokens], interleaved, scale,
            )


@custom_op("tokenjet::latent_prefill", mutates_args=("out",))
def latent_prefill(
    q: Tensor, turning: Tensor, gain: Tensor, cos_sin: Tensor, cache: Tensor, tables: Tensor,
    tiles: Tensor, out: Tensor, interleaved: bool, scale: float,
) -> None:
    """Write the tokens of `out` that `tiles` lists, none with more than `tile_tokens`."""
    for first, count, length, row in tiles.tolist():
        if count:
            tokens = slice(first, first + count)
            _attend_sequence(
                q[tokens], turning[tokens], gain, cos_sin, cache, tables[row], length, out[tokens],
                interleaved, scale,
            )


def tile_tokens(q: Tensor) -> int:
    return _TILE_TOKENS if card(q).capability else 1 << 30


@jit()
def _locate(
    cache: tl.tensor, table: tl.tensor, key: tl.tensor, end: tl.tensor, SIZE: tl.constexpr,
    PAGE: tl.constexpr,
) -> tl.tensor:
    held = tl.minimum(key, end - 1).to(tl.uint32)  # what lies past the end may be NaN
    return cache + (tl.load(table + held // PAGE).to(tl.int64) * PAGE + held % PAGE)[:, None] * SIZE


@jit()
def _attend(
    q: tl.tensor, turning: tl.tensor, gain: tl.tensor, cos_sin: tl.tensor, cache: tl.tensor,
    table: tl.tensor, query: tl.tensor, own: tl.tensor, first: tl.tensor, end: tl.tensor,
    scale: tl.tensor, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, RANK: tl.constexpr,
    ROPE: tl.constexpr, PAGE: tl.constexpr, BD: tl.constexpr, BR: tl.constexpr, BN: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> tl.tensor:
    """The running softmax of each `query`, over the keys from `first` to `end` and `own` length."""
    d, r, live = tl.arange(0, BD)[None, :], tl.arange(0, BR)[None, :], (own > 0)[:, None]
    gains = tl.load(gain + d, d < RANK, 0.0).to(tl.float32)
    absorbed = tl.load(q + query[:, None] * RANK + d, live & (d < RANK), 0.0).to(tl.float32) * gains
    angles = cos_sin + (own[:, None] - 1) * ROPE
    turned = load_turned(turning + query[:, None] * STRIDE, angles, r, live, ROPE, INTERLEAVED)
    TYPE: tl.constexpr = tl.float16 if cache.dtype.element_ty.is_fp8() else q.dtype.element_ty
    BYTES: tl.constexpr = (RANK + ROPE) * cache.dtype.element_ty.primitive_bitwidth // 8
    absorbed, turned = absorbed.to(TYPE).T, turned.to(TYPE).T
    # Both products are transposed: Hopper's have 64 rows or more, and a model may have few heads.
    acc = tl.zeros((BD, own.shape[0]), tl.float32)
    top, total = tl.full(own.shape, -1e30, tl.float32), tl.zeros(own.shape, tl.float32)
    seen = tl.minimum(own, end)[None, :]
    for start in range(first, end, BN):
        key = start + tl.arange(0, BN)
        at = _locate(cache, table, key, end, RANK + ROPE, PAGE)
        if PREFETCH:  # the next tile's copy starts only when this one's products have ended
            ahead = _locate(cache, table, key + BN, end, RANK + ROPE, PAGE)
            prefetch(ahead, tl.arange(0, 32)[None, :], BYTES)  # fewer lines stop the pipelining
        latents = tl.load(at + d, d < RANK, 0.0).to(TYPE)
        logits = tl.dot(tl.load(at + RANK + r, r < ROPE, 0.0).to(TYPE), turned, None, "ieee")
        logits = tl.dot(latents, absorbed, logits, "ieee")
        logits = tl.where(key[:, None] < seen, logits * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 0))
        weights, decay, top = tl.exp2(logits - new_top[None, :]), tl.exp2(top - new_top), new_top
        total = total * decay + tl.sum(weights, 0)
        acc = tl.dot(latents.T, weights.to(TYPE), acc * decay[None, :], "ieee")
    return acc.T * gains, top, total


@jit("table_stride", "columns")
def _latent_attention(
    q: tl.tensor, turning: tl.tensor, gain: tl.tensor, cos_sin: tl.tensor, cache: tl.tensor,
    tables: tl.tensor, tiles: tl.tensor, rows: tl.tensor, lengths: tl.tensor, pieces: tl.tensor,
    out: tl.tensor, parts: tl.tensor, part_logs: tl.tensor, table_stride: int, columns: int,
    scale: float, HEADS: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
    RANK: tl.constexpr, PAGE: tl.constexpr, ROPE: tl.constexpr, BD: tl.constexpr, BR: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    first_lane = tl.program_id(0) * BM
    work, merged = find_work(tiles, rows, lengths, pieces, columns, HEADS, BM)
    token, count, _, row, first, end = work
    wait_for_inputs(PDL)
    if first_lane < count * HEADS:
        lane, d = first_lane + tl.arange(0, BM), tl.arange(0, BD)[None, :]
        query, own = token.to(tl.int64) * HEADS + lane, own_lengths(work, lane, HEADS)
        acc, top, total = _attend(
            q, turning, gain, cos_sin, cache, tables + row * table_stride, query, own, first, end,
            scale, STRIDE, INTERLEAVED, RANK, ROPE, PAGE, BD, BR, BN, tiles is None,
        )
        if not merged:
            values = (acc * (1 / tl.maximum(total, 1e-30))[:, None]).to(out.dtype.element_ty)
            tl.store(out + query[:, None] * RANK + d, values, (own > 0)[:, None] & (d < RANK))
        elif parts is not None:
            part = tl.program_id(1) * columns * HEADS + lane
            store_part(parts, part_logs, part, acc, top, total, own > 0, RANK)


def _tile_for(q: Tensor, rank: int, rope: int) -> tuple[Any, int, dict[str, Any]]:
    """The kernel, the queries of a program, and its other options."""
    if attention_hopper.suits(q, rank, rope):
        return attention_hopper.latent_hopper, attention_hopper.QUERIES, {}
    # The largest that fits the registers and every card's shared memory, at a rank of 512.
    keys, warps, stages = (16, 8, 1) if q.element_size() == 4 else (32, 4, 2)
    return _latent_attention, 16, dict(
        ROPE=rope, BD=max(power_of_two(rank), 16), BR=max(power_of_two(rope), 16), BM=16, BN=keys,
        num_warps=warps, num_stages=stages,
    )


def _launch(
    inputs: tuple[Tensor, ...], lists: tuple[Tensor | None, ...],
    outputs: tuple[Tensor | None, ...], programs: int, tokens: int, interleaved: bool, scale: float,
) -> None:
    """For each of `programs` tiles or pieces, with up to `tokens` tokens."""
    q, turning, gain, _, cache, tables = inputs
    _, heads, rope = turning.shape
    kernel, queries, options = _tile_for(q, len(gain), rope)
    # Programs with the same keys run side by side, so all but the first find them in L2.
    launch(
        kernel, (cdiv(tokens * heads, queries), programs), *inputs, *lists, *outputs,
        tables.stride(0), tokens, scale * math.log2(math.e), HEADS=heads,
        STRIDE=turning.stride(0) // heads, INTERLEAVED=interleaved, RANK=len(gain),
        PAGE=cache.shape[3], **options,
    )


@latent_decode.register_kernel("cuda")
def latent_decode_triton(
    q: Tensor, turning: Tensor, gain: Tensor, cos_sin: Tensor, cache: Tensor, tables: Tensor,
    rows: Tensor, lengths: Tensor, pieces: Tensor | None, merges: Tensor | None, out: Tensor,
    interleaved: bool, scale: float,
) -> None:
    (programs, columns), parts, part_logs = rows.shape, None, None
    if pieces is not None:
        programs = len(pieces)
        parts = q.new_empty((programs, columns * turning.shape[1], len(gain)), dtype=torch.float32)
        part_logs = parts.new_empty(parts.shape[:2])
    inputs, lists = (q, turning, gain, cos_sin, cache, tables), (None, rows, lengths, pieces)
    _launch(inputs, lists, (out, parts, part_logs), programs, columns, interleaved, scale)
    if parts is not None and merges is not None:
        merge_pieces(parts, part_logs, merges, out, None, programs, 0)


@latent_prefill.register_kernel("cuda")
def latent_prefill_triton(
    q: Tensor, turning: Tensor, gain: Tensor, cos_sin: Tensor, cache: Tensor, tables: Tensor,
    tiles: Tensor, out: Tensor, interleaved: bool, scale: float,
) -> None:
    inputs, lists = (q, turning, gain, cos_sin, cache, tables), (tiles, None, None, None)
    _launch(inputs, lists, (out, None, None), len(tiles), _TILE_TOKENS, interleaved, scale)
