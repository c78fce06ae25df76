"""The engine's form of `Batch`: sequences of any lengths over a paged KV cache."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tokenjet.graphs import eager
from tokenjet.kernels.attention_decode import decode_attention
from tokenjet.kernels.attention_prefill import prefill_attention
from tokenjet.kernels.quantize import empty_output
from tokenjet.kernels.rope_cache import rope_cache
from tokenjet.layers.attention import Attention


@dataclass(frozen=True, slots=True)
class LayerCache:
    pages: Tensor  # [blocks, kv_heads, 2, block_size, head_size]
    group: int
    tables: Tensor  # its group's: [rows, blocks]


@dataclass(slots=True)
class Sequences:
    """The sequences of the current step. The runner updates one in place, for graphs to read."""

    rows: Tensor
    lengths: Tensor
    offsets: Tensor
    span: Tensor  # [1]: the fewest keys that a program of decode attention takes
    num_decodes: int = 0  # the first ones, which add one token each
    splits: int = 1

    @eager
    def attend(
        self, layer: Attention, cache: LayerCache, qkv: Tensor, out: Tensor, scale: Tensor | None
    ) -> None:
        """Piecewise graphs step around this: its kernels and grids depend on the batch."""
        args: tuple[Any, ...]
        shared = qkv, cache.pages, cache.tables
        rest = out, layer.sinks, scale, layer.window, layer.k_scale, layer.v_scale
        if count := self.num_decodes:
            splits = 1 if 0 < layer.window <= 256 else self.splits
            args = *shared, self.rows[:count], self.lengths[:count], *rest, self.span, splits
            decode_attention(*args)
        if count < len(self.rows):
            args = *shared, self.rows, self.lengths, *rest, self.offsets, count
            prefill_attention(*args)


@dataclass(frozen=True, slots=True)
class PagedBatch:
    sequences: Sequences
    caches: list[LayerCache]
    positions: Tensor
    group_slots: tuple[Tensor, ...]

    @property
    def slots(self) -> Tensor | None:
        return self.group_slots[0]

    def attend(self, layer: Attention, qkv: Tensor, out_scale: Tensor | None) -> Tensor:
        cache = self.caches[layer.index]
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
        )
        out = empty_output(qkv, layer.num_heads * layer.head_size, out_scale)
        self.sequences.attend(layer, cache, qkv, out, out_scale)
        return out
