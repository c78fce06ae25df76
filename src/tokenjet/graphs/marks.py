"""Marks the functions and operators that a capture must step around."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

import torch

from tokenjet.ops import CustomOp

F = TypeVar("F", bound=Callable[..., Any])


class Capture(Protocol):
    def step_around(self, mark: "Mark", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


# The piecewise capture that this thread is in.
ACTIVE: ContextVar[Capture | None] = ContextVar("capture", default=None)

_EAGER_OPS: set[str] = set()


class Mark:
    """An eager function, and what is known about it without running it."""

    def __init__(self, fn: Callable[..., Any], name: str, returns_none: bool) -> None:
        self.fn, self.name, self.returns_none = fn, name, returns_none

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        capture = ACTIVE.get()
        if capture is None:
            return self.fn(*args, **kwargs)
        return capture.step_around(self, args, kwargs)


def eager(fn: F) -> F:
    """Marks a function, method or operator that runs between CUDA graphs and not inside one.

    Annotate it `-> None` if it only writes to its arguments: a capture then need not run it.
    """
    if not callable(fn):
        raise TypeError(f"eager marks a function, but got {type(fn).__name__}.")
    if isinstance(fn, CustomOp):
        schema = fn.overload._schema
        _EAGER_OPS.add(schema.name)
        fn.wrap_kernels(lambda kernel: Mark(kernel, schema.name, not schema.returns))
        return fn

    overload = getattr(fn, "_opoverload", fn)  # The operator of a `torch.library.custom_op`.
    if isinstance(overload, torch._ops.OpOverloadPacket):
        overload = getattr(overload, overload.overloads()[0])
    traced: Callable[..., Any]
    if isinstance(overload, torch._ops.OpOverload):
        _EAGER_OPS.add(overload._schema.name)
        mark = Mark(fn, overload._schema.name, not overload._schema.returns)
        traced = fn
    else:
        mark = Mark(fn, getattr(fn, "__qualname__", repr(fn)), _returns_none(fn))
        # Only an operator can stay opaque inside a traced graph, so a function splits the graph.
        # Unlike `torch.compiler.disable`, this imports Dynamo only when it is called.
        traced = torch._disable_dynamo(lambda *args, **kwargs: mark(*args, **kwargs))
    tracing, active = torch.compiler.is_dynamo_compiling, ACTIVE.get

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if tracing():
            return traced(*args, **kwargs)
        return fn(*args, **kwargs) if active() is None else mark(*args, **kwargs)

    return cast(F, call)


def is_eager_op(target: object) -> bool:
    """Tells whether the target of a graph's node is an operator that `eager` has marked."""
    return isinstance(target, torch._ops.OpOverload) and target._schema.name in _EAGER_OPS


def _returns_none(fn: Callable[..., Any]) -> bool:
    try:
        return inspect.signature(fn).return_annotation in (None, "None", type(None))
    except ValueError:  # A built-in function may have no signature.
        return False
