"""The exportable form of `Batch`: rows of equal length over a cache that is allocated whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels.rope_cache import rotate
from tokenjet.layers.attention import Attention


@dataclass(frozen=True, slots=True)
class StaticBatch:
    """Plain ATen with no data-dependent sizes. It has no FP8 and no attention sinks.

    A token is cached at its position and sees the positions up to it, so rows may stand at
    different lengths, and whatever finite values lie beyond are ignored.
    """

    positions: Tensor  # [batch, length]
    caches: Sequence[Tensor]  # for each layer: [batch, max_len, 2, kv_heads, head_size]

    @property
    def slots(self) -> Tensor | None:
        return None

    def attend(self, layer: Attention, qkv: Tensor, out_scale: Tensor | None) -> Tensor:
        if out_scale is not None or layer.sinks is not None:
            raise NotImplementedError("A static cache supports neither FP8 nor attention sinks.")
        positions, cache = self.positions, self.caches[layer.index]
        (batch, length), tokens, size = positions.shape, qkv.shape[0], layer.head_size
        counts = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
        # No view has a -1, which tracing turns into a quotient that slows every later op.
        q, k, v = qkv.view(tokens, sum(counts), size).split(counts, dim=1)
        angles = F.embedding(positions.flatten(), layer.cos_sin)
        q = rotate(q, angles, layer.q_norm, layer.norm_eps).to(qkv.dtype)
        k = rotate(k, angles, layer.k_norm, layer.norm_eps).to(qkv.dtype)

        # The indexed dimensions lead, so the write needs no transpose of the cache.
        rows = torch.arange(batch, device=cache.device)[:, None]
        cache[rows, positions] = torch.stack((k, v), dim=1).view(batch, length, *cache.shape[2:])

        age = positions[:, None, :, None] - torch.arange(cache.shape[1], device=cache.device)
        visible = (age >= 0) & (age < layer.window) if layer.window else age >= 0
        queries = q.view(batch, length, layer.num_heads, size).transpose(1, 2)
        keys, values = cache.permute(2, 0, 3, 1, 4).unbind()
        out = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        out = out.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        return out.view(tokens, layer.num_heads * size)
