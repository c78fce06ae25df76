"""Which ops TensorRT can run: a converter for each, and a validator for the forms it cannot."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket

from tokenjet.trt.network import Spec
from tokenjet.trt.sizes import as_size

Validator = Callable[..., str | None]
_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Converter:
    convert: Callable[..., Any]
    validate: Validator | None


CONVERTERS: dict[Any, Converter] = {}


def converter(*ops: Any, validator: Validator | None = None) -> Callable[[_F], _F]:
    """Registers `convert(net, out, *args)` for the ops, in place of any earlier converter.

    `args` are the op's arguments in its schema's order with defaults filled in, and a `Value` for
    each tensor. `out` has the result's `shape` and `dtype`. For several results it is a list,
    with None for those that nothing uses. `validator(out, *args)` sees the same shapes and types
    beforehand, and returns the reason to leave the op in PyTorch, or None.
    """
    overloads = [overload_of(op) for op in ops]

    def register(convert: _F) -> _F:
        CONVERTERS.update(dict.fromkeys(overloads, Converter(convert, validator)))
        return convert

    return register


def overload_of(op: Any) -> OpOverload:
    for attribute in ("_opoverload", "overload"):  # PyTorch's `custom_op`, and tokenjet's
        op = getattr(op, attribute, op)
    if isinstance(op, OpOverloadPacket) and set(op.overloads()) - {"out"} == {"default"}:
        return op.default
    if not isinstance(op, OpOverload):
        raise TypeError(f"{op} is not one overload of an op. Name one, as in aten.add.Tensor.")
    return op


def spec_of(example: Any) -> Any:
    """A traced tensor as a `Spec`, and a traced integer as a size."""
    if isinstance(example, torch.Tensor):
        return Spec(tuple(map(as_size, example.shape)), example.dtype)
    return as_size(example)


def result_of(node: fx.Node) -> Any:
    """The `out` that converters and validators get."""
    example = node.meta.get("val")
    if not isinstance(example, list | tuple):
        return spec_of(example)
    used = {user.args[1] for user in node.users}
    return [spec_of(item) if i in used else None for i, item in enumerate(example)]


def arguments_of(node: fx.Node, resolve: Callable[[fx.Node], Any]) -> list[Any]:
    """The `args` that converters and validators get."""
    assert isinstance(node.target, OpOverload)
    rest = node.target._schema.arguments[len(node.args) :]
    given = [*node.args, *(node.kwargs.get(a.name, a.default_value) for a in rest)]
    return list(fx.node.map_arg(given, resolve))
