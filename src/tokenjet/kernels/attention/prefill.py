"""Causal attention for sequences that add many tokens, cut into tiles by the host."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.kernels.attention import prefill_hopper, widen
from tokenjet.kernels.attention.reference import attend_sequence
from tokenjet.kernels.attention.softmax import (
    attend_cached,
    kernel_terms,
    start_softmax,
    store_output,
)
from tokenjet.kernels.launch import (
    card,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.ops import custom_op

Ints = NDArray[np.int32]


@custom_op("tokenjet::prefill_attention", mutates_args=("out",))
def prefill_attention(
    qkv: Tensor, cache: Tensor, tables: Tensor, tiles: Tensor, out: Tensor, sinks: Tensor | None,
    out_scale: Tensor | None, window: int, scale: float, k_scale: float, v_scale: float,
) -> None:
    """Write the tokens of `out` that `tiles [n, 4]` lists, as `list_tiles` makes it.

    A tile is its first token's index, its number of tokens, its sequence's length at its last
    token, and that sequence's row. Tiles of no tokens are padding, and come last.
    """
    for first, count, length, row in tiles.tolist():
        if count:
            tokens = slice(first, first + count)
            attend_sequence(
                qkv[tokens], cache, tables[row], length, out[tokens], sinks, out_scale, window,
                scale, k_scale, v_scale,
            )


def list_tiles(firsts: Ints, counts: Ints, starts: Ints, rows: Ints, tile_tokens: int) -> Ints:
    """Cut chunks of `counts` tokens, from positions `starts`, into tiles. The longest is first."""
    chunks = zip(firsts.tolist(), counts.tolist(), starts.tolist(), rows.tolist(), strict=True)
    tiles = [
        (first + done, taken := min(count - done, tile_tokens), start + done + taken, row)
        for first, count, start, row in chunks for done in range(0, count, tile_tokens)
    ]
    return np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int32).reshape(-1, 4)


@jit("window", "table_stride")
def _prefill(
    qkv: tl.tensor, cache: tl.tensor, tables: tl.tensor, tiles: tl.tensor, out: tl.tensor,
    sinks: tl.tensor, out_scale: tl.tensor, window: int | None, table_stride: int, scale: float,
    v_scale: float, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # A tile holds all the query heads of a KV head for a few tokens, so little of it is masked.
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + tl.program_id(0) // KV_HEADS * 4
    first, count, length = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = tables + tl.load(tile + 3) * table_stride
    wait_for_inputs(PDL)
    let_next_start(PDL)
    if count > 0:
        lane, d = tl.arange(0, BM), tl.arange(0, BD)[None, :]
        token, head = (first + lane // GROUP).to(tl.int64), kv_head * GROUP + lane % GROUP
        inside = (lane // GROUP < count)[:, None] & (d < SIZE)
        q = tl.load(qkv + (token * (GROUP + 2) * KV_HEADS + head)[:, None] * SIZE + d, inside, 0.0)
        reach = length if window is None else window
        acc, top, total = start_softmax(sinks, head, True, BD)
        acc, top, total = attend_cached(
            acc, top, total, q, length - count + lane // GROUP, reach,
            cache + kv_head * (2 * PAGE * SIZE), table, tl.maximum(length - count + 1 - reach, 0),
            length, scale, KV_HEADS, SIZE, PAGE, BN,
        )
        at = out + (token * GROUP * KV_HEADS + head)[:, None] * SIZE + d
        store_output(at, acc * (v_scale / total)[:, None], inside, out_scale)


def _tile_shape(qkv: Tensor, group: int, size: int) -> tuple[int, int]:
    """The portable kernel's query rows and keys."""
    key_bytes = power_of_two(size) * qkv.element_size()
    if key_bytes > 256 or qkv.element_size() == 4:
        return max(32, power_of_two(group)), 32 if key_bytes <= 512 else 16
    return max(64, power_of_two(group)), 64


def tile_tokens(qkv: Tensor, group: int, size: int) -> int:
    """The most tokens of a tile, where `group` query heads share a KV head."""
    if not card(qkv).capability:
        return 1 << 30
    if prefill_hopper.suits(qkv, group, size):
        return prefill_hopper.tile_rows(size) // group
    return _tile_shape(qkv, group, size)[0] // group


@prefill_attention.register_kernel("cuda")
def prefill_attention_triton(
    qkv: Tensor, cache: Tensor, tables: Tensor, tiles: Tensor, out: Tensor, sinks: Tensor | None,
    out_scale: Tensor | None, window: int, scale: float, k_scale: float, v_scale: float,
) -> None:
    terms = kernel_terms(cache, out, scale, k_scale, v_scale)
    rest = out, sinks, out_scale, window or None
    if prefill_hopper.suits(qkv, terms["GROUP"], terms["SIZE"]):
        parts: tuple[widen.Part, ...] = (widen.Part(cache, tables, tiles),)
        if widen.pays(qkv, cache, window):
            parts = widen.part(cache, tables, tiles, qkv.dtype)
        for pages, table, own in parts:
            prefill_hopper.run(qkv, pages, table, own, *rest, table.stride(0), **terms)
    else:
        args = qkv, cache, tables, tiles, *rest, tables.stride(0)
        rows, keys = _tile_shape(qkv, terms["GROUP"], terms["SIZE"])
        grid = (len(tiles) * terms["KV_HEADS"],)
        launch(_prefill, grid, *args, **terms, BM=rows, BN=keys, num_stages=2)
