"""Turns an exported program into a graph of ATen ops that mutates nothing."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from tokenjet.trt.literals import hoist_literals
from tokenjet.trt.registry import CONVERTERS, overload_of

aten = torch.ops.aten


def lower(exported: ExportedProgram, extra: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    """Decomposes every op that has no converter. Mutations become outputs."""
    exported = hoist_literals(exported)
    targets = (node.target for node in exported.graph.nodes)
    custom = frozenset(op for op in targets if getattr(op, "namespace", "aten") != "aten")
    table = {op: function for op, function in _defaults(custom).items() if op not in CONVERTERS}
    with _restored(exported), warnings.catch_warnings():
        _redirect(exported.graph, extra)
        _prefer_buffers(exported)
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own calls
        lowered = exported.run_decompositions(table)

    graph: fx.Graph = lowered.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)  # the inputs' types are checked on every call, and fix the rest
    graph.eliminate_dead_code()
    return lowered


@functools.lru_cache(maxsize=1)
def _defaults(custom_ops: frozenset[Any]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's table. Making it visits every op, so it is made again only for other custom ops."""
    return torch.export.default_decompositions().materialize()


@contextlib.contextmanager
def _restored(exported: ExportedProgram) -> Iterator[None]:
    """Undoes the edits made to the caller's program for the sake of lowering it."""
    calls = [(node, node.target, node.args, node.kwargs) for node in exported.graph.nodes]
    constants = dict(exported.constants)
    try:
        yield
    finally:
        for node, target, args, kwargs in calls:
            node.target, node.args, node.kwargs = target, args, kwargs
        exported.constants.update(constants)


def _redirect(graph: fx.Graph, functions: Mapping[Any, Callable[..., Any]]) -> None:
    """Calls functions in place of ops. A table would see an op that mutates too late."""
    replacements = {overload_of(op): function for op, function in functions.items()}
    for node in graph.nodes:
        node.target = replacements.get(node.target, node.target)


def _prefer_buffers(exported: ExportedProgram) -> None:
    """Reads a constant that is also a buffer as that buffer, since only a buffer may be mutated.

    The export wrapper in transformers holds its StaticCache both ways.
    """
    signature, state = exported.graph_signature, {**exported.state_dict, **exported.constants}
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    buffers = {id(state[path]): nodes[name] for name, path in signature.inputs_to_buffers.items()}
    for name, path in signature.inputs_to_lifted_tensor_constants.items():
        if buffer := buffers.get(id(state[path])):
            nodes[name].replace_all_uses_with(buffer)
            exported.constants[path] = torch.empty_like(state[path])
