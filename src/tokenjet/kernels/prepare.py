"""Turn a step's upload into the model's inputs, on the device.

These two kernels start a step. They never let the next one start early, so every later kernel
may read what they wrote, and the upload, before it waits for its other inputs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tokenjet.core.step import NO_TOKEN
from tokenjet.kernels.launch import cdiv, jit, launch, power_of_two, tl
from tokenjet.ops import custom_op


@custom_op("tokenjet::update_state", mutates_args=("cells", "row_lengths"))
def update_state(
    cells: Tensor, writes: Tensor, num_writes: Tensor, row_lengths: Tensor, rows: Tensor,
    starts: Tensor, offsets: Tensor,
) -> tuple[Tensor, Tensor]:
    """Set a cell for each of the first `writes` (flat index, value), and advance the rows' lengths.

    Sequence i adds `offsets[i + 1] - offsets[i]` tokens at `starts[i]`, or if that is -1, at its
    row's length. Returns the new lengths, and those again with 0 unless it adds just one.
    """
    index, values = writes[: int(num_writes)].unbind(1)
    cells.view(-1)[index] = values
    counts = offsets.diff()
    lengths = torch.where(starts < 0, row_lengths[rows], starts) + counts
    row_lengths[rows] = lengths
    return lengths, lengths * (counts == 1)


@update_state.register_fake
def _(
    cells: Tensor, writes: Tensor, num_writes: Tensor, row_lengths: Tensor, rows: Tensor,
    starts: Tensor, offsets: Tensor,
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(rows), torch.empty_like(rows)


@jit("count")
def _update_state(
    cells: tl.tensor, writes: tl.tensor, num_writes: tl.tensor, row_lengths: tl.tensor,
    rows: tl.tensor, starts: tl.tensor, offsets: tl.tensor, lengths: tl.tensor,
    decode_lengths: tl.tensor, count: int, BLOCK: tl.constexpr,
) -> None:
    first, stride = tl.program_id(0) * BLOCK, tl.num_programs(0) * BLOCK
    end = tl.load(num_writes)
    for start in range(first, count, stride):
        i = start + tl.arange(0, BLOCK)
        at, given = row_lengths + tl.load(rows + i, i < count, 0), tl.load(starts + i, i < count)
        added = tl.load(offsets + i + 1, i < count) - tl.load(offsets + i, i < count)
        length = tl.where(given < 0, tl.load(at), given) + added
        tl.store(at, length, i < count)
        tl.store(lengths + i, length, i < count)
        tl.store(decode_lengths + i, tl.where(added == 1, length, 0), i < count)
    for start in range(first, end, stride):
        i = start + tl.arange(0, BLOCK)
        cell, value = tl.load(writes + 2 * i, i < end), tl.load(writes + 2 * i + 1, i < end)
        tl.store(cells + cell, value, i < end)


@update_state.register_kernel("cuda")
def update_state_triton(
    cells: Tensor, writes: Tensor, num_writes: Tensor, row_lengths: Tensor, rows: Tensor,
    starts: Tensor, offsets: Tensor,
) -> tuple[Tensor, Tensor]:
    lengths = torch.empty_like(rows), torch.empty_like(rows)
    launch(
        _update_state, (8,), cells, writes, num_writes, row_lengths, rows, starts, offsets,
        *lengths, len(rows), BLOCK=256, num_warps=8,  # a length must have one thread to advance it
    )
    return lengths


def _empty_inputs(
    token_ids: Tensor, tables: Tensor, embeddings: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    count = token_ids.shape[0]
    # Each group's slots start on a 16-byte boundary, or kernels would be compiled twice.
    slots = token_ids.new_empty((tables.shape[1], cdiv(count, 4) * 4))
    return embeddings.new_empty((count, embeddings.shape[1])), torch.empty_like(token_ids), slots


@custom_op("tokenjet::prepare_inputs", mutates_args=("listed",))
def prepare_inputs(
    token_ids: Tensor, rows: Tensor, lengths: Tensor, offsets: Tensor, last_tokens: Tensor,
    tables: Tensor, embeddings: Tensor, block_size: int, listed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's embedding, its position, and its cache slot in each KV group.

    Sequence i owns tokens `offsets[i]` to `offsets[i + 1]`, which end at `lengths[i]`. An id of -1
    stands for `last_tokens[rows[i]]`. `tables` is `[rows, groups, blocks]`. NO_TOKEN and all past
    the last offset are padding: a zero embedding, position 0 and slot -1. `listed [3, tokens]`
    takes each token's id, its row and its sequence's length up to it; for padding, -1, -1 and 0.
    """
    hidden, positions, slots = _empty_inputs(token_ids, tables, embeddings)
    token = (token_ids[: offsets[len(rows)]] != NO_TOKEN).nonzero()[:, 0].int()
    sequence = torch.searchsorted(offsets[1 : len(rows) + 1], token, right=True)
    row, position = rows[sequence], lengths[sequence] - offsets[sequence + 1] + token
    ids = torch.where(token_ids[token] < 0, last_tokens[row], token_ids[token])
    hidden.zero_()[token], positions.zero_()[token] = embeddings[ids], position
    blocks = tables[row, :, position // block_size].t()
    slots.fill_(-1)[:, token] = blocks * block_size + position % block_size
    if listed is not None:
        listed[:2], listed[2] = -1, 0
        listed[:, token] = torch.stack((ids, row, position + 1))
    return hidden, positions, slots


@prepare_inputs.register_fake
def _(
    token_ids: Tensor, rows: Tensor, lengths: Tensor, offsets: Tensor, last_tokens: Tensor,
    tables: Tensor, embeddings: Tensor, block_size: int, listed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_inputs(token_ids, tables, embeddings)


@jit("count", "tokens", "last_stride", "row_stride", "group_stride", "list_stride")
def _prepare(
    token_ids: tl.tensor, rows: tl.tensor, lengths: tl.tensor, offsets: tl.tensor,
    last_tokens: tl.tensor, tables: tl.tensor, embeddings: tl.tensor, hidden: tl.tensor,
    positions: tl.tensor, slots: tl.tensor, listed: tl.tensor, count: int, tokens: int,
    last_stride: int, row_stride: int, group_stride: int, list_stride: int, width: int,
    NO_TOKEN: tl.constexpr, GROUPS: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    token_id = tl.load(token_ids + token, token < tokens, 0)
    sequence = 0
    for start in range(0, count, 512):
        i = start + tl.arange(0, 512)
        sequence += tl.sum((tl.load(offsets + 1 + i, i < count, 1 << 30) <= token).to(tl.int32))
    live = (sequence < count) & (token_id != NO_TOKEN)
    row = tl.load(rows + sequence, live, 0)
    position = tl.load(lengths + sequence, live, 0) - tl.load(offsets + sequence + 1, live, 0)
    position = tl.where(live, position + token, 0)
    token_id = tl.where(token_id < 0, tl.load(last_tokens + row * last_stride), token_id)
    for group in tl.static_range(GROUPS):
        block = tl.load(tables + row * row_stride + group * group_stride + position // PAGE)
        slot = tl.where(live, block * PAGE + position % PAGE, -1)
        tl.store(slots + group * tl.num_programs(0) + token, slot)
    tl.store(positions + token, position, token < tokens)
    if listed is not None:
        tl.store(listed + token, tl.where(live, token_id, -1), token < tokens)
        tl.store(listed + list_stride + token, tl.where(live, row, -1), token < tokens)
        tl.store(listed + 2 * list_stride + token, tl.where(live, position + 1, 0), token < tokens)
    column = tl.arange(0, BLOCK)
    inside = (token < tokens) & (column < width)
    values = tl.load(embeddings + token_id.to(tl.int64) * width + column, inside & live, 0.0)
    tl.store(hidden + token.to(tl.int64) * width + column, values, inside)


@prepare_inputs.register_kernel("cuda")
def prepare_inputs_triton(
    token_ids: Tensor, rows: Tensor, lengths: Tensor, offsets: Tensor, last_tokens: Tensor,
    tables: Tensor, embeddings: Tensor, block_size: int, listed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, positions, slots = _empty_inputs(token_ids, tables, embeddings)
    launch(
        _prepare, (slots.shape[1],), token_ids, rows, lengths, offsets, last_tokens, tables,
        embeddings, hidden, positions, slots, listed, len(rows), len(token_ids),
        last_tokens.stride(0), tables.stride(0), tables.stride(1),
        0 if listed is None else listed.stride(0), hidden.shape[1], NO_TOKEN=NO_TOKEN,
        GROUPS=tables.shape[1], PAGE=block_size, BLOCK=power_of_two(hidden.shape[1]),
    )
    return hidden, positions, slots
