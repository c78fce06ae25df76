"""Draft from a sequence's own past: find its last few tokens there, and copy what followed."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from tokenjet.core.step import NO_TOKEN
from tokenjet.kernels.launch import cdiv, jit, launch, tl
from tokenjet.ops import custom_op


@custom_op("tokenjet::record_tokens", mutates_args=("history",))
def record_tokens(history: Tensor, token_ids: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Write each token to its row and position of `history`. Padding has the row -1."""
    live = rows >= 0
    history[rows[live], positions[live]] = token_ids[live]


@jit("count", "stride")
def _record(
    history: tl.tensor, token_ids: tl.tensor, rows: tl.tensor, positions: tl.tensor, count: int,
    stride: int, BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + i, i < count, -1).to(tl.int64)
    at = history + row * stride + tl.load(positions + i, i < count)
    tl.store(at, tl.load(token_ids + i, i < count), row >= 0)


@record_tokens.register_kernel("cuda")
def record_tokens_triton(
    history: Tensor, token_ids: Tensor, rows: Tensor, positions: Tensor
) -> None:
    args = token_ids, rows, positions, len(rows), history.stride(0)
    launch(_record, (cdiv(len(rows), 128),), history, *args, BLOCK=128)


@custom_op("tokenjet::match_ngrams", mutates_args=("token_ids",))
def match_ngrams(
    token_ids: Tensor, rows: Tensor, ends: Tensor, counts: Tensor, last_tokens: Tensor,
    history: Tensor, least: int, most: int,
) -> None:
    """Fill `token_ids[i, 1 : counts[i]]` with what followed the sequence's end before, or NO_TOKEN.

    The first five are as for `take_column`. A sequence is its row of `history`, and then its last
    token. Of the matches of `least` to `most` tokens the longest wins, and then the latest. A copy
    that runs past the end goes on with its own drafts, which continues a repetition.
    """
    starts = ends - token_ids.shape[1]
    for i, (row, start, count) in enumerate(torch.stack((rows, starts, counts), 1).tolist()):
        if count < 2:
            continue
        tokens = np.append(history[row, :start].cpu().numpy(), int(last_tokens[row]))
        found, matched = np.arange(start), 0
        while matched < most:
            longer = found[found >= matched]
            if not len(longer := longer[tokens[longer - matched] == tokens[start - matched]]):
                break
            found, matched = longer, matched + 1
        drafts = tokens[found[-1] + 1 :] if matched >= least else NO_TOKEN
        token_ids[i, 1:count] = torch.from_numpy(np.resize(drafts, count - 1))


@jit("columns", "last_stride", "stride", "least", "most")
def _match(
    token_ids: tl.tensor, rows: tl.tensor, ends: tl.tensor, counts: tl.tensor,
    last_tokens: tl.tensor, history: tl.tensor, columns: int, last_stride: int, stride: int,
    least: int, most: int, NO_TOKEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    row, start, count = tl.load(rows + i), tl.load(ends + i) - columns, tl.load(counts + i)
    tokens, last = history + row.to(tl.int64) * stride, tl.load(last_tokens + row * last_stride)
    if count > 1:
        best = tl.zeros((BLOCK,), tl.int64)  # a match's length, and below it where it ends
        for first in range(0, start, BLOCK):
            end = first + tl.arange(0, BLOCK)
            alike = tl.load(tokens + end, end < start, -1) == last
            matched = alike.to(tl.int64)
            for back in range(1, tl.minimum(most, start)):
                wanted = tl.load(tokens + start - back)
                alike = tl.load(tokens + end - back, alike & (end >= back), -1) == wanted
                matched += alike.to(tl.int64)
            best = tl.maximum(best, (matched << 31) + end)
        winner, column = tl.max(best), tl.arange(0, 16)
        drafts = tl.full((16,), NO_TOKEN, tl.int32)
        if (winner >> 31) >= least:
            follows = (winner & 0x7FFFFFFF).to(tl.int32) + 1
            source = follows + column % (start + 1 - follows)
            drafts = tl.where(source < start, tl.load(tokens + source, source < start, 0), last)
        tl.store(token_ids + i * columns + 1 + column, drafts, column + 1 < count)


@match_ngrams.register_kernel("cuda")
def match_ngrams_triton(
    token_ids: Tensor, rows: Tensor, ends: Tensor, counts: Tensor, last_tokens: Tensor,
    history: Tensor, least: int, most: int,
) -> None:
    launch(
        _match, (len(rows),), token_ids, rows, ends, counts, last_tokens, history,
        token_ids.shape[1], last_tokens.stride(0), history.stride(0), least, most,
        NO_TOKEN=NO_TOKEN, BLOCK=4096, num_warps=16,
    )
