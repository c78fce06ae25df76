"""Calls of Gated DeltaNet's kernels, on states that lie scattered in a pool of noise."""

import numpy as np
import torch

from tokenjet.kernels.delta import prefill, state, verify
from tokenjet.kernels.launch import cdiv

_SLABS, _TAPS, _ROWS = 3, 4, 4


def _shared(tokens, heads, size, dtype, states):
    """The arguments that both ops begin with, the output, and a state's blocks."""
    key_heads, value_heads = heads
    channels = (2 * key_heads + value_heads) * size
    page = 64 * size if size == 128 else 12 * size + 4  # as published, or with no whole lines
    width = channels + value_heads * size
    projected = torch.randn(tokens, width + 16).to(dtype)
    x, gates = projected[:, :width].clone(), projected[:, : 2 * value_heads].clone()
    conv, gain = (torch.randn(channels, _TAPS) / 2).to(dtype), torch.randn(size).to(dtype)
    # From heads that keep hundreds of tokens to heads that keep one.
    log_rate, bias = torch.linspace(-6, 1, value_heads), torch.randn(value_heads)
    blocks = cdiv(size + state.count_lines(*heads, size, _TAPS), page // size * _SLABS)
    tables = torch.randperm(_ROWS * states * blocks, dtype=torch.int32).view(_ROWS, -1)
    pool = torch.randn(_SLABS, tables.numel(), page) / 4
    out = torch.zeros(tokens, value_heads * size, dtype=dtype)
    return (x, gates, conv, log_rate, bias, gain, 1e-6, pool, tables, size), out, blocks


def decode_args(heads, size, dtype):
    """A long sequence, padding, a short one, and one whose row holds another's leftovers."""
    shared, out, _ = _shared(4, heads, size, dtype, 1)
    return *shared, *torch.tensor([[2, 3, 0, 1], [70, 0, 2, 1]], dtype=torch.int32), out


def _drafted():
    """Rows and lengths: more tokens than taps, padding, a sequence's start, and near one."""
    lengths = [[70, 71, 72, 73, 74, 75], [0] * 6, [1, 2, 0, 0, 0, 0], [3, 0, 0, 0, 0, 0]]
    return torch.tensor([2, 3, 0, 1], dtype=torch.int32), torch.tensor(lengths, dtype=torch.int32)


def verify_args(heads, size, dtype):
    (rows, lengths), (shared, out, _) = _drafted(), _shared(24, heads, size, dtype, 1)
    updates = torch.zeros(24, verify.update_width(*heads, size))
    return *shared, rows[:, None].where(lengths > 0, -1), lengths, updates, out


def commit_args(heads, size):
    """Two layers. Row 2 keeps five of its tokens, row 0 its first two, and row 1 is deferred."""
    (rows, lengths), shared = _drafted(), _shared(1, heads, size, torch.float32, 4)[0]
    lines = cdiv(state.count_lines(*heads, size, _TAPS), size) * size
    updates = torch.randn(2, 24, verify.update_width(*heads, size)) / 2
    deferred, ends = torch.tensor([[0, 1, 0, 0], [2, 3, 74, 9]], dtype=torch.int32)
    return updates, *shared[7:9], rows, deferred, lengths, ends, lines, *heads, size, _TAPS


def prefill_args(heads, size, dtype):
    """Chunks behind a decode, with snapshots near a chunk's start, within it and at its end."""
    counts, starts, rows = np.array([[150, 2, 64], [0, 9, 14], [3, 0, 1]], np.int32)
    shared, out, blocks = _shared(1 + counts.sum() + 5, heads, size, dtype, 3)
    snapshots = np.array([[3, 80, blocks], [1, 16, blocks], [1, 78, 2 * blocks]])
    offsets = counts.cumsum() - counts + 1
    tiles, firsts = prefill.list_tiles(offsets, counts, starts, rows, snapshots)
    sizes = torch.tensor([len(tiles), len(counts)], dtype=torch.int32)
    return *shared, sizes, torch.from_numpy(tiles), torch.from_numpy(firsts), out
