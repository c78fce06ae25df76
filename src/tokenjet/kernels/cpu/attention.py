"""Paged attention on the CPU: decodes in batches of like length, and fresh prompts in place."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels import attention
from tokenjet.kernels.attention_decode import decode_attention
from tokenjet.kernels.attention_prefill import prefill_attention
from tokenjet.kernels.cpu.widen import widen
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.quantize import FP8, emit

# In elements of keys and values.
_BATCH_ELEMENTS = 1 << 21  # what is gathered at once should still be in the cache when it is used
_CALL_ELEMENTS = 1 << 18  # padding that costs as much as starting another batch


def _runs(counts: list[int], token_elements: int) -> Iterator[slice]:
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


class _Batch(NamedTuple):
    sequences: slice
    cells: Tensor  # the head-sized rows of the cache to read, in the order of `shape`
    shape: tuple[int, ...]  # [2, sequences, kv_heads, keys, size]; with `bags`, the keys' half
    mask: Tensor | None  # to add to the logits, if some keys are padding
    bags: Tensor | None  # [sequences · heads, keys]: the cells of each query head's values


@lru_cache(maxsize=4)
def _plan(
    lengths: tuple[int, ...], blocks: bytes, window: int, cache_shape: torch.Size, group: int,
    is_float32: bool,
) -> list[_Batch]:
    """What to gather, given the sequences' int32 tables. A step's layers all ask the same."""
    _, kv_heads, _, block_size, size = cache_shape
    page = kv_heads * 2 * block_size
    pages = np.frombuffer(blocks, np.int32).reshape(len(lengths), -1).astype(np.int64) * page
    planes = np.arange(0, page, block_size).reshape(kv_heads, 2).T
    counts = [min(length, window or length) for length in lengths]
    batches = []
    for run in _runs(counts, 2 * kv_heads * size):
        positions = np.array(lengths[run])[:, None] + np.arange(-counts[run.start], 0)
        mask = None
        if positions.min() < 0:
            mask = torch.from_numpy(np.where(positions < 0, -np.inf, 0)[:, None, None]).float()
        # Short sequences are padded with their own first key: the rest of the cache may be NaN.
        places, offsets = np.divmod(positions.clip(min=0), block_size)
        starts = np.take_along_axis(pages[run], places, 1) + offsets
        index = starts[:, None] + planes[:, None, :, None]
        bags = None
        if is_float32 and len(starts) > 1:  # values need no widening, so they are summed in place
            bags = torch.from_numpy(index[1].repeat(group, 1).reshape(-1, index.shape[-1]))
            index = index[0]
        cells = torch.from_numpy(index.ravel())
        batches.append(_Batch(run, cells, (*index.shape, size), mask, bags))
    return batches


def _by_head(x: Tensor, rows: slice, kv_heads: int, group: int, size: int) -> Tensor:
    """The query heads of these rows as `[rows, kv_heads, group, size]`, in one call."""
    stride, shape = x.stride(0), (rows.stop - rows.start, kv_heads, group, size)
    first = x.storage_offset() + rows.start * stride
    return x.as_strided(shape, (stride, group * size, size, 1), first)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
    logits = q @ k.mT
    if mask is not None:
        logits += mask
    if sinks is None:
        return logits.softmax(-1)
    extra = sinks.view(q.shape[1], -1, 1).expand(len(q), -1, -1, -1)
    return torch.cat((logits, extra), -1).softmax(-1)[..., :-1]


@decode_attention.register_kernel("cpu")
def decode_attention_cpu(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, k_scale: float, v_scale: float,
    span: Tensor, splits: int,
) -> None:
    _, kv_heads, _, block_size, size = shape = cache.shape
    group, ends = out.shape[1] // (kv_heads * size), tuple(lengths.tolist())
    if not any(ends):
        return
    if cache.dtype != FP8:
        k_scale = v_scale = 1.0
    scale, which = k_scale / math.sqrt(size), rows.tolist()[0] if len(ends) == 1 else rows.numpy()
    blocks = tables.numpy()[which, : cdiv(max(ends), block_size)].astype(np.int32, copy=False)
    plan = _plan(ends, blocks.tobytes(), window, shape, group, cache.dtype == torch.float32)
    flat = cache.view(-1, size)
    for run, cells, gathered_shape, mask, bags in plan:
        gathered = widen(flat.index_select(0, cells)).view(gathered_shape)
        # A KV head's query heads stand in for positions, so its keys are read once.
        q = widen(_by_head(qkv, run, kv_heads, group, size))
        if bags is not None:
            weights = _weights(q * scale, gathered, mask, sinks).reshape(bags.shape)
            y = F.embedding_bag(bags, flat, mode="sum", per_sample_weights=weights).view(q.shape)
        elif sinks is not None:
            y = _weights(q * scale, gathered[0], mask, sinks) @ gathered[1]
        else:
            k, v = gathered.unbind()
            y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        _store(_by_head(out, run, kv_heads, group, size), y, v_scale, out_scale)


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
