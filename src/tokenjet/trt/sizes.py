"""Sizes that depend on the inputs' shapes: SymPy while compiling, plain trees once stored."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Size: TypeAlias = Any  # an int, or a SymPy expression in the dynamic dimensions
Shape: TypeAlias = tuple[Size, ...]
Formula: TypeAlias = Any  # a number, a symbol's name, or [operation, *formulas]

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_LOGIC: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
}
# An engine cannot compute these, but a condition on the inputs may hold them.
_HOST_BINARY: dict[str, Callable[[Any, Any], Any]] = {"/": operator.truediv, "**": operator.pow}
_HOST_UNARY: dict[str, Callable[[Any], Any]] = {
    function.__name__: function
    for function in (abs, float, round, math.ceil, math.floor, math.trunc)
}
_OPERATIONS = _ARITHMETIC | _LOGIC | _HOST_BINARY
# By name, because SymPy and PyTorch each have a class for several of these.
_CLASSES = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Min": "min",
    "Max": "max",
    "And": "and",
    "Or": "or",
}
_HOST_CLASSES = _CLASSES | {
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "FloatPow": "**",
    "PowByNatural": "**",
    "Abs": "abs",
    "ToFloat": "float",
    "RoundToInt": "round",
    "CeilToInt": "ceil",
    "FloorToInt": "floor",
    "TruncToInt": "trunc",
}


def as_size(value: Any) -> Size:
    """An int where the value is known now, and otherwise its expression."""
    if isinstance(value, torch.SymInt | torch.SymBool):
        value = value.node.expr
    return int(value) if isinstance(value, sympy.Integer) else value


def to_formula(size: Size, on_host: bool = False) -> Formula:
    """Raises ValueError for all but integer arithmetic and comparisons. `on_host` adds floats."""
    size = as_size(size)
    if isinstance(size, int):
        return size
    if size in (sympy.true, sympy.false):
        return bool(size)
    if size.is_Symbol:
        return size.name
    if size.is_Float and on_host:
        return float(size)
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return ["*", *[to_formula(size.base, on_host)] * int(size.exp)]
    classes = _HOST_CLASSES if on_host else _CLASSES
    operation = size.rel_op if size.is_Relational else classes.get(type(size).__name__)
    if operation is None:
        raise ValueError(f"{size} is not integer arithmetic")
    return [operation, *(to_formula(operand, on_host) for operand in size.args)]


def is_formula(item: Any) -> bool:
    match item:
        case [str(operation), operand] if operation in _HOST_UNARY:
            return is_formula(operand)
        case [str(operation), *operands] if operation in _OPERATIONS:
            return len(operands) > 1 and all(map(is_formula, operands))
    return isinstance(item, int | float | str)


def compute(formula: Formula, symbols: Mapping[str, int]) -> Any:
    if isinstance(formula, int | float):
        return formula
    if isinstance(formula, str):
        return symbols[formula]
    operation, *operands = formula
    if operation in _HOST_UNARY:
        return _HOST_UNARY[operation](compute(operands[0], symbols))
    return functools.reduce(_OPERATIONS[operation], (compute(f, symbols) for f in operands))


def symbols_in(formula: Formula) -> set[str]:
    if isinstance(formula, list):
        return set().union(*map(symbols_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def describe(formula: Formula, names: Mapping[str, str]) -> str:
    """The formula as Python, with each symbol under the name that a user knows it by."""
    if not isinstance(formula, list):
        return names.get(formula, str(formula))
    operation, parts = formula[0], [describe(f, names) for f in formula[1:]]
    if operation in ("min", "max", *_HOST_UNARY):
        return f"{operation}({', '.join(parts)})"
    return f"({f' {operation} '.join(parts)})"


@dataclass(frozen=True, slots=True)
class Ranges:
    """The least, the typical and the greatest value of each dynamic dimension."""

    low: dict[str, int]
    example: dict[str, int]
    high: dict[str, int]

    def covers(self, size: Size) -> bool:
        """Whether the inputs' shapes alone decide this size."""
        try:
            return symbols_in(to_formula(size)) <= self.low.keys()
        except ValueError:
            return False

    def typical(self, size: Size) -> int:
        return int(compute(to_formula(size), self.example))

    def bounds(self, size: Size) -> tuple[int, int]:
        size = as_size(size)
        if isinstance(size, int):
            return size, size
        known = {s: ValueRanges(self.low[s.name], self.high[s.name]) for s in size.free_symbols}
        found = bound_sympy(size, known)
        return int(found.lower), int(found.upper)
