"""Reductions, and the softmax and normalizations that are made of them."""

import functools
import math
from typing import Any

import torch

from tokenjet.trt.converters.pointwise import math_dtype
from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.registry import converter

aten = torch.ops.aten


def _axes(x: Value, dims: int | list[int] | None) -> list[int]:
    """No dimensions means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return [dim % x.rank for dim in dims] if dims and x.rank else list(range(x.rank))


def _reduce(op: str, net: Network, out: Spec, x: Value, dims: Any = None, *_: Any) -> Value:
    x = net.cast(net.cast(x, out.dtype), math_dtype(out.dtype))
    return net.reshape(net.reduce(op, x, _axes(x, dims)), out.shape)


def _reduce_all(op: str, net: Network, out: Spec, x: Value, *_: Any) -> Value:
    return _reduce(op, net, out, x)


for _op, _by_dim, _whole in (
    ("SUM", aten.sum.dim_IntList, aten.sum.default),
    ("AVG", aten.mean.dim, aten.mean.default),
    ("MAX", aten.amax.default, aten.max.default),
    ("MIN", aten.amin.default, aten.min.default),
):
    converter(_by_dim)(functools.partial(_reduce, _op))
    converter(_whole)(functools.partial(_reduce_all, _op))


@converter(aten.any.default, aten.any.dim, aten.any.dims)
def any_(net: Network, out: Spec, x: Value, dims: Any = None, *_: Any) -> Value:
    # A sum, since the maximum of nothing is not 0. An empty list here means no dimensions.
    return net.cast(x, torch.bool) if dims == [] else _reduce("SUM", net, out, x, dims)


def _first_extreme(op: str, net: Network, out: Spec, x: Value, dim: int | None, *_: Any) -> Value:
    """TensorRT's TopK leaves ties open, where PyTorch gives the first and prefers a NaN."""
    if dim is None or not x.rank:
        x, dim = net.reshape(x, [math.prod(x.shape)]), 0
    axis, x = dim % x.rank, net.cast(x, math_dtype(x.dtype))
    length = x.shape[axis]
    places = net.reshape(net.arange(length), (length, *[1] * (x.rank - 1 - axis)))
    ranked = net.where(net.binary("EQUAL", x, net.reduce(op, x, [axis])), places, length)
    if x.dtype.is_floating_point:
        ranked = net.where(net.unary("ISNAN", x), net.binary("SUB", places, length), ranked)
    first = net.reduce("MIN", ranked, [axis])
    first = net.where(net.binary("LESS", first, 0), net.binary("SUM", first, length), first)
    return net.reshape(first, out.shape)


converter(aten.argmax.default)(functools.partial(_first_extreme, "MAX"))
converter(aten.argmin.default)(functools.partial(_first_extreme, "MIN"))


@converter(aten.cumsum.default)
def cumsum(net: Network, out: Spec, x: Value, dim: int, *_: Any) -> Value:
    x = net.cast(net.cast(x, out.dtype), math_dtype(out.dtype))
    return net.cumsum(x, dim % x.rank) if x.rank else x


@converter(aten._softmax.default)
def softmax(net: Network, out: Spec, x: Value, dim: int, *_: Any) -> Value:
    x = net.with_rank(net.cast(x, torch.float32), max(x.rank, 1))
    return net.reshape(net.softmax(x, dim % x.rank), out.shape)


@converter(aten._log_softmax.default)
def log_softmax(net: Network, out: Spec, x: Value, dim: int, *_: Any) -> Value:
    x, axes = net.cast(x, torch.float32), _axes(x, dim)
    shifted = net.binary("SUB", x, net.reduce("MAX", x, axes))
    total = net.reduce("SUM", net.unary("EXP", shifted), axes)
    return net.binary("SUB", shifted, net.unary("LOG", total))


def _inverse_deviation(net: Network, variance: Value, eps: float) -> Value:
    variance = net.cast(variance, torch.float32)
    return net.unary("RECIP", net.unary("SQRT", net.binary("SUM", variance, eps)))


def _standardize(net: Network, x: Value, axes: list[int], eps: float) -> list[Value]:
    """The normalized tensor, its mean and its inverse deviation, in float32."""
    x = net.cast(x, torch.float32)
    mean = net.reduce("AVG", x, axes)
    centred = net.binary("SUB", x, mean)
    variance = net.reduce("AVG", net.binary("PROD", centred, centred), axes)
    scale = _inverse_deviation(net, variance, eps)
    return [net.binary("PROD", centred, scale), mean, scale]


def _affine(net: Network, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else net.binary("PROD", x, weight)
    return x if bias is None else net.binary("SUM", x, bias)


def per_channel(net: Network, x: Spec, vector: Any) -> Any:
    """A vector, or None, shaped to broadcast along the second axis of `x`."""
    return vector and net.reshape(vector, (*vector.shape, *[1] * (x.rank - 2)))


@converter(aten.native_layer_norm.default)
def layer_norm(
    net: Network, out: Any, x: Value, shape: list[int], weight: Any, bias: Any, eps: float
) -> list[Value]:
    normal, *statistics = _standardize(net, x, list(range(x.rank - len(shape), x.rank)), eps)
    return [_affine(net, normal, weight, bias), *statistics]


@converter(aten.native_group_norm.default)
def group_norm(net: Network, out: Any, x: Value, weight: Any, bias: Any, *rest: Any) -> list[Value]:
    batch, channels, area, groups, eps = rest
    grouped = net.reshape(x, (batch, groups, channels // groups * area))
    normal, *statistics = _standardize(net, grouped, [2], eps)
    weight, bias = per_channel(net, x, weight), per_channel(net, x, bias)
    result = _affine(net, net.reshape(normal, x.shape), weight, bias)
    return [result, *(net.reshape(each, (batch, groups)) for each in statistics)]


def only_first_result(out: list[Spec | None], *_: Any) -> str | None:
    return "TensorRT gives only the first of this op's results" if any(out[1:]) else None


@converter(aten._native_batch_norm_legit_no_training.default, validator=only_first_result)
def batch_norm(net: Network, out: Any, x: Value, *rest: Any) -> list[Value]:
    *vectors, _momentum, eps = rest
    weight, bias, mean, variance = (per_channel(net, x, vector) for vector in vectors)
    centred = net.binary("SUB", net.cast(x, torch.float32), mean)
    normal = net.binary("PROD", centred, _inverse_deviation(net, variance, eps))
    return [_affine(net, normal, weight, bias)]
