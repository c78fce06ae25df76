"""Convolution and pooling. TensorRT wants a batch axis and two or three spatial ones."""

from typing import Any

import torch

from tokenjet.trt.converters.linear import only_floats
from tokenjet.trt.converters.reduction import only_first_result, per_channel
from tokenjet.trt.library import TRT_DTYPES, trt
from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.registry import converter

aten = torch.ops.aten


def _per_axis(values: list[int], count: int) -> list[int]:
    return list(values) * (count // len(values))


def _plain_convolution(out: Spec, x: Spec, weight: Spec, *options: Any) -> str | None:
    if options[4]:
        return "transposed convolution has no converter"
    if not all(isinstance(size, int) for size in weight.shape):
        return "the kernel's shape is dynamic"
    return only_floats(out)


@converter(aten.convolution.default, validator=_plain_convolution)
def convolution(net: Network, out: Spec, x: Value, weight: Value, *options: Any) -> Value:
    bias, stride, padding, dilation, _, _, groups = options
    stride, padding, dilation = (_per_axis(v, x.rank - 2) for v in (stride, padding, dilation))
    extra = [1] * (x.rank == 3)
    x, weight = net.reshape(x, (*x.shape, *extra)), net.reshape(weight, (*weight.shape, *extra))
    unset = trt.Weights(TRT_DTYPES[x.dtype])
    layer = net.raw.add_convolution_nd(x.raw, weight.shape[0], weight.shape[2:], unset, unset)
    layer.set_input(1, weight.raw)
    layer.stride_nd, layer.dilation_nd = stride + extra, dilation + extra
    layer.padding_nd, layer.num_groups = padding + [0] * len(extra), groups
    result = net.reshape(net.wrap(layer, (*out.shape, *extra)), out.shape)
    return result if bias is None else net.binary("SUM", result, per_channel(net, out, bias))


def _pool(
    net: Network, out: Spec, x: Value, kind: Any, *geometry: list[int], count_padding: bool = True
) -> Value:
    window, stride, padding = geometry
    layer = net.raw.add_pooling_nd(net.with_rank(x, 4).raw, kind, _per_axis(window, 2))
    layer.stride_nd, layer.padding_nd = _per_axis(stride or window, 2), _per_axis(padding, 2)
    layer.average_count_excludes_padding = not count_padding
    return net.reshape(net.wrap(layer, (1, *out.shape)[-4:]), out.shape)


def _plain_pool(x: Spec, ceil_mode: bool) -> str | None:
    if ceil_mode:
        return "with ceil_mode, TensorRT keeps a last window that PyTorch may drop"
    return None if x.dtype.is_floating_point else "TensorRT pools only floats"


def _plain_max_pool(out: Any, x: Spec, *options: Any) -> str | None:
    *_, dilation, ceil_mode = options
    if set(dilation) != {1}:
        return "TensorRT has no dilated pooling"
    return only_first_result(out) or _plain_pool(x, ceil_mode)


@converter(aten.max_pool2d_with_indices.default, validator=_plain_max_pool)
def max_pool(net: Network, out: Any, x: Value, *options: Any) -> list[Value]:
    return [_pool(net, out[0], x, trt.PoolingType.MAX, *options[:3])]


def _plain_average_pool(out: Spec, x: Spec, *options: Any) -> str | None:
    *_, ceil_mode, _, divisor = options
    return "TensorRT has no divisor_override" if divisor else _plain_pool(x, ceil_mode)


@converter(aten.avg_pool2d.default, validator=_plain_average_pool)
def average_pool(net: Network, out: Spec, x: Value, *options: Any) -> Value:
    return _pool(net, out, x, trt.PoolingType.AVERAGE, *options[:3], count_padding=options[4])


def _even_windows(out: Spec, x: Spec, target: list[int]) -> str | None:
    pairs = zip(x.shape[-2:], target, strict=True)
    if all(isinstance(size, int) and size % count == 0 for size, count in pairs):
        return None
    return "the input's height and width are not fixed multiples of the output's"


@converter(aten._adaptive_avg_pool2d.default, validator=_even_windows)
def adaptive_average_pool(net: Network, out: Spec, x: Value, target: list[int]) -> Value:
    window = [size // count for size, count in zip(x.shape[-2:], target, strict=True)]
    return _pool(net, out, x, trt.PoolingType.AVERAGE, window, window, [0])
