"""Describes a call in the words that key the tuning cache."""

import functools
import platform
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenjet.ops.tensors import span


def fingerprint(args: Sequence[Any]) -> tuple[Hashable, ...]:
    """Returns a cheap value that is equal only for calls with one description and one size."""
    return tuple(
        [
            (arg.dtype, arg.shape, arg.stride())
            if isinstance(arg, Tensor)
            else fingerprint(arg)
            if isinstance(arg, (list, tuple))
            else float
            if isinstance(arg, float)
            else arg
            for arg in args
        ]
    )


def describe(args: Sequence[Any], dynamic: Mapping[int, int]) -> str:
    """Gives dtypes, layouts, static shapes and scalars: `bfloat16[*,64] bfloat16[32,64]/1,0`."""
    words = []
    for position, arg in enumerate(args):
        if isinstance(arg, Tensor):
            words.append(_describe_tensor(arg, dynamic.get(position)))
        elif isinstance(arg, list | tuple):
            words.append(f"({describe(arg, {})})")
        elif arg is None or isinstance(arg, int | str | torch.dtype | torch.device):
            words.append(str(arg).removeprefix("torch."))
        elif not isinstance(arg, float):
            raise TypeError(
                f"Argument {position}, a {type(arg).__name__}, has no description that holds "
                "across processes. Give the Tunable a `key` function."
            )
    return " ".join(words)


def _describe_tensor(tensor: Tensor, dynamic_dim: int | None) -> str:
    if dynamic_dim is not None:
        dynamic_dim %= tensor.dim()
    sizes = ",".join("*" if d == dynamic_dim else str(n) for d, n in enumerate(tensor.shape))
    # Raw strides can depend on the dynamic size, so the layout is their order and any gaps.
    static = [d for d, n in enumerate(tensor.shape) if d != dynamic_dim and n > 1]
    order = sorted(static, key=lambda d: -tensor.stride()[d])
    layout = "" if order == static else "/" + ",".join(map(str, order))
    if dynamic_dim is None:
        strided = span(tensor) != tensor.numel()
    else:
        strided = bool(order) and tensor.stride(order[-1]) != 1
    return f"{str(tensor.dtype).removeprefix('torch.')}[{sizes}]{layout}{'/strided' * strided}"


def describe_device(device: torch.device) -> str:
    """Names the hardware. On a CPU the best tactic depends on the thread count too."""
    if device.type == "cuda":
        return _gpu_name(device)
    if device.type == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} {capability} x{torch.get_num_threads()}"
    return device.type


@functools.cache
def _gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)
