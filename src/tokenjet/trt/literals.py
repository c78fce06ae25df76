"""Moves tensor literals out of branches and loops, which then take them as operands.

PyTorch cannot decompose a body that holds a tensor, and a program stores only those of the top
graph.
"""

import copy
import operator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

# Each of these passes the operands in its last argument to all of its bodies, after any others.
_CONTROL_FLOW = (
    torch.ops.higher_order.cond,
    torch.ops.higher_order.while_loop,
    torch.ops.higher_order.map_impl,
)


def hoist_literals(exported: ExportedProgram) -> ExportedProgram:
    """The program itself if no body holds a tensor, or else a copy that shares its weights."""
    if not any(map(_literals, _graphs(exported.graph_module))):
        return exported
    hoisted = copy.copy(exported)
    hoisted._graph_module = copy.deepcopy(exported.graph_module)
    for module in reversed(_graphs(hoisted.graph_module)):  # the innermost first
        for node in list(module.graph.nodes):
            if node.target in _CONTROL_FLOW:
                _hoist(module, node)
        module.recompile()
    found = {str(node.target): _attribute(node) for node in _literals(hoisted.graph_module)}
    hoisted._constants = {**exported.constants, **found}
    return hoisted


def _hoist(module: fx.GraphModule, call: fx.Node) -> None:
    attributes = (_attribute(node) for node in call.all_input_nodes if node.op == "get_attr")
    bodies = [each for each in attributes if isinstance(each, fx.GraphModule)]
    literals = [node for body in bodies for node in _literals(body)]
    held = {(node.graph.owning_module, str(node.target)) for node in literals}
    for number, literal in enumerate(literals):
        name = f"{call.name}_literal_{number}"
        module.register_buffer(name, _attribute(literal))
        with module.graph.inserting_before(call):
            operand = module.graph.get_attr(name)
        operand.meta = dict(literal.meta)
        *leading, operands = call.args
        call.args = (*leading, (*operands, operand))  # type: ignore[misc]
        for body in bodies:
            start = next(node for node in body.graph.nodes if node.op != "placeholder")
            with body.graph.inserting_before(start):
                parameter = body.graph.placeholder(f"operand_{name}")
            parameter.meta = dict(literal.meta)
            if literal.graph is body.graph:
                literal.replace_all_uses_with(parameter)
                body.graph.erase_node(literal)
            body.recompile()
    for owner, name in held:  # or lowering takes it for a buffer that the program lacks
        delattr(owner, name)


def _graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [each for each in module.modules() if isinstance(each, fx.GraphModule)]


def _literals(module: fx.GraphModule) -> list[fx.Node]:
    nodes = module.graph.find_nodes(op="get_attr")
    return [node for node in nodes if isinstance(_attribute(node), torch.Tensor)]


def _attribute(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)
