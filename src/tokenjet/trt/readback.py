"""Reads a network back from TensorRT, so that the evaluator sees what the builder sees."""

from typing import Any

import numpy as np
import torch

from tokenjet.trt.library import TORCH_DTYPES, dtype_name, trt
from tokenjet.trt.network import Network
from tokenjet.trt.plan import Definition, Layer

_WINDOW = ("stride_nd", "pre_padding", "post_padding", "padding_mode")
# For each kind of layer: its class, and the attributes that decide what it computes.
_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "ACTIVATION": (trt.IActivationLayer, ("type",)),
    "CONCATENATION": (trt.IConcatenationLayer, ("axis",)),
    "CONSTANT": (trt.IConstantLayer, ()),
    "CONVOLUTION": (trt.IConvolutionLayer, (*_WINDOW, "dilation_nd", "num_groups")),
    "CUMULATIVE": (trt.ICumulativeLayer, ("op", "exclusive", "reverse")),
    "ELEMENTWISE": (trt.IElementWiseLayer, ("op",)),
    "FILL": (trt.IFillLayer, ("operation",)),
    "GATHER": (trt.IGatherLayer, ("mode", "axis", "num_elementwise_dims")),
    "MATRIX_MULTIPLY": (trt.IMatrixMultiplyLayer, ("op0", "op1")),
    "POOLING": (
        trt.IPoolingLayer,
        (*_WINDOW, "type", "window_size_nd", "average_count_excludes_padding"),
    ),
    "REDUCE": (trt.IReduceLayer, ("op", "axes", "keep_dims")),
    "SCATTER": (trt.IScatterLayer, ("mode",)),
    "SHUFFLE": (
        trt.IShuffleLayer,
        ("first_transpose", "reshape_dims", "second_transpose", "zero_is_placeholder"),
    ),
    "SLICE": (trt.ISliceLayer, ("start", "shape", "stride", "mode")),
    "SOFTMAX": (trt.ISoftMaxLayer, ("axes",)),
    "UNARY": (trt.IUnaryLayer, ("op",)),
}


def read_back(net: Network, prefix: str, tensors: dict[str, torch.Tensor]) -> Definition:
    """The layers that the outputs need. Their weights go into `tensors`, named from `prefix`."""
    raw = net.raw
    numbers = {raw.get_input(i).name: i for i in range(raw.num_inputs)}
    makers = {}
    for i in range(raw.num_layers):
        layer = raw.get_layer(i)
        makers.update({layer.get_output(j).name: i for j in range(layer.num_outputs)})

    # Depth first, because `set_input` lets a layer read one that was added after it.
    outputs = [raw.get_output(i).name for i in range(raw.num_outputs)]
    layers, pending = [], outputs[::-1]
    while pending:
        if pending[-1] in numbers:
            pending.pop()
            continue
        index = makers[pending[-1]]
        layer = raw.get_layer(index)
        inputs = [layer.get_input(i) for i in range(layer.num_inputs)]
        if missing := [x.name for x in inputs if x is not None and x.name not in numbers]:
            pending += missing[::-1]
            continue
        kind, settings = _settings(layer)
        if kind == "CONSTANT":
            settings["tensor"] = f"{prefix}/{index}"
            known = net.weights.get(index)  # bfloat16 cannot be read back as an array
            tensors[settings["tensor"]] = _weights(layer) if known is None else known
        results = [layer.get_output(i) for i in range(layer.num_outputs)]
        layers.append(
            Layer(
                kind=kind,
                inputs=[None if x is None else numbers[x.name] for x in inputs],
                outputs=[numbers.setdefault(x.name, len(numbers)) for x in results],
                dtypes=[dtype_name(TORCH_DTYPES.get(x.dtype, x.dtype)) for x in results],
                shapes=[list(x.shape) for x in results],
                settings=settings,
                origin=layer.metadata,
            )
        )
    return Definition(layers, [numbers[name] for name in outputs])


def _settings(layer: Any) -> tuple[str, dict[str, Any]]:
    kind = trt.ILayer.type.fget(layer).name  # some subclasses give `type` another meaning
    if kind not in _KINDS:
        return kind, {}
    layer.__class__, names = _KINDS[kind]  # `get_layer` returns a bare ILayer
    return kind, {name: _plain(getattr(layer, name)) for name in names}


def _plain(setting: Any) -> Any:
    if isinstance(setting, trt.Permutation):
        return [setting[i] for i in range(trt.Dims.MAX_DIMS)]
    if isinstance(setting, trt.Dims):
        return list(setting) if setting.__len__() >= 0 else None
    return getattr(setting, "name", setting)


def _weights(layer: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(layer.weights)).reshape(tuple(layer.shape))
