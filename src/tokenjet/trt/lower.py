"""Turns a module or an exported program into a graph of ATen ops that mutates nothing."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from tokenjet.trt.registry import CONVERTERS, overload_of

aten = torch.ops.aten


def lower(exported: ExportedProgram, extra: Mapping[Any, Callable[..., Any]]) -> ExportedProgram:
    """Decomposes every op that has no converter. Mutations become outputs."""
    table = torch.export.default_decompositions()
    for op in CONVERTERS:
        if op in table:
            del table[op]
    replacements = {overload_of(op): function for op, function in extra.items()}
    # A table is consulted after mutations are removed, too late for an op that mutates. So the
    # calls themselves are redirected while the graph is traced again.
    originals = {node: node.target for node in exported.graph.nodes if node.target in replacements}
    try:
        for node, op in originals.items():
            node.target = replacements[op]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch's, about its own calls
            lowered = exported.run_decompositions(table)
    finally:
        for node, op in originals.items():
            node.target = op

    graph: fx.Graph = lowered.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)  # the inputs' types are checked on every call, and fix the rest
    graph.eliminate_dead_code()
    return lowered
