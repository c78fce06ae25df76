"""Around a step with drafts: lay out a drafter's inputs, and keep the drafts that stand.

Each sequence has the same number of columns: its last token, and then its drafts.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tokenjet.core.step import NO_TOKEN, REJECTED
from tokenjet.kernels.launch import cdiv, jit, launch, power_of_two, tl
from tokenjet.ops import custom_op

Placed = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


@custom_op("tokenjet::take_column", mutates_args=("token_ids",))
def take_column(
    token_ids: Tensor, rows: Tensor, ends: Tensor, counts: Tensor, last_tokens: Tensor, column: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Write each row's last token to this column, if a draft is to follow it.

    Sequence i uses `counts[i]` of its columns, which all end at the length `ends[i]`. Returns the
    tokens and their rows, both -1 for the other sequences, their positions, and the next positions.
    """
    wanted, positions = counts > column + 1, ends - token_ids.shape[1] + column
    ids = last_tokens[rows].where(wanted, -1)
    token_ids[:, column] = ids.where(wanted, token_ids[:, column])
    return ids, rows.where(wanted, -1), positions, positions + 1


@take_column.register_fake
def _(
    token_ids: Tensor, rows: Tensor, ends: Tensor, counts: Tensor, last_tokens: Tensor, column: int
) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(rows) for _ in range(4))


