"""Checks that the parts of a loaded plan fit each other.

A checksum shows that a file is as it was written, and not that what wrote it was right. Each
function here raises ValueError, with a clause that names the part that does not fit.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec
import torch

from tokenjet.trt.errors import TensorRTError
from tokenjet.trt.fallback import find_op, is_enum
from tokenjet.trt.library import named_dtype
from tokenjet.trt.plan import Call, Definition, Engine, Plan, Signature
from tokenjet.trt.sizes import Formula, is_formula, symbols_in

_ENUM_TYPE = re.compile("ScalarType|Layout|MemoryFormat")
_Graph = tuple[list[str], list[tuple[str, str, list[str], list[Any], dict[str, Any]]], Any]


def check_plan(plan: Plan, tensors: Mapping[str, torch.Tensor]) -> None:
    _check_signature(plan.signature)
    symbols, weights = plan.signature.ranges, [*plan.constants, *plan.buffers]
    _require(weights, tensors, "the plan reads the tensor")
    values: set[str] = set()
    _define([each.name for each in plan.signature.inputs] + weights, values)
    _require(plan.writes, values, "the plan writes to")
    _require(plan.buffers, plan.writes, "the plan needs the new value of")
    for step in plan.steps:
        if isinstance(step, Engine):
            _require(step.inputs, values, f"{step.name} reads")
            _require(step.lengths, symbols, f"{step.name} reads the size")
            _check_engine(step, tensors)
            _define(step.outputs, values)
        else:
            _check_call(step, values, symbols)
    _require([*_reads(plan.outputs, symbols), *plan.writes.values()], values, "the plan returns")


def _require(names: Iterable[Any], known: Collection[Any], reader: str) -> None:
    for name in names:
        if not isinstance(name, str | int) or name not in known:
            raise ValueError(f"{reader} {name!r}, which is missing")


def _define(names: Iterable[Any], known: set[Any]) -> None:
    for name in names:
        if name in known:
            raise ValueError(f"{name!r} is defined twice")
        known.add(name)


def _check_signature(signature: Signature) -> None:
    sizes = [size for each in signature.inputs for size in each.shape or ()]
    for formula in (*sizes, *signature.guards, *signature.checks):
        _check_formula(formula, signature.ranges)
    given = set().union(*map(symbols_in, sizes))
    _require(signature.ranges, given, "the plan needs an argument with the size")
    for symbol, (low, high) in signature.ranges.items():
        if not 0 <= low <= high:
            raise ValueError(f"the size {symbol!r} ranges from {low} to {high}")
    for each in signature.inputs:
        if each.dtype is not None:
            named_dtype(each.dtype)
            fits = each.shape is not None
        else:
            fits = each.shape is None or len(each.shape) == 1
        if not fits:
            raise ValueError(f"{each.name!r} has the type {each.dtype} and the shape {each.shape}")


def _check_formula(formula: Formula, symbols: Collection[str]) -> None:
    if not is_formula(formula):
        raise ValueError(f"{formula!r} is not a formula of sizes")
    _require(symbols_in(formula), symbols, "a formula reads the size")


def _check_engine(engine: Engine, tensors: Mapping[str, torch.Tensor]) -> None:
    _require([engine.name], tensors, "the plan runs the engine")
    if (tensors[engine.name].dtype, tensors[engine.name].dim()) != (torch.uint8, 1):
        raise ValueError(f"{engine.name} is not stored as bytes")
    counts = {len(engine.outputs), len([named_dtype(name) for name in engine.output_dtypes])}
    if engine.definition is not None:
        counts.add(len(engine.definition.outputs))
        _check_network(engine, engine.definition, tensors)
    if len(counts) > 1:
        raise ValueError(f"{engine.name} has both {min(counts)} and {max(counts)} outputs")


def _check_network(engine: Engine, network: Definition, tensors: Collection[str]) -> None:
    numbers = set(range(len(engine.inputs) + len(engine.lengths)))
    for layer in network.layers:
        name = f"a {layer.kind} layer of {engine.name}"
        _require((n for n in layer.inputs if n is not None), numbers, f"{name} reads the tensor")
        if layer.kind == "CONSTANT":
            _require([layer.settings.get("tensor")], tensors, f"{name} reads the tensor")
        if not 0 < len(layer.outputs) == len(layer.dtypes) == len(layer.shapes):
            raise ValueError(f"{name} lacks an output, or an output's type or shape")
        _define(layer.outputs, numbers)
    _require(network.outputs, numbers, f"{engine.name} returns the tensor")


def _check_call(call: Call, values: set[str], symbols: Collection[str]) -> None:
    reads = list(_reads([call.args, *call.kwargs.values()], symbols))
    _require(reads, values, f"{call.op} reads")
    # A value is freed after the last step that lists it.
    _require(reads, call.inputs, f"the inputs of {call.op} must list")
    _check_enums(call)
    _define([call.output], values)


def _check_enums(call: Call) -> None:
    """PyTorch takes any number for a dtype or a layout, and crashes on one out of range."""
    try:
        schema = getattr(find_op(call.op), "_schema", None)
    except TensorRTError:  # an op in a branch need not be registered until the branch is taken
        return
    for place, parameter in enumerate(schema.arguments if schema else ()):
        given = call.args[place] if place < len(call.args) else call.kwargs.get(parameter.name)
        if isinstance(given, int) and _ENUM_TYPE.search(str(parameter.real_type)):
            raise ValueError(f"{call.op} has the number {given} as its {parameter.name}")


def _reads(argument: Any, symbols: Collection[str]) -> Iterator[str]:
    """The values that an argument names. `fallback.py` gives its forms."""
    match argument:
        case list():
            for item in argument:
                yield from _reads(item, symbols)
        case {"value": str(name)}:
            yield name
        case {"size": formula}:
            _check_formula(formula, symbols)
        case {"graph": graph}:
            parameters, calls, results = msgspec.convert(graph, _Graph)
            values: set[str] = set()
            _define(parameters, values)
            for fields in calls:
                _check_call(Call(*fields), values, symbols)
            _require(_reads(results, symbols), values, "a branch or a loop returns")
        case {"enum": str(name)} if is_enum(name):
            pass
        case {"device": _} | {"op": str()} | {"complex": [float(), float()]}:
            pass
        case None | int() | float() | str():
            pass
        case _:
            raise ValueError(f"{argument!r} is not an argument that an op can take")
