"""Paged attention on the CPU: decodes in batches of like length, and fresh prompts in place."""

import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels.attention.decode import decode_attention
from tokenjet.kernels.attention.prefill import prefill_attention
from tokenjet.kernels.attention.reference import attend_sequence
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


class _Gathered(NamedTuple):
    """Sequences whose keys and values are copied out of the cache, and widened."""

    sequences: slice
    cells: Tensor  # the head-sized rows of the cache to read, in the order of `shape`
    shape: tuple[int, ...]  # [2, sequences, kv_heads, keys, size]
    mask: Tensor | None  # to add to the logits, if some keys are padding

    def attend(self, q: Tensor, flat: Tensor, sinks: Tensor | None, scale: float) -> Tensor:
        # A KV head's query heads stand in for positions, so its keys are read once.
        k, v = widen(flat.index_select(0, self.cells)).view(self.shape).unbind()
        if sinks is None:
            return F.scaled_dot_product_attention(q, k, v, self.mask, scale=scale)
        logits = q * scale @ k.mT
        return _softmax(logits if self.mask is None else logits + self.mask, sinks) @ v


class _InPlace(NamedTuple):
    """Sequences in a float32 cache, which sparse products read where it lies."""

    sequences: slice
    keys: Tensor  # CSR [sequences · heads, cells]: the mask's term for each query head's keys
    values: Tensor  # the cells of their values
    starts: Tensor  # of each query head in `values`

    def attend(self, q: Tensor, flat: Tensor, sinks: Tensor | None, scale: float) -> Tensor:
        logits = torch.sparse.sampled_addmm(self.keys, q.flatten(0, 2), flat.t(), alpha=scale)
        weights = _softmax(logits.values().view(*q.shape[:3], -1), sinks).flatten()
        y = torch.embedding_bag(flat, self.values, self.starts, per_sample_weights=weights)[0]
        return y.view(q.shape)


def _softmax(logits: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return logits.softmax(-1)
    extra = sinks.view(logits.shape[1], -1, 1).expand(len(logits), -1, -1, -1)
    return torch.cat((logits, extra), -1).softmax(-1)[..., :-1]


def _in_place(run: slice, index: np.ndarray, mask: Tensor, group: int, cells: int) -> _InPlace:
    keys, values = torch.from_numpy(index.repeat(group, 2)).flatten(1)
    bounds = torch.arange(0, len(keys) + 1, index.shape[-1], device="cpu")
    terms = mask.expand(-1, index.shape[2], group, -1).flatten()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly")  # torch 2.11
        # Its columns are unsorted and may repeat. The CPU's product takes each entry on its own.
        pattern = torch.sparse_csr_tensor(
            bounds, keys, terms, (len(bounds) - 1, cells), device="cpu", check_invariants=False
        )
    return _InPlace(run, pattern, values, bounds[:-1])


@lru_cache(maxsize=4)
def _plan(
    lengths: tuple[int, ...], blocks: bytes, window: int, cache_shape: torch.Size, group: int,
    is_float32: bool,
) -> list[_Gathered | _InPlace]:
    """What to read, given the sequences' int32 tables. A step's layers all ask the same."""
    num_blocks, kv_heads, _, block_size, size = cache_shape
    page = kv_heads * 2 * block_size
    pages = np.frombuffer(blocks, np.int32).reshape(len(lengths), -1).astype(np.int64) * page
    planes = np.arange(0, page, block_size).reshape(kv_heads, 2).T
    counts = [min(length, window or length) for length in lengths]
    batches: list[_Gathered | _InPlace] = []
    # Keys that are not copied cost about a quarter as much.
    for run in _runs(counts, 2 * kv_heads * size // (4 if is_float32 else 1)):
        positions = np.array(lengths[run])[:, None] + np.arange(-counts[run.start], 0)
        mask = torch.from_numpy(np.where(positions < 0, -np.inf, 0)[:, None, None]).float()
        # Short sequences are padded with their own first key: the rest of the cache may be NaN.
        places, offsets = np.divmod(positions.clip(min=0), block_size)
        starts = np.take_along_axis(pages[run], places, 1) + offsets
        index = starts[:, None] + planes[:, None, :, None]
        if is_float32 and len(starts) > 1:
            batches.append(_in_place(run, index, mask, group, num_blocks * page))
        else:
            cells, shape = torch.from_numpy(index.ravel()), (*index.shape, size)
            batches.append(_Gathered(run, cells, shape, mask if positions.min() < 0 else None))
    return batches


def _by_head(x: Tensor, rows: slice, kv_heads: int, group: int, size: int) -> Tensor:
    """The query heads of these rows as `[rows, kv_heads, group, size]`, in one call."""
    stride, shape = x.stride(0), (rows.stop - rows.start, kv_heads, group, size)
    first = x.storage_offset() + rows.start * stride
    return x.as_strided(shape, (stride, group * size, size, 1), first)


@decode_attention.register_kernel("cpu")
def decode_attention_cpu(
    qkv: Tensor, cache: Tensor, tables: Tensor, rows: Tensor, lengths: Tensor,
    pieces: Tensor | None, merges: Tensor | None, prefix: Tensor | None, out: Tensor,
    sinks: Tensor | None, out_scale: Tensor | None, window: int, scale: float, k_scale: float,
    v_scale: float, beside: bool = False,
) -> None:
    _, kv_heads, _, block_size, size = shape = cache.shape
    group, ends = out.shape[1] // (kv_heads * size), tuple(lengths.tolist())
    if not any(ends):
        return
    if cache.dtype != FP8:
        k_scale = v_scale = 1.0
    which = rows.tolist()[0] if len(ends) == 1 else rows.numpy()
    blocks = tables.numpy()[which, : cdiv(max(ends), block_size)].astype(np.int32, copy=False)
    plan = _plan(ends, blocks.tobytes(), window, shape, group, cache.dtype == torch.float32)
    flat = cache.view(-1, size)
    for batch in plan:
        q = widen(_by_head(qkv, batch.sequences, kv_heads, group, size))
        y = batch.attend(q, flat, sinks, scale * k_scale)
        _store(_by_head(out, batch.sequences, kv_heads, group, size), y, v_scale, out_scale)


@prefill_attention.register_kernel("cpu")
def prefill_attention_cpu(
    qkv: Tensor, cache: Tensor, tables: Tensor, tiles: Tensor, out: Tensor, sinks: Tensor | None,
    out_scale: Tensor | None, window: int, scale: float, k_scale: float, v_scale: float,
) -> None:
    _, kv_heads, _, _, size = cache.shape
    heads = out.shape[1] // size
    if cache.dtype != FP8:
        k_scale = v_scale = 1.0
    for first, count, length, row in tiles.tolist():
        if not count:
            break
        new, result = qkv[first : first + count], out[first : first + count]
        if length != count or 0 < window < length or sinks is not None:
            attend_sequence(
                new, cache, tables[row], length, result, sinks, out_scale, window, scale, k_scale,
                v_scale,
            )
        else:  # `rope_cache` left all its keys in `qkv`, and a causal mask halves the work
            by_head = new.float().view(1, length, -1, size).transpose(1, 2)
            q, k, v = by_head.split_with_sizes((heads, kv_heads, kv_heads), 1)
            y = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale * k_scale, enable_gqa=True
            )
            _store(result, y.transpose(1, 2).reshape(length, -1), v_scale, out_scale)


def _store(out: Tensor, y: Tensor, v_scale: float, out_scale: Tensor | None) -> None:
    if v_scale != 1:
        y *= v_scale
    out.copy_(y if out_scale is None else emit(y, out_scale, out.dtype))