@jit("column", "columns", "count", "stride")
def _take_column(
    token_ids: tl.tensor, rows: tl.tensor, ends: tl.tensor, counts: tl.tensor,
    last_tokens: tl.tensor, ids: tl.tensor, own_rows: tl.tensor, positions: tl.tensor,
    nexts: tl.tensor, column: int, columns: int, count: int, stride: int, BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wanted = tl.load(counts + i, i < count, 0) > column + 1
    row, position = tl.load(rows + i, wanted, -1), tl.load(ends + i, i < count) - columns + column
    token = tl.load(last_tokens + row * stride, wanted, -1)
    tl.store(token_ids + i * columns + column, token, wanted)
    tl.store(ids + i, token, i < count)
    tl.store(own_rows + i, row, i < count)
    tl.store(positions + i, position, i < count)
    tl.store(nexts + i, position + 1, i < count)


@take_column.register_kernel("cuda")
def take_column_triton(
    token_ids: Tensor, rows: Tensor, ends: Tensor, counts: Tensor, last_tokens: Tensor, column: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ids, own_rows, positions, nexts = (torch.empty_like(rows) for _ in range(4))
    launch(
        _take_column, (cdiv(len(rows), 128),), token_ids, rows, ends, counts, last_tokens, ids,
        own_rows, positions, nexts, column, token_ids.shape[1], len(rows), last_tokens.stride(0),
        BLOCK=128,
    )
    return ids, own_rows, positions, nexts


def _empty_inputs(token_ids: Tensor, tables: Tensor, embeddings: Tensor) -> Placed:
    count = token_ids.numel()
    positions, rows, lengths = (token_ids.new_empty(count) for _ in range(3))
    # Each group's slots start on a 16-byte boundary, or kernels would be compiled twice.
    slots = token_ids.new_empty((tables.shape[1], cdiv(count, 4) * 4))
    return embeddings.new_empty((count, embeddings.shape[1])), positions, slots, rows, lengths


@custom_op("tokenjet::place_tokens")
def place_tokens(
    token_ids: Tensor, rows: Tensor, starts: Tensor, shift: int, tables: Tensor,
    embeddings: Tensor, block_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As `prepare_inputs`, and then each token's row, and its sequence's length up to it.

    `token_ids[i, j]` stands at position `starts[i] + shift + j` of `rows[i]`. A negative id and
    all behind it are padding, as is a token before position 0: its row is -1 and its length 0.
    """
    slots, count = _empty_inputs(token_ids, tables, embeddings)[2].fill_(-1), token_ids.numel()
    columns = torch.arange(token_ids.shape[1], dtype=torch.int32, device=rows.device)
    positions = (starts[:, None] + shift + columns).flatten()
    live = (token_ids.cummin(1).values.flatten() >= 0) & (positions >= 0)
    positions, rows = positions * live, rows.repeat_interleave(len(columns))
    blocks = tables[rows, :, positions // block_size].t()
    slots[:, :count] = (blocks * block_size + positions % block_size).where(live, -1)
    hidden = embeddings[token_ids.flatten() * live].masked_fill(~live[:, None], 0)
    return hidden, positions, slots, rows.where(live, -1), (positions + 1) * live


@place_tokens.register_fake
def _(
    token_ids: Tensor, rows: Tensor, starts: Tensor, shift: int, tables: Tensor,
    embeddings: Tensor, block_size: int,
) -> Placed:
    return _empty_inputs(token_ids, tables, embeddings)


@jit("shift", "tokens", "columns", "id_stride", "row_stride", "group_stride")
def _place(
    token_ids: tl.tensor, rows: tl.tensor, starts: tl.tensor, tables: tl.tensor,
    embeddings: tl.tensor, hidden: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    token_rows: tl.tensor, lengths: tl.tensor, shift: int, tokens: int, columns: int,
    id_stride: int, row_stride: int, group_stride: int, width: int,
    GROUPS: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    # Like the kernels of prepare.py, it never lets the next one start early.
    token, earlier = tl.program_id(0), tl.arange(0, 16)
    sequence, column, real = token // columns, token % columns, token < tokens
    ids = tl.load(token_ids + sequence * id_stride + earlier, real & (earlier <= column), 0)
    row, position = tl.load(rows + sequence, real, 0), tl.load(starts + sequence, real, 0)
    position += shift + column
    live = real & (tl.min(ids) >= 0) & (position >= 0)
    position, token_id = tl.where(live, position, 0), tl.sum(tl.where(earlier == column, ids, 0))
    for group in tl.static_range(GROUPS):
        block = tl.load(tables + row * row_stride + group * group_stride + position // PAGE, live)
        slot = tl.where(live, block * PAGE + position % PAGE, -1)
        tl.store(slots + group * tl.num_programs(0) + token, slot)
    tl.store(positions + token, position, real)
    tl.store(token_rows + token, tl.where(live, row, -1), real)
    tl.store(lengths + token, tl.where(live, position + 1, 0), real)
    d = tl.arange(0, BLOCK)
    values = tl.load(embeddings + token_id.to(tl.int64) * width + d, live & (d < width), 0.0)
    tl.store(hidden + token.to(tl.int64) * width + d, values, real & (d < width))


@place_tokens.register_kernel("cuda")
def place_tokens_triton(
    token_ids: Tensor, rows: Tensor, starts: Tensor, shift: int, tables: Tensor,
    embeddings: Tensor, block_size: int,
) -> Placed:
    placed, width = _empty_inputs(token_ids, tables, embeddings), embeddings.shape[1]
    launch(
        _place, (placed[2].shape[1],), token_ids, rows, starts, tables, embeddings, *placed, shift,
        token_ids.numel(), token_ids.shape[1], token_ids.stride(0), tables.stride(0),
        tables.stride(1), width, GROUPS=tables.shape[1], PAGE=block_size, BLOCK=power_of_two(width),
    )
    return placed


@custom_op("tokenjet::accept_drafts", mutates_args=("sampled", "row_lengths", "last_tokens"))
def accept_drafts(
    sampled: Tensor, token_ids: Tensor, lengths: Tensor, rows: Tensor, deferred: Tensor | None,
    row_lengths: Tensor, last_tokens: Tensor, rates: Tensor | None,
) -> None:
    """A draft stands while it equals what was `sampled` before it. Each row ends at its last one.

    The first three are `[sequences, columns]`, with a length of 0 for padding. A cell of
    `sampled` becomes REJECTED where a draft fell, and NO_TOKEN where there was none. Negative and
    deferred rows are skipped. With `rates`, draft j is made to stand in `rates[j]` of the steps.
    """
    for i, row in enumerate(rows.tolist()):
        count = int(lengths[i].count_nonzero())
        if row < 0 or not count or (deferred is not None and deferred[row]):
            continue
        drafts = token_ids[i, 1:count]
        stands = drafts == sampled[i, : count - 1]
        if rates is not None:
            mixed = (int(lengths[i, 0]) + 977 * row) * 0x61C88647 % 2**32
            stands = rates[: count - 1] > ((mixed ^ mixed >> 15) * 0x2C1B3C6D % 2**32 >> 8) / 2**24
        kept = int(stands.cumprod(0).sum())
        sampled[i, :kept] = drafts[:kept]
        sampled[i, kept + 1 : count], sampled[i, count:] = REJECTED, NO_TOKEN
        row_lengths[row], last_tokens[row] = lengths[i, kept], sampled[i, kept].clamp(min=0)


@jit("columns", "stride")
def _accept(
    sampled: tl.tensor, token_ids: tl.tensor, lengths: tl.tensor, rows: tl.tensor,
    deferred: tl.tensor, row_lengths: tl.tensor, last_tokens: tl.tensor, rates: tl.tensor,
    columns: int, stride: int, NO_TOKEN: tl.constexpr, REJECTED: tl.constexpr,
) -> None:
    row, column = tl.load(rows + tl.program_id(0)), tl.arange(0, 16)
    cell = tl.program_id(0) * columns + column
    own = tl.load(lengths + cell, column < columns, 0)
    count, first = tl.sum((own > 0).to(tl.int32)), tl.sum(tl.where(column == 0, own, 0))
    live = (row >= 0) & (count > 0)
    if deferred is not None:
        live &= tl.load(deferred + row * stride, live, 0) == 0
    if live:
        token = tl.load(sampled + cell, column < count, 0)
        draft = tl.load(token_ids + cell + 1, column + 1 < count, 0)
        stands = draft == token
        if rates is not None:
            mixed = (first + 977 * row).to(tl.uint32) * 0x61C88647
            chance = (((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) >> 8).to(tl.float32) * 2.0**-24
            stands = tl.load(rates + column, column + 1 < count, 0.0) > chance
        kept = tl.min(tl.where(stands & (column + 1 < count), 16, column))
        marked = tl.where(column == kept, token, tl.where(column < count, REJECTED, NO_TOKEN))
        tl.store(sampled + cell, tl.where(column < kept, draft, marked), column < columns)
        tl.store(row_lengths + row, first + kept)
        tl.store(last_tokens + row * stride, tl.max(tl.where(column == kept, token, 0)))


@accept_drafts.register_kernel("cuda")
def accept_drafts_triton(
    sampled: Tensor, token_ids: Tensor, lengths: Tensor, rows: Tensor, deferred: Tensor | None,
    row_lengths: Tensor, last_tokens: Tensor, rates: Tensor | None,
) -> None:
    launch(
        _accept, (len(rows),), sampled, token_ids, lengths, rows, deferred, row_lengths,
        last_tokens, rates, sampled.shape[1], last_tokens.stride(0), NO_TOKEN=NO_TOKEN,
        REJECTED=REJECTED, num_warps=1,
    )
