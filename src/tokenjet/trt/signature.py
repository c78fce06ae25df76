"""What a program accepts: read from the exported program, and checked on every call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from tokenjet.trt.errors import InputError, TensorRTError
from tokenjet.trt.library import dtype_name, named_dtype
from tokenjet.trt.plan import Input, Signature
from tokenjet.trt.sizes import Formula, Ranges, as_size, compute, describe, symbols_in, to_formula


@dataclass(frozen=True, slots=True)
class TensorRange:
    """What a program accepts for one tensor."""

    name: str
    dtype: torch.dtype
    min_shape: tuple[int, ...]
    max_shape: tuple[int, ...]


def tensor_ranges(signature: Signature) -> list[TensorRange]:
    def at(spec: Input, end: int) -> tuple[int, ...]:
        symbols = {symbol: limits[end] for symbol, limits in signature.ranges.items()}
        return tuple(compute(formula, symbols) for formula in spec.shape or ())

    return [
        TensorRange(spec.name, named_dtype(spec.dtype), at(spec, 0), at(spec, 1))
        for spec in signature.inputs
        if spec.dtype
    ]


def read_signature(exported: ExportedProgram) -> tuple[Signature, Ranges]:
    nodes = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    inputs: list[Input] = []
    dynamic: list[torch.SymInt] = []
    for spec in exported.graph_signature.input_specs:
        if spec.kind != InputKind.USER_INPUT:
            continue
        name = spec.arg.name
        if isinstance(spec.arg, ConstantArgument):
            inputs.append(Input(name, value=spec.arg.value))
            continue
        example = nodes[name].meta["val"]
        is_tensor = isinstance(example, torch.Tensor)
        sizes = example.shape if is_tensor else [example]
        dtype = dtype_name(example.dtype) if is_tensor else None
        inputs.append(Input(name, dtype, [to_formula(size) for size in sizes]))
        dynamic += [size for size in sizes if not isinstance(as_size(size), int)]

    names, ranges = _symbol_names(inputs), Ranges({}, {}, {})
    for size in dynamic:
        (symbol,) = as_size(size).free_symbols
        allowed = exported.range_constraints[symbol]
        if not allowed.upper.is_Integer:
            raise TensorRTError(
                f"{names[symbol.name]} is dynamic and has no upper bound, which TensorRT needs. "
                "Give it one, as in Dim('batch', min=1, max=64)."
            )
        low, high = max(int(allowed.lower), 0), int(allowed.upper)
        hint = size.node.hint
        example = low if hint is None else _solve(to_formula(size), symbol.name, int(hint))
        ranges.low[symbol.name], ranges.high[symbol.name] = low, high
        ranges.example[symbol.name] = min(max(example, low), high)

    env = dynamic[0].node.shape_env if dynamic else None
    assumed = [env.replace(guard.expr) for guard in env.guards] if env else []
    guards = [
        _guard_formula(guard, names)
        for guard in dict.fromkeys(assumed)
        if {symbol.name for symbol in guard.free_symbols} <= ranges.low.keys()
    ]
    limits = {name: (low, ranges.high[name]) for name, low in ranges.low.items()}
    return Signature(inputs, limits, guards, _take_checks(exported.graph, ranges)), ranges


def _guard_formula(guard: Any, names: dict[str, str]) -> Formula:
    try:
        return to_formula(guard, on_host=True)
    except ValueError:
        named = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(guard))
        raise TensorRTError(
            f"The model was traced assuming {named}, which a program cannot check. "
            "Write that condition with +, -, *, // and %, or make the size fixed."
        ) from None


def _take_checks(graph: fx.Graph, ranges: Ranges) -> list[Formula]:
    """Removes the assertions about sizes from the graph, to be made before anything runs."""
    checks = []
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        condition = node.args[0]
        condition = condition.meta["val"] if isinstance(condition, fx.Node) else condition
        if ranges.covers(condition):
            checks.append(to_formula(condition))
            graph.erase_node(node)
    graph.eliminate_dead_code()
    return checks


def check_inputs(signature: Signature, leaves: Sequence[Any]) -> dict[str, int]:
    """The value of each dynamic dimension, or an InputError."""
    symbols: dict[str, int] = {}
    for spec, leaf in zip(signature.inputs, leaves, strict=True):
        sizes = _sizes_of(spec, leaf)
        for axis, (formula, size) in enumerate(zip(spec.shape or (), sizes, strict=True)):
            for symbol in symbols_in(formula) - symbols.keys():
                low, high = (compute(formula, {symbol: end}) for end in signature.ranges[symbol])
                if not low <= size <= high:
                    raise InputError(
                        f"{_place(spec, axis)} is {size}, outside the compiled range {low} to "
                        f"{high}. Stay within it, or compile again with a wider Dim."
                    )
                symbols[symbol] = _solve(formula, symbol, size)
            if size != (wanted := compute(formula, symbols)):
                rule = describe(formula, _symbol_names(signature.inputs))
                rule = f"the fixed size {rule}" if formula == wanted else f"{rule}, here {wanted}"
                raise InputError(
                    f"{_place(spec, axis)} is {size}, but was compiled as {rule}. "
                    "Pass that size, or compile again with a Dim of its own."
                )

    # Tracing takes every dynamic dimension to be at least 2, and its guards say so in passing.
    # It takes an int argument as it comes.
    ints = {s for x in signature.inputs if x.shape and not x.dtype for s in symbols_in(x.shape[0])}
    guards = [g for g in signature.guards if all(symbols[s] > 1 for s in symbols_in(g) - ints)]
    for condition in guards + signature.checks:
        if not compute(condition, symbols):
            raise InputError(
                f"The program needs {describe(condition, _symbol_names(signature.inputs))}. "
                "Pass shapes for which that holds, or compile again with these as the example."
            )
    return symbols


def _sizes_of(spec: Input, leaf: Any) -> Sequence[int]:
    is_tensor = isinstance(leaf, torch.Tensor)
    if spec.shape is None:
        if not is_tensor and leaf == spec.value:
            return ()
        wanted = f"the fixed value {spec.value!r}"
    elif spec.dtype is None:
        if isinstance(leaf, int):
            return (leaf,)
        wanted = "an int"
    else:
        if is_tensor and (dtype_name(leaf.dtype), leaf.dim()) == (spec.dtype, len(spec.shape)):
            return leaf.shape
        wanted = f"a {len(spec.shape)}-dimensional {spec.dtype} tensor"
    found = f"a {leaf.dim()}-dimensional {dtype_name(leaf.dtype)} tensor" if is_tensor else leaf
    raise InputError(f"{spec.name} is {found}, but was compiled as {wanted}. Pass that instead.")


def _solve(formula: Formula, symbol: str, size: int) -> int:
    """The symbol's value, given a dimension's. A derived `Dim` is always a * symbol + b."""
    offset = compute(formula, {symbol: 0})
    return int((size - offset) // (compute(formula, {symbol: 1}) - offset))


def _place(spec: Input, axis: int) -> str:
    return f"{spec.name}.shape[{axis}]" if spec.dtype else spec.name


def _symbol_names(inputs: list[Input]) -> dict[str, str]:
    """Each symbol, named for the first dimension that is it, or else that is derived from it."""
    places = [(f, _place(spec, i)) for spec in inputs for i, f in enumerate(spec.shape or ())][::-1]
    derived = {symbol: f"the Dim of {place}" for f, place in places for symbol in symbols_in(f)}
    return derived | {f: place for f, place in places if isinstance(f, str)}
