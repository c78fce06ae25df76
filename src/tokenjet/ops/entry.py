"""Writes an op's entry point: a guard unrolled over its arguments, then the kernel.

A loop over `*args` would cost as much as the dispatcher that the guard is there to avoid.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[..., Any]

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def _is_plain_list(tensors: object) -> bool:
    if type(tensors) is not list and type(tensors) is not tuple:
        return False
    return all(type(tensor) in _PLAIN for tensor in tensors)


def _all_on_cpu(tensors: list[torch.Tensor]) -> bool:
    return all(tensor.is_cpu for tensor in tensors)


# The prefix keeps these clear of the op's own parameter names.
_NAMES = {
    "_tj_Tensor": torch.Tensor,
    "_tj_Parameter": torch.nn.Parameter,
    "_tj_is_plain_list": _is_plain_list,
    "_tj_all_on_cpu": _all_on_cpu,
    "_tj_dynamo": torch.compiler.is_dynamo_compiling,
    "_tj_dispatch_modes": torch._C._len_torch_dispatch_stack,
    "_tj_function_modes": torch._C._is_torch_function_mode_enabled,
    "_tj_functorch": torch._C._are_functorch_transforms_active,
    "_tj_jit": torch._C._is_tracing,
    "_tj_profiler": torch.autograd.profiler,
    "_tj_grad_enabled": torch.is_grad_enabled,
    "_tj_any_requires_grad": torch._C._any_requires_grad,
}

_SOURCE = """
def __call__(_tj_self, /, {parameters}):
    if (
        _tj_dynamo()
        or _tj_dispatch_modes()
        or _tj_function_modes()
        or _tj_profiler._is_profiler_enabled
        or _tj_functorch()
        or _tj_jit()
        or not ({plain})
    ):
        return _tj_self.overload({arguments})
    if not (_tj_grad_enabled() and ({requires_grad})):
        if {on_cuda}:
            return _tj_self._cuda({arguments})
        if {on_cpu}:
            return _tj_self._cpu({arguments})
    return _tj_self._run({arguments})
"""


def write_entry(signature: inspect.Signature, schema: torch._C.FunctionSchema) -> Kernel:
    """Returns the `__call__` method of an op with this signature."""
    names = dict(_NAMES)
    parameters, arguments = [], []
    for name, parameter in signature.parameters.items():
        by_keyword = parameter.kind is parameter.KEYWORD_ONLY
        if by_keyword and "*" not in parameters:
            parameters.append("*")
        if parameter.default is parameter.empty:
            parameters.append(name)
        else:
            names[f"_tj_default_{name}"] = parameter.default
            parameters.append(f"{name}=_tj_default_{name}")
        arguments.append(f"{name}={name}" if by_keyword else name)

    required, plain, on_cpu, requires_grad = [], [], [], []
    for argument in schema.arguments:
        name, kind = argument.name, str(argument.type)
        if "Tensor" not in kind:
            continue
        if kind == "Tensor":
            required.append(name)
            requires_grad.append(f"{name}.requires_grad")
        else:
            requires_grad.append(f"_tj_any_requires_grad({name})")
        is_plain = f"{name}.__class__ is _tj_Tensor or {name}.__class__ is _tj_Parameter"
        is_cpu = f"{name}.is_cpu"
        if "List" in kind:
            is_plain, is_cpu = f"_tj_is_plain_list({name})", f"_tj_all_on_cpu({name})"
        absent = f"{name} is None or " if kind.startswith("Optional") else ""
        plain.append(f"({absent}{is_plain})")
        on_cpu.append(f"({absent}{is_cpu})")

    # A tensor on a GPU outranks those on the CPU, so a call is on the CPU only if all are, or if
    # the choice makes no difference. Without a required tensor, `_run` searches for the device.
    all_on_cpu = f"(_tj_self._one_kernel or {' and '.join(on_cpu)})"
    source = _SOURCE.format(
        parameters=", ".join(parameters),
        arguments=", ".join(arguments),
        plain=" and ".join(plain) or "True",
        requires_grad=" or ".join(requires_grad) or "False",
        on_cuda=f"{required[0]}.is_cuda" if required else "False",
        on_cpu=f"{required[0]}.is_cpu and {all_on_cpu}" if required else "False",
    )
    exec(compile(source, f"<entry of {schema.name}>", "exec"), names)
    entry: Any = names["__call__"]
    entry.__qualname__ = schema.name
    return entry
