"""The ops left in PyTorch, as plain data that can be stored and run.

An argument is a number, a string, None, a list of arguments, or a dict of one entry whose key says
what it stands for. An op is named, and found only among registered ops and a fixed set of
functions, so that a file cannot bring code with it.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from tokenjet.trt.errors import TensorRTError
from tokenjet.trt.partition import is_size, op_name
from tokenjet.trt.plan import Call
from tokenjet.trt.sizes import Ranges, compute, to_formula

_OPERATORS = "getitem add sub mul truediv floordiv mod pow neg pos abs and_ or_ eq ne lt le gt ge"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    op_name(function): function
    for function in (
        *(getattr(operator, name) for name in _OPERATORS.split()),
        *(math.ceil, math.floor, math.trunc, round),
        *(torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not),
        *(torch.sym_ite, torch.sym_sum, torch._sym_sqrt),  # type: ignore[attr-defined]
    )
}
_HIGHER_ORDER = ("cond", "while_loop", "map_impl", "auto_functionalized", "auto_functionalized_v2")
_TOUCH_FILES = ("aten.from_file.", "aten.save.")
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_READ_STORAGE = ("aten.as_strided.default", "aten.as_strided_scatter.default")


def encode_call(node: fx.Node, ranges: Ranges) -> Call:
    name = op_name(node.target)
    find_op(name)
    if name in _READ_STORAGE:
        x = node.all_input_nodes[0].meta["val"]
        if x._base is not None or not x.is_contiguous():
            raise TensorRTError(
                f"{name} ({node.name}) reads the memory behind a view, which an engine does not "
                "keep. Apply it to x.clone(memory_format=torch.contiguous_format)."
            )
    return Call(
        output=node.name,
        op=name,
        inputs=[source.name for source in node.all_input_nodes],
        args=encode(node.args, ranges),
        kwargs={key: encode(value, ranges) for key, value in node.kwargs.items()},
    )


def encode(argument: Any, ranges: Ranges) -> Any:
    if isinstance(argument, fx.Node):
        if argument.op == "get_attr":
            owner = argument.graph.owning_module
            return encode(operator.attrgetter(str(argument.target))(owner), ranges)
        if is_size(argument, ranges):
            return {"size": to_formula(argument.meta["val"])}
        return {"value": argument.name}
    if isinstance(argument, fx.GraphModule):
        return {"graph": _encode_graph(argument.graph, ranges)}
    if isinstance(argument, list | tuple):
        return [encode(item, ranges) for item in argument]
    if isinstance(argument, _ENUMS):
        return {"enum": str(argument).removeprefix("torch.")}
    if isinstance(argument, torch.device):
        return {"device": None}  # wherever the program runs
    if isinstance(argument, OpOverload):
        return {"op": op_name(argument)}
    if isinstance(argument, complex):
        return {"complex": [argument.real, argument.imag]}
    if argument is None or isinstance(argument, int | float | str):
        return argument
    raise TensorRTError(
        f"An op left in PyTorch takes a {type(argument).__name__}, which a program cannot hold. "
        "Move that op out of the module."
    )


def _encode_graph(graph: fx.Graph, ranges: Ranges) -> list[Any]:
    """The body of a branch or a loop, as its parameters, its calls and its results."""
    calls = [encode_call(node, ranges) for node in graph.nodes if node.op == "call_function"]
    return [
        [node.name for node in graph.find_nodes(op="placeholder")],
        [[call.output, call.op, call.inputs, call.args, call.kwargs] for call in calls],
        encode(graph.output_node().args[0], ranges),
    ]


def is_enum(name: str) -> bool:
    return isinstance(vars(torch).get(name), _ENUMS)


def find_op(name: str) -> Callable[..., Any]:
    namespace, _, rest = name.partition(".")
    try:
        op = _FUNCTIONS[name] if namespace == "python" else operator.attrgetter(name)(torch.ops)
    except (KeyError, AttributeError):
        raise TensorRTError(
            f"The program calls {name}, which is not registered. Import what defines it first."
        ) from None
    if (
        namespace == "python"
        or (isinstance(op, HigherOrderOperator) and rest in _HIGHER_ORDER)
        or (isinstance(op, OpOverload) and str(op) == name and not name.startswith(_TOUCH_FILES))
    ):
        return op
    raise TensorRTError(f"A program may not call {name}. Move that op out of the module.")


class Frame:
    """The values of one run."""

    def __init__(
        self, values: dict[str, Any], symbols: Mapping[str, int], device: torch.device
    ) -> None:
        self.values, self.symbols, self.device = values, symbols, device

    def call(self, call: Call) -> None:
        op, args = find_op(call.op), self.decode(call.args)
        # An engine's results are contiguous, whatever strides tracing saw.
        if call.op in ("aten.view.default", "aten._unsafe_view.default"):
            op = torch.reshape
        elif call.op in _READ_STORAGE:
            args[0] = args[0].clone(memory_format=torch.contiguous_format)
        elif isinstance(op, HigherOrderOperator):
            args = [tuple(item) if isinstance(item, list) else item for item in args]
        kwargs = {key: self.decode(value) for key, value in call.kwargs.items()}
        try:
            self.values[call.output] = op(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if type(error) not in (RuntimeError, TypeError):
                raise  # callers catch these by type, as with running out of memory
            raise TensorRTError(
                f"{call.op} ({call.output}) failed in PyTorch: {error}\n"
                "Check that the module accepts these arguments. If it does, compile it again."
            ) from error

    def decode(self, argument: Any) -> Any:
        match argument:
            case list():
                return [self.decode(item) for item in argument]
            case {"value": name}:
                return self.values[name]
            case {"size": formula}:
                return compute(formula, self.symbols)
            case {"enum": name} if is_enum(name):
                return vars(torch)[name]
            case {"device": _}:
                return self.device
            case {"op": name}:
                return find_op(name)
            case {"complex": parts}:
                return complex(*parts)
            case {"graph": graph}:
                return functools.partial(self._run_graph, graph)
        return argument

    def _run_graph(self, graph: list[Any], *args: Any) -> Any:
        parameters, calls, results = graph
        frame = Frame(dict(zip(parameters, args, strict=True)), self.symbols, self.device)
        for fields in calls:
            frame.call(Call(*fields))
        returned = frame.decode(results)
        return tuple(returned) if isinstance(returned, list) else returned
