"""Converts one segment of the graph to a TensorRT network, and builds its engine."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from tokenjet.trt.errors import TensorRTError
from tokenjet.trt.library import BUILD_LOCK, LOG, dtype_name, trt
from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.partition import is_size
from tokenjet.trt.plan import Engine
from tokenjet.trt.readback import read_back
from tokenjet.trt.registry import CONVERTERS, arguments_of, result_of, spec_of
from tokenjet.trt.sizes import Formula, Ranges


def build_engine(
    name: str,
    nodes: list[fx.Node],
    weights: Mapping[str, torch.Tensor],
    ranges: Ranges,
    tensors: dict[str, torch.Tensor],
    checks: list[Formula],
) -> Engine:
    """Adds the serialized engine and its weights to `tensors`, and what it assumes to `checks`."""
    inside = set(nodes)
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    outside = [node for node in sources if node not in inside and not is_size(node, ranges)]
    inputs = [node for node in outside if node.name not in weights]
    outputs = [
        node
        for node in nodes
        if any(user not in inside and not is_size(user, ranges) for user in node.users)
    ]
    with BUILD_LOCK:
        LOG.take_error()
        builder = trt.Builder(LOG)
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        net = Network(builder.create_network(strongly_typed), ranges)
        values = {node: spec_of(node.meta["val"]) for node in sources if is_size(node, ranges)}
        values |= {node: net.add_input(node.name, spec_of(node.meta["val"])) for node in inputs}
        values |= {node: net.constant(weights[node.name]) for node in outside if node not in values}
        for node in nodes:
            values[node] = _convert(net, node, values)
        for node in outputs:
            result = values[node].raw
            # Only where needed: after a scatter, TensorRT makes this a copy of the whole tensor.
            if result.is_network_input or result.is_network_output:
                result = net.raw.add_identity(result).get_output(0)
            result.name = node.name
            net.raw.mark_output(result)
        definition = read_back(net, name, tensors)
        tensors[name] = _serialize(builder, net)
    for check in net.checks:
        if check not in checks:
            checks.append(check)
    return Engine(
        name=name,
        inputs=[node.name for node in inputs],
        lengths=net.lengths,
        outputs=[node.name for node in outputs],
        output_dtypes=[dtype_name(values[node].dtype) for node in outputs],
        definition=definition,
    )


def _convert(net: Network, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    if node.target is operator.getitem:
        return values[node.all_input_nodes[0]][node.args[1]]
    origin, first_layer = f"{node.target} ({node.name})", net.raw.num_layers
    out = result_of(node)
    try:
        result = CONVERTERS[node.target].convert(net, out, *arguments_of(node, values.__getitem__))
        if isinstance(out, list):
            result = [spec and _conform(net, result[i], spec) for i, spec in enumerate(out)]
        else:
            result = _conform(net, result, out)
    except TensorRTError as error:
        raise TensorRTError(f"Cannot convert {origin}. {error}") from None
    for i in range(first_layer, net.raw.num_layers):
        net.raw.get_layer(i).metadata = origin
    return result


def _conform(net: Network, value: Any, spec: Spec) -> Value:
    """A converter's result, rounded to the traced type and checked against the traced shape."""
    if not isinstance(value, Value):
        raise TensorRTError(f"Its converter returned {value!r}. It must return a Value.")
    built = list(value.raw.shape)
    if len(built) != spec.rank or any(
        isinstance(want, int) and have not in (-1, want)
        for have, want in zip(built, spec.shape, strict=True)
    ):
        raise TensorRTError(f"Its converter gave shape {built}. It must give {list(spec.shape)}.")
    return Value(spec.shape, spec.dtype, net.cast(value, spec.dtype).raw)


def _serialize(builder: Any, net: Network) -> torch.Tensor:
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # float32 means float32, as in PyTorch's matmul
    if dynamic := [x for x in net.inputs if -1 in tuple(x.raw.shape)]:
        profile = builder.create_optimization_profile()
        for x in dynamic:
            low, high = zip(*map(net.ranges.bounds, x.shape), strict=True)
            typical = [net.ranges.typical(size) for size in x.shape]
            profile.set_shape(x.raw.name, [max(size, 0) for size in low], typical, high)
        config.add_optimization_profile(profile)
    serialized = builder.build_serialized_network(net.raw, config)
    if serialized is None:
        raise TensorRTError(
            f"TensorRT cannot build the engine: {LOG.take_error()}\n"
            "Check that the model runs at both ends of each Dim's range."
        )
    return torch.from_numpy(np.frombuffer(serialized, np.uint8))
