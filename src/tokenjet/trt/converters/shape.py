"""Ops that make tensors or rearrange them. The traced result says what shape to produce."""

import math
from typing import Any

import sympy
import torch

from tokenjet.trt.converters.pointwise import math_dtype
from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.registry import converter
from tokenjet.trt.sizes import Size, as_size

aten = torch.ops.aten


def position(net: Network, index: Size, length: Size) -> Size:
    """An index counted from the start. A dynamic one must keep the sign that it was traced with."""
    if net.ranges.typical(index) < 0:
        net.require(index, -1)
        return index + length
    net.require(0, index)
    return index


def slice_start(net: Network, start: Size | None, length: Size) -> Size:
    return as_size(sympy.Min(sympy.Max(position(net, start or 0, length), 0), length))


@converter(
    aten.alias.default,
    aten.clone.default,
    aten.detach.default,
    aten.lift_fresh_copy.default,
    aten._to_copy.default,
)
def identity(net: Network, out: Spec, x: Value, *_: Any) -> Value:
    return net.cast(x, out.dtype)


@converter(
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def reshape(net: Network, out: Spec, x: Value, *_: Any) -> Value:
    return net.reshape(x, out.shape)


@converter(aten.permute.default)
def permute(net: Network, out: Spec, x: Value, order: list[int]) -> Value:
    return net.permute(x, [axis % x.rank for axis in order])


@converter(aten.expand.default)
def expand(net: Network, out: Spec, x: Value, *_: Any) -> Value:
    return net.expand(x, out.shape)


@converter(aten.copy.default)
def copy(net: Network, out: Spec, target: Value, source: Value, *_: Any) -> Value:
    return net.expand(net.cast(source, out.dtype), out.shape)


@converter(aten.repeat.default)
def repeat(net: Network, out: Spec, x: Value, counts: list[Size]) -> Value:
    x = net.with_rank(x, out.rank)
    for axis, count in enumerate(counts):
        if count != 1:
            size = x.shape[axis]
            block = (math.prod(x.shape[:axis]), 1, math.prod(x.shape[axis:]))
            tiled = net.expand(net.reshape(x, block), (block[0], count, block[2]))
            x = net.reshape(tiled, (*x.shape[:axis], count * size, *x.shape[axis + 1 :]))
    return x


@converter(aten.slice.Tensor)
def slice_(
    net: Network, out: Spec, x: Value, dim: int, start: Size, end: Size, step: Size
) -> Value:
    position(net, end or 0, x.shape[dim])  # for its check: x[:-n] is empty when n is 0
    return net.narrow(x, dim % x.rank, slice_start(net, start, x.shape[dim]), out.shape[dim], step)


@converter(aten.select.int)
def select(net: Network, out: Spec, x: Value, dim: int, index: Size) -> Value:
    start = position(net, index, x.shape[dim])
    return net.reshape(net.narrow(x, dim % x.rank, start, 1), out.shape)


@converter(aten.split_with_sizes.default)
def split(net: Network, out: Any, x: Value, sizes: list[Size], dim: int) -> list[Value]:
    return [net.narrow(x, dim % x.rank, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@converter(aten.flip.default)
def flip(net: Network, out: Spec, x: Value, dims: list[int]) -> Value:
    for dim in dims if x.rank else ():
        x = net.take(x, net.binary("SUB", x.shape[dim] - 1, net.arange(x.shape[dim])), dim % x.rank)
    return x


@converter(aten.cat.default)
def cat(net: Network, out: Spec, parts: list[Value], dim: int) -> Value:
    # PyTorch skips a part of shape [0], whatever the rank of the others.
    parts = [net.cast(part, out.dtype) for part in parts if part.rank == out.rank]
    return net.concat(parts, dim % out.rank)


def _at_least_zero(net: Network, size: Size) -> Size:
    low, high = net.ranges.bounds(size)
    return size if low >= 0 else 0 if high <= 0 else sympy.Max(size, 0)


@converter(aten.constant_pad_nd.default)
def pad(net: Network, out: Spec, x: Value, amounts: list[Size], value: Any) -> Value:
    for i in range(len(amounts) // 2):
        axis, pair = x.rank - 1 - i, amounts[2 * i : 2 * i + 2]
        cut = [_at_least_zero(net, -amount) for amount in pair]
        parts = [net.narrow(x, axis, cut[0], x.shape[axis] - sum(cut))]
        for side, amount in enumerate(_at_least_zero(net, amount) for amount in pair):
            if amount != 0:
                border = net.full((*x.shape[:axis], amount, *x.shape[axis + 1 :]), value, x.dtype)
                parts.insert(side * len(parts), border)
        x = net.concat(parts, axis)
    return x


@converter(aten.full.default, aten.full_like.default)
def full(net: Network, out: Spec, _like: Any, value: Any, *_: Any) -> Value:
    return net.full(out.shape, value, out.dtype)


@converter(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
def empty(net: Network, out: Spec, *_: Any) -> Value:
    return net.full(out.shape, 0, out.dtype)


@converter(aten.scalar_tensor.default)
def scalar_tensor(net: Network, out: Spec, value: Any, *_: Any) -> Value:
    return net.cast(value, out.dtype)


@converter(aten.arange.start_step)
def arange(net: Network, out: Spec, start: Any, _end: Any, step: Any, *_: Any) -> Value:
    counts = net.cast(net.arange(out.shape[0]), math_dtype(out.dtype))
    scaled = counts if step == 1 else net.binary("PROD", counts, step)
    return scaled if start == 0 else net.binary("SUM", scaled, start)
