"""Measures what a call costs by each way of defining an operator, around an empty kernel."""

import functools
import itertools
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tokenjet.ops.custom import DISPATCH_KEY, custom_op

_NAMESPACE = "tokenjet_overhead"
_CALLS_PER_ROUND = 200
_SERIALS = itertools.count()


@dataclass(frozen=True, slots=True)
class Overhead:
    """Microseconds for one call with this many tensor arguments."""

    arguments: int
    plain_us: float
    tokenjet_us: float
    library_impl_us: float
    torch_custom_op_us: float


def measure_overhead(arguments: int, rounds: int, grad: bool = False) -> Overhead:
    """Takes the best of `rounds` short rounds, interleaved so that noise hits all ways alike."""
    if arguments < 1 or rounds < 1:
        raise ValueError(f"Counts must be positive, but got {arguments=} and {rounds=}.")
    kernel, name = _empty_kernel(arguments), f"op{next(_SERIALS)}"
    library = torch.library.Library(_NAMESPACE, "FRAGMENT")
    library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    library.impl(name, kernel, DISPATCH_KEY)
    # Without `device_types`, both decorators register on DISPATCH_KEY too.
    ways: list[Callable[..., object]] = [
        kernel,
        custom_op(f"{_NAMESPACE}::{name}_tokenjet")(kernel),
        getattr(getattr(torch.ops, _NAMESPACE), name).default,
        torch.library.custom_op(f"{_NAMESPACE}::{name}_torch", kernel, mutates_args=()),
    ]
    with torch.enable_grad() if grad else torch.inference_mode():
        tensors = [torch.zeros(1) for _ in range(arguments)]
        timers = [timeit.Timer(functools.partial(way, *tensors)) for way in ways]
        seconds = [[timer.timeit(_CALLS_PER_ROUND) for timer in timers] for _ in range(rounds + 1)]
    best = map(min, zip(*seconds[1:], strict=True))
    return Overhead(arguments, *(each / _CALLS_PER_ROUND * 1e6 for each in best))


def _empty_kernel(arguments: int) -> Callable[..., torch.Tensor]:
    scope: dict[str, Any] = {"Tensor": torch.Tensor, "result": torch.zeros(1)}
    parameters = ", ".join(f"x{i}: Tensor" for i in range(arguments))
    exec(f"def kernel({parameters}) -> Tensor: return result", scope)
    return scope["kernel"]
