"""RoPE and the KV write on the CPU, in NumPy, whose calls cost a fraction of PyTorch's."""

import numpy as np
import torch
from torch import Tensor

from tokenjet.kernels.cpu.widen import widen
from tokenjet.kernels.quantize import FP8, FP8_MAX
from tokenjet.kernels.rope_cache import rope_cache

_SIGNS = np.array([[-1], [1]], np.float32)


@rope_cache.register_kernel("cpu")
def rope_cache_cpu(
    qkv: Tensor, cache: Tensor, positions: Tensor, slots: Tensor, cos_sin: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, k_scale: float, v_scale: float,
) -> None:
    where = slots.tolist()
    if min(where, default=-1) < 0:  # only graphs pad their steps, and the CPU has none
        rope_cache.reference(
            qkv, cache, positions, slots, cos_sin, q_norm, k_norm, eps, k_scale, v_scale
        )
        return
    (_, kv_heads, _, block_size, size), tokens = cache.shape, len(where)
    wide = widen(qkv)  # in float32, `qkv` itself
    heads = wide.numpy().reshape(tokens, -1, size)
    first_k = heads.shape[1] - 2 * kv_heads
    turned = heads[:, :-kv_heads]
    if q_norm is not None and k_norm is not None:
        turned /= np.sqrt(np.einsum("ths,ths->th", turned, turned) / size + eps)[..., None]
        turned[:, :first_k] *= q_norm.float().numpy()
        turned[:, first_k:] *= k_norm.float().numpy()
    halves = turned.reshape(tokens, -1, 2, size // 2)
    angles = cos_sin.numpy().take(positions.numpy(), 0).reshape(tokens, 1, 2, -1)
    crossed = halves[:, :, ::-1] * (angles[:, :, 1:] * _SIGNS)
    halves *= angles[:, :, :1]
    halves += crossed

    kept = qkv
    if cache.dtype == FP8:
        kv = wide[:, first_k * size :].view(tokens, 2, -1)
        kept = kv.div_(kv.new_tensor([[k_scale], [v_scale]])).clamp_(-FP8_MAX, FP8_MAX).to(FP8)
        kv.copy_(widen(kept))
    if wide is not qkv:
        qkv.copy_(wide)
    # As bytes, since NumPy has neither bfloat16 nor FP8.
    pages = cache.view(torch.uint8).numpy()
    new = kept.view(torch.uint8).numpy().reshape(tokens, -1, kv_heads, pages.shape[-1])[:, -2:]
    blocks, offsets = divmod(where[0] if tokens == 1 else slots.numpy(), block_size)
    pages[blocks, :, :, offsets] = new.swapaxes(1, 2)
