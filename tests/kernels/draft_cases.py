"""Arguments for the kernels of steps with drafts."""

import math

import numpy as np
import torch

from tokenjet.kernels.attention.splits import list_pieces


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def place_args(shift):
    token_ids = ints([[0, 4, 7, 9], [0, 5, -1, 3], [0, -1, -1, -1], [0, 1, 2, 39], [0, 8, 8, -1]])
    tables = torch.randint(40, (6, 20), dtype=torch.int32)[:, 8:].unflatten(1, (2, 6))
    rest = tables, torch.randn(40, 72, dtype=torch.bfloat16), 4
    return token_ids[:, 1:], ints([4, 0, 5, 2, 1]), ints([9, 3, 0, 14, 0]), shift, *rest


def column_args(column):
    token_ids, state = torch.randint(-2, 9, (2, 130, 4), dtype=torch.int32)
    ends, counts = torch.randint(4, 99, (130,), dtype=torch.int32), torch.arange(130).int() % 5
    return token_ids, torch.randperm(130).int(), ends, counts, state[:, 0], column


def shift_args(follows):
    """Two decodes, of which one has padding behind it, and two chunks, of which one is a first."""
    rows, positions = (
        ints([2, 2, -1, 0, *[3] * 6, 1, 1, -1]),
        ints([7, 8, 0, 4, *range(9, 15), 0, 1, 0]),
    )
    features = torch.randn(13, 72, dtype=torch.bfloat16) if follows else None
    state = torch.randn(4, 3, 72, dtype=torch.bfloat16), ints([1, 0, 1, 1]), ints([5, 2, 10, 15])
    return torch.arange(13).int().where(rows >= 0, -1), rows, positions, features, *state


def pair_args():
    return *torch.randn(2, 5, 72, dtype=torch.bfloat16), *torch.randn(2, 72), 1e-5


def record_args():
    rows, positions = (
        torch.randint(-1, 4, (2, 130), dtype=torch.int32)[0],
        torch.randperm(130).int(),
    )
    return torch.zeros(4, 140, dtype=torch.int32), positions + 7, rows, positions


def accept_args(count, forced):
    """Sequences of every length, of which some are padding, skipped or deferred."""
    token_ids, sampled = torch.randint(2, (2, count, 6), dtype=torch.int32)
    sampled[3, 0] = -1
    columns, counts = torch.arange(6), torch.arange(count)[:, None] % 7
    lengths = ((torch.randint(1, 99999, (count, 1)) + columns) * (columns < counts)).int()
    rows, state = torch.randperm(count).int() - 1, torch.zeros(count, 4, dtype=torch.int32)
    deferred = None if forced else state[:, 2].copy_(torch.arange(count) % 5 == 0)
    rates = torch.tensor([0.9, 0.7, 0.5, 0.5, 0.1]) if forced else None
    return sampled, token_ids, lengths, rows, deferred, ints([0] * count), state[:, 0], rates


def ngram_args(least, most):
    starts = ints([9000, 4096, 300, 40, 7, 2, 1, 0, 55, 20])
    history = torch.randint(4, (len(starts), 9001), dtype=torch.int32)
    history[5] = 2  # a repetition, whose copy runs past the end
    token_ids = torch.full((len(starts), 5), -1, dtype=torch.int32)
    last_tokens = ints([1, 3, 0, 2, 2, 1, 0, 1, 99, 1]).flip(0).repeat_interleave(2)[::2]
    rows, counts = torch.arange(len(starts)).flip(0).int(), ints([5, 5, 3, 5, 5, 5, 5, 5, 5, 1])
    return token_ids, rows, starts + 5, counts, last_tokens, history, least, most


def verify_args(paging, counts, lengths, columns, heads, dtype, pieces, window, sinks):
    """Sequences that end at `lengths`, with `counts` of their columns in use."""
    (cache, tables, rows), fp8 = paging, paging[0].element_size() == 1
    size, used = cache.shape[-1], torch.arange(columns) < ints(counts)[:, None]
    own = ((ints(lengths) - ints(counts))[:, None] + 1 + torch.arange(columns)) * used
    qkv = torch.randn(used.numel(), (heads + 2 * cache.shape[1]) * size, dtype=dtype)
    qkv[~used.flatten()] = math.nan
    lists = [None, None]
    if pieces:
        lists = [np.ones((n, 4), np.int32) for n in (sum(pieces) + 2, len(counts))]
        list_pieces(np.array(pieces), np.zeros(len(pieces), bool), *lists)
        lists = map(ints, lists)
    out = torch.zeros(len(qkv), heads * size).to(cache.dtype)
    logits = torch.randn(heads, dtype=dtype) * 2 if sinks else None
    terms = out, logits, torch.tensor(0.005) if fp8 else None, window, 1.1 * size**-0.5, 0.7, 1.3
    return qkv, cache, tables, rows[:, None].where(used, -1), own.int(), *lists, *terms
