import dataclasses
import enum
from collections import OrderedDict, namedtuple
from typing import ClassVar

import pytest
import torch

from tokenjet.parallel import collect_tensors

A, B, C = (torch.zeros(1) for _ in range(3))


def same(found, *expected):
    return type(found) is list and list(map(id, found)) == list(map(id, expected))


@dataclasses.dataclass(slots=True)
class Node:
    value: object
    later: object = dataclasses.field(init=False)
    shared: ClassVar = C


def test_it_walks_every_kind_of_container_depth_first():
    pair, weight = namedtuple("Pair", "x y"), torch.nn.Parameter(torch.zeros(1))
    value = [1, {"a": (A, None, [weight]), "b": OrderedDict(c=pair(B, 2.0))}, Node(C), A]
    assert same(collect_tensors(value), A, weight, B, C, A)
    assert same(collect_tensors(A), A) and same(collect_tensors(weight), weight)


@pytest.mark.parametrize("value", [None, True, 3, 2.5, 1j, "text", b"bytes", object(), Node, []])
def test_scalars_classes_and_other_objects_hold_nothing(value):
    assert same(collect_tensors(value)) and same(collect_tensors([value, (value,)]))


@pytest.mark.parametrize("base", [int, float, str, list, dict])
def test_a_dataclass_that_subclasses_a_built_in_is_walked(base):
    @dataclasses.dataclass(init=False)
    class Tagged(base):
        tensor: torch.Tensor

    value = Tagged()
    value.tensor = A
    if base is list:
        value.append(B)
    expected = (B, A) if base is list else (A,)
    assert same(collect_tensors(value), *expected) and same(collect_tensors([0, value]), *expected)


def test_cycles_unset_fields_and_deep_nesting_are_survived():
    ring, table, node = [A], {}, Node(B)
    assert same(collect_tensors(node), B)
    ring.append(table)
    table.update(ring=ring, node=node)
    node.later = node, ring
    assert same(collect_tensors(ring), A, B)
    deep = C
    for _ in range(5000):
        deep = [deep]
    assert same(collect_tensors(deep), C)


def test_a_class_may_be_unhashable():
    class Unhashable(type):
        __hash__ = None

    class Opaque(metaclass=Unhashable):
        pass

    @dataclasses.dataclass
    class Holder(metaclass=Unhashable):
        tensor: torch.Tensor

    colour = enum.IntEnum("Colour", "red").red
    assert same(collect_tensors(Opaque())) and same(collect_tensors(Holder(A)), A)
    assert same(collect_tensors([Opaque(), Opaque, colour, Holder(A)]), A)
