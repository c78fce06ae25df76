"""A drafting head's input at a token: that token, and the features of the one before it."""

from __future__ import annotations

import torch
from torch import Tensor

from tokenjet.kernels.launch import jit, launch, let_next_start, power_of_two, tl, wait_for_inputs
from tokenjet.kernels.rms_norm import normalize, normalize_row
from tokenjet.ops import custom_op


@custom_op("tokenjet::shift_features", mutates_args=("recent", "has_recent"))
def shift_features(
    token_ids: Tensor, rows: Tensor, positions: Tensor, features: Tensor | None, recent: Tensor,
    has_recent: Tensor, row_lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    """The features before each token, and the ids again, with -1 where there are none.

    A sequence's first token finds them in `recent [rows, n, width]`, at their position modulo n.
    Its last n `features`, which end at its row's length, are then kept there. Padding has row -1.
    """
    before, ids = recent.new_zeros((len(rows), recent.shape[2])), token_ids.clone()
    kept = recent.shape[1]
    firsts = (rows >= 0) & (rows != torch.cat((rows.new_full((1,), -1), rows[:-1])))
    if features is not None:
        before[1:] = features[:-1].where(rows[1:, None] >= 0, 0)
    for i in firsts.nonzero()[:, 0].tolist():
        row, start = int(rows[i]), int(positions[i])
        before[i] = recent[row, (start - 1) % kept]
        if not has_recent[row]:
            ids[i] = -1
        if features is not None:
            end, has_recent[row] = int(row_lengths[row]), 1
            last = torch.arange(max(end - kept, start), end)
            recent[row, last % kept] = features[i + last - start]
    return before, ids


@shift_features.register_fake
def _(
    token_ids: Tensor, rows: Tensor, positions: Tensor, features: Tensor | None, recent: Tensor,
    has_recent: Tensor, row_lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    return recent.new_empty((rows.shape[0], recent.shape[2])), torch.empty_like(token_ids)


@jit("kept")
def _shift_features(
    token_ids: tl.tensor, rows: tl.tensor, positions: tl.tensor, features: tl.tensor,
    recent: tl.tensor, has_recent: tl.tensor, row_lengths: tl.tensor, before: tl.tensor,
    ids: tl.tensor, kept: int, width: int, BLOCK: tl.constexpr,
) -> None:
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, start = tl.load(rows + token), tl.load(positions + token)
    first = (row >= 0) & (row != tl.load(rows + token - 1, token > 0, -1))
    ring = recent + row.to(tl.int64) * kept * width + d
    values = tl.load(ring + (start + kept - 1) % kept * width, first & (d < width), 0.0)
    known = tl.load(has_recent + row, first, 1)
    tl.store(ids + token, tl.where(known != 0, tl.load(token_ids + token), -1))
    if features is not None:
        if first:  # one program has a row's ring, so that it is read before it is written
            tl.debug_barrier()
            end = tl.load(row_lengths + row)
            for position in range(tl.maximum(end - kept, start), end):
                own = tl.load(features + (token + position - start) * width + d, d < width)
                tl.store(ring + position % kept * width, own, d < width)
            tl.store(has_recent + row, 1)
        else:
            values = tl.load(features + (token - 1) * width + d, (row >= 0) & (d < width), 0.0)
    tl.store(before + token * width + d, values, d < width)


@shift_features.register_kernel("cuda")
def shift_features_triton(
    token_ids: Tensor, rows: Tensor, positions: Tensor, features: Tensor | None, recent: Tensor,
    has_recent: Tensor, row_lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    _, kept, width = recent.shape
    before, ids = recent.new_empty((len(rows), width)), torch.empty_like(token_ids)
    launch(
        _shift_features, (len(rows),), token_ids, rows, positions, features, recent, has_recent,
        row_lengths, before, ids, kept, width, BLOCK=power_of_two(width), num_warps=8,
    )
    return before, ids


@custom_op("tokenjet::join_pairs")
def join_pairs(
    embedded: Tensor, features: Tensor, token_gain: Tensor, feature_gain: Tensor, eps: float
) -> Tensor:
    """The RMSNorms of both `[tokens, width]`, side by side."""
    halves = normalize(embedded, token_gain, eps), normalize(features, feature_gain, eps)
    return torch.cat(halves, 1).to(features.dtype)


@join_pairs.register_fake
def _(
    embedded: Tensor, features: Tensor, token_gain: Tensor, feature_gain: Tensor, eps: float
) -> Tensor:
    return features.new_empty((features.shape[0], 2 * features.shape[1]))


@jit()
def _join_pairs(
    embedded: tl.tensor, features: tl.tensor, token_gain: tl.tensor, feature_gain: tl.tensor,
    out: tl.tensor, eps: float, width: int, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    token, half, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    source, gains = embedded, token_gain
    if half == 1:
        source, gains = features, feature_gain
    gain = tl.load(gains + d, d < width, 0.0)
    wait_for_inputs(PDL)
    let_next_start(PDL)  # only now, as in a pass's first norm
    normed = normalize_row(tl.load(source + token * width + d, d < width, 0.0), gain, width, eps)
    tl.store(out + (2 * token + half) * width + d, normed.to(out.dtype.element_ty), d < width)


@join_pairs.register_kernel("cuda")
def join_pairs_triton(
    embedded: Tensor, features: Tensor, token_gain: Tensor, feature_gain: Tensor, eps: float
) -> Tensor:
    count, width = features.shape
    out = features.new_empty((count, 2 * width))
    launch(
        _join_pairs, (count, 2), embedded, features, token_gain, feature_gain, out, eps, width,
        BLOCK=power_of_two(width), num_warps=8,
    )
    return out
