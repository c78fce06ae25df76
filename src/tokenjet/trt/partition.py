"""Decides which ops TensorRT runs, and groups them into as few engines as their order allows."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from tokenjet.trt.library import MAX_RANK, TRT_DTYPES, dtype_name
from tokenjet.trt.network import Spec
from tokenjet.trt.plan import Fallback
from tokenjet.trt.registry import CONVERTERS, arguments_of, result_of, spec_of
from tokenjet.trt.sizes import Ranges


@dataclass(frozen=True, slots=True)
class Segment:
    in_engine: bool
    nodes: list[fx.Node]


def is_size(node: fx.Node, ranges: Ranges) -> bool:
    """Whether the inputs' shapes decide this node. Whoever needs it then computes it."""
    example = node.meta.get("val")
    return isinstance(example, int | torch.SymInt | torch.SymBool) and ranges.covers(example)


def partition(graph: fx.Graph, ranges: Ranges) -> tuple[list[Segment], list[Fallback]]:
    """The segments in running order, and why each op outside an engine is there."""
    # Odd stages are engines. First every node goes as early as it can.
    stages: dict[fx.Node, int] = {}
    fallback, last_in_torch = [], 0
    for node in graph.nodes:
        if node.op != "call_function" or is_size(node, ranges):
            continue
        stage = max((stages.get(source, 0) for source in node.all_input_nodes), default=0)
        if node.target is operator.getitem:
            stages[node] = stage
        elif reason := _reason_to_decline(node, ranges):
            fallback.append(Fallback(op_name(node.target), node.name, reason))
            # PyTorch's ops keep their order, as random ones and assertions must.
            stages[node] = last_in_torch = max(stage + stage % 2, last_in_torch)
        else:
            stages[node] = stage | 1

    # Then engine nodes sink to their first user, so that a weight's transpose, say, stays with
    # its product and is not handed from one engine to another.
    final = max((stage for stage in stages.values() if stage % 2), default=1)
    for node in reversed(stages):
        if stages[node] % 2:
            users = [stages[user] for user in node.users if user in stages]
            stages[node] = min([final, *((stage - 1) | 1 for stage in users)])
    for node in stages:
        if node.target is operator.getitem:
            stages[node] = stages[node.all_input_nodes[0]]

    return [
        Segment(bool(stage % 2), [node for node in stages if stages[node] == stage])
        for stage in sorted(set(stages.values()))
    ], fallback


def op_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"python.{target.__name__}"


def _reason_to_decline(node: fx.Node, ranges: Ranges) -> str | None:
    if (converter := CONVERTERS.get(node.target)) is None:
        return "it has no converter"
    for each in (*node.all_input_nodes, node):
        for example in tree_leaves(each.meta.get("val")):
            if reason := _unsupported(example, ranges):
                return reason
    if converter.validate is None:
        return None
    arguments = arguments_of(node, lambda source: spec_of(source.meta["val"]))
    return converter.validate(result_of(node), *arguments)


def _unsupported(example: Any, ranges: Ranges) -> str | None:
    if isinstance(example, torch.SymFloat | torch.SymBool):
        return "one of its arguments is a float or a bool that is computed at run time"
    spec = spec_of(example)
    sizes = [spec] if isinstance(example, torch.SymInt) else []
    if isinstance(spec, Spec):
        if spec.dtype not in TRT_DTYPES:
            return f"TensorRT does not compute in {dtype_name(spec.dtype)}"
        if spec.rank > MAX_RANK:
            return f"a tensor has {spec.rank} dimensions, and TensorRT allows {MAX_RANK}"
        sizes = list(spec.shape)
    if not all(map(ranges.covers, sizes)):
        return "one of its sizes depends on the data, or is not integer arithmetic on shapes"
    return None
