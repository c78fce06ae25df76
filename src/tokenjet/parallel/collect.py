"""Finds the tensors in a nested value, quickly enough to run for every layer."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import Tensor

# By id, because a metaclass can make its classes unhashable.
_SCALARS = frozenset(map(id, (type(None), bool, int, float, complex, str, bytes)))


def collect_tensors(value: object) -> list[Tensor]:
    """Lists the tensors in nested lists, tuples, dict values and dataclasses, depth first.

    A container is walked once, however often it is reached. Any other object is opaque.
    """
    if type(value) is Tensor:
        return [value]
    if id(type(value)) in _SCALARS:
        return []
    found: list[Tensor] = []
    seen = {id(value): value}  # holding each container keeps its id from being used again
    stack = [iter(value) if type(value) is tuple else _contents(value)]
    while stack:
        for item in stack[-1]:
            kind = type(item)
            if kind is Tensor:
                found.append(item)
            # Exact types only: a subclass of int may be a dataclass with tensors of its own.
            elif kind is int or id(kind) in _SCALARS:
                continue
            elif isinstance(item, Tensor):
                found.append(item)
            elif id(item) not in seen:
                seen[id(item)] = item
                stack.append(iter(item) if kind is list or kind is tuple else _contents(item))
                break
        else:
            stack.pop()
    return found


def _contents(value: Any) -> Iterator[Any]:
    items: list[Any] = []
    if isinstance(value, Tensor):
        return iter((value,))
    if isinstance(value, dict):
        items += value.values()
    elif isinstance(value, (list, tuple)):
        items += value
    if hasattr(type(value), "__dataclass_fields__"):
        items += [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return iter(items)
