"""The engine's form of `Batch`: sequences of any lengths over a paged KV cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tokenjet.kernels.attention import widen
from tokenjet.kernels.attention.decode import decode_attention
from tokenjet.kernels.attention.invariant import invariant_attention
from tokenjet.kernels.attention.prefill import prefill_attention
from tokenjet.kernels.attention.verify import verify_attention
from tokenjet.kernels.delta.decode import delta_decode
from tokenjet.kernels.delta.prefill import delta_prefill
from tokenjet.kernels.delta.verify import delta_verify
from tokenjet.kernels.latent.attention import latent_decode, latent_prefill
from tokenjet.kernels.latent.cache import cache_latents
from tokenjet.kernels.quantize import empty_output
from tokenjet.kernels.rope_cache import rope_cache
from tokenjet.layers.attention import Attention
from tokenjet.layers.delta import DeltaNet
from tokenjet.layers.latent import LatentAttention
from tokenjet.ops.invariance import is_invariant

_SHORT_WINDOW = 256  # keys that are not worth splitting


@dataclass(frozen=True, slots=True)
class LayerCache:
    pages: Tensor  # [blocks, kv_heads, 2, block_size, head_size], or as `kernels.latent` says
    group: int
    tables: Tensor  # its group's: [rows, blocks]
    shape: int = 0  # which of a step's `AttentionWork` is for its heads


@dataclass(frozen=True, slots=True)
class LayerState:
    """Where a recurrent layer's states are, as `kernels.delta.state` describes it."""

    pool: Tensor
    tables: Tensor
    first_line: int


class RecurrentWork(NamedTuple):
    """A step's lists for `delta_prefill`, on the device."""

    sizes: Tensor
    tiles: Tensor
    firsts: Tensor


@dataclass(frozen=True, slots=True)
class AttentionWork:
    """A step's lists for the attention ops, on the device. None is no work of that kind."""

    rows: Tensor
    decode_lengths: Tensor | None  # 0 for all but the sequences that add one token
    pieces: Tensor | None
    merges: Tensor | None
    prefix: Tensor | None
    tiles: Tensor | None
    columns: int = 1  # with drafts: a sequence has so many tokens, each with a row and a length


@dataclass(frozen=True, slots=True)
class PagedBatch:
    work: list[AttentionWork]  # for each shape of heads
    caches: list[LayerCache | LayerState]
    positions: Tensor
    group_slots: tuple[Tensor, ...]
    recurrent: RecurrentWork | None = None
    updates: Tensor | None = None  # with drafts: what each recurrent layer would do to its state

    @property
    def slots(self) -> Tensor | None:
        return self.group_slots[0]

    def attend(self, layer: Attention, qkv: Tensor, out_scale: Tensor | None) -> Tensor:
        cache = self.caches[layer.index]
        assert isinstance(cache, LayerCache)
        work = self.work[cache.shape]
        rope_cache(
            qkv,
            cache.pages,
            self.positions,
            self.group_slots[cache.group],
            layer.cos_sin,
            layer.q_norm,
            layer.k_norm,
            layer.norm_eps,
            layer.k_scale,
            layer.v_scale,
            layer.q_scales,
            layer.v_norm,
            layer.shares_cache,
        )
        out = empty_output(qkv, layer.num_heads * layer.head_size, out_scale)
        paging = qkv, cache.pages, cache.tables
        args: tuple[Any, ...]
        terms = out, layer.sinks, out_scale, layer.window, layer.scale, layer.k_scale, layer.v_scale
        if is_invariant():
            args = *paging, work.rows, work.decode_lengths, work.columns, work.tiles, *terms
            invariant_attention(*args)
            return out
        # A widened copy is freed while it is still read, so decodes could get its memory.
        beside = work.tiles is not None and not widen.pays(qkv, cache.pages, layer.window)
        if work.tiles is not None:  # first, since they need whole SMs. Decodes fill the others
            prefill_attention(qkv, cache.pages, cache.tables, work.tiles, *terms)
        if work.decode_lengths is not None:
            lists = work.pieces, work.merges, work.prefix
            if 0 < layer.window <= _SHORT_WINDOW:
                lists = None, None, None
            if work.columns == 1:
                args = *paging, work.rows, work.decode_lengths, *lists, *terms, beside
                decode_attention(*args)
            else:
                shape = -1, work.columns
                args = *paging, work.rows.view(shape), work.decode_lengths.view(shape), *lists[:2]
                args += *terms, beside
                verify_attention(*args)
        return out

    def cache_latents(self, layer: LatentAttention, x: Tensor, scale: Tensor | None) -> Tensor:
        cache = self.caches[layer.index]
        assert isinstance(cache, LayerCache)
        where = cache.pages, self.positions, self.group_slots[cache.group]
        rope = layer.cos_sin, layer.interleaved
        return cache_latents(x, *where, *rope, layer.q_gain, layer.norm_eps, scale)

    def attend_latents(self, layer: LatentAttention, q: Tensor, turning: Tensor) -> Tensor:
        cache = self.caches[layer.index]
        assert isinstance(cache, LayerCache)
        work, out = self.work[cache.shape], q.new_empty(q.shape)
        inputs = q, turning, layer.gain, layer.cos_sin, cache.pages, cache.tables
        terms = out, layer.interleaved, layer.scale
        if work.decode_lengths is not None:
            rows, lengths = (x.view(-1, work.columns) for x in (work.rows, work.decode_lengths))
            pieces, merges = (None, None) if is_invariant() else (work.pieces, work.merges)
            latent_decode(*inputs, rows, lengths, pieces, merges, *terms)
        if work.tiles is not None:
            latent_prefill(*inputs, work.tiles, *terms)
        return out

    def recur(self, layer: DeltaNet, x: Tensor, gates: Tensor) -> Tensor:
        state, work = self.caches[layer.index], self.work[0]
        assert isinstance(state, LayerState)
        out = x.new_empty((x.shape[0], layer.heads * layer.head_size))
        weights = layer.conv, layer.log_rate, layer.rate_bias, layer.gain, layer.norm_eps
        shared = x, gates, *weights, state.pool, state.tables, state.first_line
        if self.updates is not None and work.decode_lengths is not None:
            rows, lengths = (x.view(-1, work.columns) for x in (work.rows, work.decode_lengths))
            updates = self.updates[state.first_line // layer.state_lines]
            delta_verify(*shared, rows, lengths, updates, out)
        elif work.decode_lengths is not None and not is_invariant():  # else they are chunks too
            delta_decode(*shared, work.rows, work.decode_lengths, out)
        if self.recurrent is not None:
            delta_prefill(*shared, *self.recurrent, out)
        return out
