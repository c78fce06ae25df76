"""Sizes that depend on the inputs' shapes: SymPy while compiling, plain trees once stored."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Size: TypeAlias = Any  # an int, or a SymPy expression in the dynamic dimensions
Shape: TypeAlias = tuple[Size, ...]
Formula: TypeAlias = Any  # an int, a symbol's name, or [operation, *formulas]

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
_OPERATIONS = _ARITHMETIC | _LOGIC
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


def as_size(value: Any) -> Size:
    """An int where the value is known now, and otherwise its expression."""
    if isinstance(value, torch.SymInt | torch.SymBool):
        value = value.node.expr
    return int(value) if isinstance(value, sympy.Integer) else value


def to_formula(size: Size) -> Formula:
    """Raises ValueError for an expression that is not integer arithmetic or a comparison."""
    size = as_size(size)
    if isinstance(size, int):
        return size
    if size in (sympy.true, sympy.false):
        return bool(size)
    if size.is_Symbol:
        return size.name
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return ["*", *[to_formula(size.base)] * int(size.exp)]
    operation = size.rel_op if size.is_Relational else _CLASSES.get(type(size).__name__)
    if operation is None:
        raise ValueError(f"{size} is not integer arithmetic")
    return [operation, *map(to_formula, size.args)]


def compute(formula: Formula, symbols: Mapping[str, int]) -> int:
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return symbols[formula]
    operation, *operands = formula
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
    if operation in ("min", "max"):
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
        return compute(to_formula(size), self.example)

    def bounds(self, size: Size) -> tuple[int, int]:
        size = as_size(size)
        if isinstance(size, int):
            return size, size
        known = {s: ValueRanges(self.low[s.name], self.high[s.name]) for s in size.free_symbols}
        found = bound_sympy(size, known)
        return int(found.lower), int(found.upper)
