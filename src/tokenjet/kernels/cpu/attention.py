"""Paged attention on the CPU: decodes in batches of like length, and fresh prompts in place."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.kernels import attention
from tokenjet.kernels.attention_decode import decode_attention
from tokenjet.kernels.attention_prefill import prefill_attention
from tokenjet.kernels.cpu.widen import widen
from tokenjet.kernels.quantize import FP8, emit

# In elements of keys and values.
_BATCH_ELEMENTS = 1 << 20  # what is gathered at once should still be in the cache when it is used
_CALL_ELEMENTS = 1 << 16  # padding that costs as much as starting another batch


def _batches(counts: list[int], token_elements: int) -> Iterator[slice]:
    """Runs of sequences to pad to their first. The scheduler lists the longest first."""
    first = padding = 0
    for i, count in enumerate(counts):
        longest = counts[first]
        padding += (longest - count) * token_elements
        full = (i + 1 - first) * longest * token_elements > _BATCH_ELEMENTS
        if i > first and (not 0 < count <= longest or full or padding > _CALL_ELEMENTS):
            if longest:
                yield slice(first, i)
            first, padding = i, 0
    if counts and counts[first]:
        yield slice(first, len(counts))


def _gather(
    cache: Tensor, tables: Tensor, rows: NDArray[np.int32], positions: NDArray[np.intp]
) -> Tensor:
    """Keys and values at `positions [sequences, n]`, as `[2, sequences, kv_heads, n, size]`."""
    _, kv_heads, _, block_size, size = cache.shape
    blocks, offsets = np.divmod(positions, block_size)
    page = kv_heads * 2 * block_size
    starts = tables.numpy()[rows[:, None], blocks] * np.int64(page) + offsets
    planes = np.arange(0, page, block_size).reshape(kv_heads, 2).T
    index = starts[:, None] + planes[:, None, :, None]
    found = cache.view(-1, size).index_select(0, torch.from_numpy(index.ravel()))
    return found.view(*index.shape, size)


@decode_attention.register_kernel("cpu")
def decode_attention_cpu(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
    span: Tensor, splits: int,
) -> None:
    _, kv_heads, _, _, size = cache.shape
    width, all_rows, ends = out.shape[1], rows.numpy(), lengths.numpy()
    counts = (np.minimum(ends, window) if window else ends).tolist()
    if cache.dtype != FP8:
        k_scale = v_scale = 1.0
    for batch in _batches(counts, 2 * kv_heads * size):
        seen = counts[batch]
        # Short sequences are padded with their own first key: the rest of the cache may be NaN.
        positions = ends[batch, None] + np.arange(-seen[0], 0)
        mask = None
        if min(seen) < seen[0]:
            mask = torch.from_numpy(positions >= 0)[:, None, None]
            positions = np.maximum(positions, 0)
        k, v = widen(_gather(cache, tables, all_rows[batch], positions)).unbind()
        # A KV head's query heads stand in for positions, so its keys are read once.
        q = qkv[batch, :width].float().view(len(seen), kv_heads, -1, size)
        scale = k_scale / math.sqrt(size)
        if sinks is None:
            y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        else:
            logits = q * scale @ k.mT
            if mask is not None:
                logits.masked_fill_(~mask, -math.inf)
            extra = sinks.view(kv_heads, -1, 1).expand(len(seen), -1, -1, -1)
            y = torch.cat((logits, extra), -1).softmax(-1)[..., :-1] @ v
        _store(out[batch], y.reshape(-1, width), v_scale, out_scale)


@prefill_attention.register_kernel("cpu")
def prefill_attention_cpu(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
    offsets: Tensor, skip: int,
) -> None:
    _, kv_heads, _, _, size = cache.shape
    bounds, heads = offsets.tolist(), out.shape[1] // size
    if cache.dtype != FP8:
        k_scale = v_scale = 1.0
    for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        if i < skip:
            continue
        new, result = qkv[bounds[i] : bounds[i + 1]], out[bounds[i] : bounds[i + 1]]
        if length != len(new) or 0 < window < length or sinks is not None:
            attention.reference(
                new, cache, tables[row], length, result, sinks, out_scale, window, k_scale, v_scale
            )
        elif length:  # `rope_cache` left all its keys in `qkv`, and a causal mask halves the work
            by_head = new.float().view(1, length, -1, size).transpose(1, 2)
            q, k, v = by_head.split_with_sizes((heads, kv_heads, kv_heads), 1)
            y = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=k_scale / math.sqrt(size), enable_gqa=True
            )
            _store(result, y.transpose(1, 2).reshape(length, -1), v_scale, out_scale)


def _store(out: Tensor, y: Tensor, v_scale: float, out_scale: Tensor | None) -> None:
    if v_scale != 1:
        y *= v_scale
    out.copy_(y if out_scale is None else emit(y, out_scale, out.dtype))
