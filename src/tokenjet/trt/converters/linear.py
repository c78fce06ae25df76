"""Matrix products and attention."""

import math
from typing import Any

import torch

from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.registry import converter

aten = torch.ops.aten


def only_floats(out: Spec, *_: Any) -> str | None:
    return None if out.dtype.is_floating_point else "TensorRT multiplies only matrices of floats"


@converter(aten.mm.default, aten.bmm.default, aten.matmul.default, validator=only_floats)
def matmul(net: Network, out: Spec, a: Value, b: Value, transpose_b: bool = False) -> Value:
    if b.rank == 1:  # as a matrix product, it can crash the builder's merging of products
        product = net.reduce("SUM", net.binary("PROD", net.cast(a, torch.float32), b), [a.rank - 1])
    else:
        product = net.matmul(net.with_rank(a, max(a.rank, 2)), b, transpose_b)
    return net.reshape(product, out.shape)


@converter(aten.linear.default, validator=only_floats)
def linear(net: Network, out: Spec, x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul(net, out, x, weight, transpose_b=True)
    return product if bias is None else net.binary("SUM", product, bias)


@converter(aten.addmm.default, validator=only_floats)
def addmm(net: Network, out: Spec, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = net.matmul(a, b)
    product = product if alpha == 1 else net.binary("PROD", product, alpha)
    if beta == 0:  # the bias is not read at all, so a NaN in it does not spread
        return product
    return net.binary("SUM", product, bias if beta == 1 else net.binary("PROD", bias, beta))


def _plain_attention(
    out: Spec, q: Spec, k: Spec, v: Spec, mask: Any, dropout: float, *_: Any
) -> str | None:
    if dropout:
        return "dropout draws random numbers. Call eval() on the module first"
    return None if isinstance(q.shape[-1], int) else "the head size is dynamic"


def _repeat_heads(net: Network, x: Value, heads: int) -> Value:
    *batch, own, length, size = x.shape
    if own in (1, heads):
        return x
    spread = net.reshape(x, (*batch, own, 1, length, size))
    spread = net.expand(spread, (*batch, own, heads // own, length, size))
    return net.reshape(spread, (*batch, heads, length, size))


@converter(aten.scaled_dot_product_attention.default, validator=_plain_attention)
def attention(net: Network, out: Spec, q: Value, k: Value, v: Value, *options: Any) -> Value:
    mask, _dropout, causal, scale, grouped = options
    if grouped:
        k, v = _repeat_heads(net, k, q.shape[-3]), _repeat_heads(net, v, q.shape[-3])
    # Scaled before the product, which could otherwise overflow float16.
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q = net.cast(net.binary("PROD", net.cast(q, torch.float32), scale), q.dtype)
    scores = net.cast(net.matmul(q, k, transpose_b=True), torch.float32)
    if causal:
        rows = net.reshape(net.arange(q.shape[-2]), (q.shape[-2], 1))
        scores = net.where(net.binary("LESS", rows, net.arange(k.shape[-2])), -math.inf, scores)
    if mask is not None and mask.dtype == torch.bool:
        scores = net.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = net.binary("SUM", scores, mask)
    result = net.matmul(net.cast(net.softmax(scores, scores.rank - 1), v.dtype), v)
    if mask is None:
        return result
    # A query that may see nothing gets zeros from PyTorch, and NaN from a softmax.
    best = net.reduce("MAX", net.cast(mask, torch.float32), [mask.rank - 1])
    blind = net.binary("EQUAL", best, 0 if mask.dtype == torch.bool else -math.inf)
    return net.where(blind, 0, result)
