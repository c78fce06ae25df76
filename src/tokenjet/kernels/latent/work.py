"""What one program of latent attention does: up to BM of a sequence's queries, over some keys.

A sequence's queries are in lanes, numbered token · heads + head.
"""

from __future__ import annotations

from tokenjet.kernels.attention.softmax import cut_keys
from tokenjet.kernels.launch import jit, tl


@jit()
def find_work(
    tiles: tl.tensor, rows: tl.tensor, lengths: tl.tensor, pieces: tl.tensor, columns: tl.tensor,
    HEADS: tl.constexpr, BM: tl.constexpr,
) -> tl.tensor:
    """A prompt's tile or a decoding sequence's piece, and whether a merge awaits it.

    That is its first token, its number of tokens, its sequence's length and row, and the range of
    its keys.
    """
    sequence = tl.program_id(1)
    index, parts, shares = sequence * 0, sequence * 0 + 1, 0
    if tiles is not None:
        at = tiles + 4 * sequence
        token, count, length, row = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
        reached = tl.cdiv((tl.program_id(0) + 1) * BM, HEADS)
        first, end = index, length - count + tl.minimum(reached, count)
    else:
        if pieces is not None:  # one that shares a prefix reads it itself, but is listed to merge
            at = pieces + 4 * sequence
            sequence, index = tl.load(at), tl.load(at + 1)
            parts, shares = tl.load(at + 2), tl.load(at + 3)
        token, count = sequence * columns, (parts > 0).to(tl.int32)
        row, length = tl.load(rows + token), tl.load(lengths + token)
        count *= (length > 0).to(tl.int32)
        for column in range(1, columns):
            own = tl.load(lengths + token + column)
            count, length = count + ((own > 0) & (parts > 0)).to(tl.int32), tl.maximum(length, own)
        first, end = cut_keys(0, length, index, tl.maximum(parts, 1))
    return (token, count, length, row, first, end), parts + shares > 1


@jit()
def own_lengths(work: tl.tensor, lane: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """The length of the sequence at each lane's token, or 0 past the last."""
    count, length = work[1], work[2]
    return tl.where(lane < count * HEADS, length - count + 1 + lane // HEADS, 0)
