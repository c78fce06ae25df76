"""Defines PyTorch operators that skip the dispatcher when nothing is watching."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import torch

from tokenjet.ops.entry import Kernel, write_entry
from tokenjet.ops.tensors import tensors_in
from tokenjet.ops.validate import checked_call

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Kernel)
DeviceTypes = str | Sequence[str] | None

# One registration serves every device, so that both routes to a kernel share one table.
DISPATCH_KEY = "CompositeExplicitAutograd"

_OPS: dict[str, "CustomOp[..., Any]"] = {}


class CustomOp(Generic[P, R]):
    """An operator made by `custom_op`. Call it like the function that it decorates."""

    name: str
    reference: Callable[P, R]
    overload: torch._ops.OpOverload

    def __init__(self, name: str) -> None:
        self.name = name
        self._schema = ""
        self._library: torch.library.Library | None = None
        self._kernels: dict[str | None, Kernel] = {}  # None stands for every other device.
        self._fake: Kernel | None = None
        self._wrapper: Callable[[Kernel], Kernel] | None = None

    if TYPE_CHECKING:  # Each op has a class of its own, with a `__call__` from `write_entry`.

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def __repr__(self) -> str:
        return f"<custom op {self.name}{self._schema}>"

    def __reduce__(self) -> str:
        # As with a function, a copy or a pickle refers to the op by name.
        return self.reference.__qualname__

    def register_kernel(self, device_types: DeviceTypes, fn: F | None = None, /) -> Any:
        """Makes `fn` the kernel for these devices, and returns it. Also a decorator."""
        devices = _parse_devices(self.name, device_types)

        def register(kernel: F) -> F:
            self._kernels.update(dict.fromkeys(devices, kernel))
            self._bind()
            return kernel

        return register if fn is None else register(fn)

    def register_fake(self, fn: F, /) -> F:
        """Makes `fn` the function that gives the outputs' shapes and dtypes to a tracer."""
        self._fake = fn
        return fn

    def validate(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Makes one call with the checks of `TOKENJET_VALIDATE_OPS=1`."""
        positional, keywords = self._complete(args, kwargs)
        kernel = self._kernel_for(self._device_of(positional, keywords))
        return checked_call(self.overload, kernel, self._fake, positional, keywords)

    def wrap_kernels(self, wrapper: Callable[[Kernel], Kernel]) -> None:
        """Puts `wrapper` around each kernel, present or to come. `graphs.eager` marks ops so."""
        self._wrapper = wrapper
        self._bind()

    def _define(self, fn: Callable[P, R], schema: str, devices: list[str | None]) -> None:
        if schema != self._schema:
            self._register(schema)
        # After a reload, only what other modules registered will not be registered again.
        self._kernels = {d: k for d, k in self._kernels.items() if _module(k) != fn.__module__}
        if _module(self._fake) == fn.__module__:
            self._fake = None
        for device in devices:
            self._kernels.setdefault(device, fn)
        self.reference, self._wrapper = fn, None
        functools.update_wrapper(self, fn, updated=())
        self._signature = inspect.signature(fn)
        self._validating = os.environ.get("TOKENJET_VALIDATE_OPS", "0") not in ("", "0")
        entry = write_entry(self._signature, self.overload._schema)
        type(self).__call__ = entry  # type: ignore[method-assign]
        self._bind()

    def _register(self, schema: str) -> None:
        if self._library is not None:
            self._library._destroy()
        self._kernels, self._fake, self._schema = {}, None, ""
        namespace, name = self.name.split("::")
        self._library = torch.library.Library(namespace, "FRAGMENT")
        self._library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._library.impl(name, self._run, DISPATCH_KEY)
        torch.library.register_fake(self.name, self._run_fake, lib=self._library)
        self.overload = getattr(getattr(torch.ops, namespace), name).default
        self._schema = schema

    def _bind(self) -> None:
        self._cpu, self._cuda = self._prepare("cpu"), self._prepare("cuda")
        self._one_kernel = list(self._kernels) == [None]

    def _prepare(self, device: str) -> Kernel:
        if device not in self._kernels and None not in self._kernels:
            return lambda *args, **kwargs: self._kernel_for(device)
        kernel = self._kernel_for(device)
        if self._validating:
            kernel = self.validate
        if self._wrapper is not None:
            kernel = self._wrapper(kernel)
        written = [i for i, a in enumerate(self.overload._schema.arguments) if a.is_write]
        return _marking_writes(kernel, written) if written else kernel

    def _kernel_for(self, device: str) -> Kernel:
        kernel = self._kernels.get(device, self._kernels.get(None))
        if kernel is None:
            known = ", ".join(map(str, self._kernels))
            raise NotImplementedError(
                f"{self.name} got a tensor on {device}, and has a kernel only for {known}. "
                f"Move the tensors, or add one with register_kernel({device!r})."
            )
        return kernel

    def _device_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        values = (*args, *kwargs.values())
        devices = [tensor.device for tensor in tensors_in(values)]
        devices = devices or [value for value in values if isinstance(value, torch.device)]
        return next((device.type for device in devices if device.type != "cpu"), "cpu")

    def _complete(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Restores the defaults that the dispatcher drops, and refuses inputs that need grad."""
        if len(args) < len(self._signature.parameters):
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args)):
            raise RuntimeError(
                f"{self.name} has no backward, but an input requires grad. Call it under "
                "torch.inference_mode() or torch.no_grad(), or detach the input."
            )
        return args, kwargs

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._complete(args, kwargs)
        device = self._device_of(args, kwargs)
        if device == "cuda":
            return self._cuda(*args, **kwargs)
        if device == "cpu":
            return self._cpu(*args, **kwargs)
        if device == "meta":
            return self._run_fake(*args, **kwargs)
        return self._prepare(device)(*args, **kwargs)

    def _run_fake(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._complete(args, kwargs)
        if self._fake is not None:
            return self._fake(*args, **kwargs)
        if self.overload._schema.returns:
            raise RuntimeError(
                f"{self.name} cannot be traced because it has no fake. Add one with "
                f"@{self.reference.__name__}.register_fake."
            )
        return None


def _marking_writes(kernel: Kernel, written: list[int]) -> Kernel:
    """A write through a raw pointer is invisible to autograd, which may have saved the tensor."""
    bump = torch._C._increment_version

    def run(*args: Any, **kwargs: Any) -> Any:
        for position in written:
            value = args[position]
            if value is not None:
                bump((value,) if isinstance(value, torch.Tensor) else list(tensors_in(value)))
        return kernel(*args, **kwargs)

    return run


def _module(fn: Kernel | None) -> str | None:
    return getattr(fn, "__module__", None)


def _parse_devices(op: str, device_types: DeviceTypes) -> list[str | None]:
    if device_types is None:
        return [None]
    several = isinstance(device_types, Iterable) and not isinstance(device_types, str)
    names: list[Any] = list(device_types) if several else [device_types]
    if not names or not all(map(_is_device_type, names)):
        raise ValueError(
            f"{op} got device_types={device_types!r}. Give a device type such as 'cpu' or "
            "'cuda', a sequence of them, or None for all. For 'meta', use register_fake."
        )
    return [name.lower() for name in names]


def _is_device_type(name: object) -> bool:
    try:
        return isinstance(name, str) and torch.device(name.lower()).type == name.lower() != "meta"
    except RuntimeError:
        return False


def custom_op(
    name: str, *, mutates_args: Iterable[str] = (), device_types: DeviceTypes = None
) -> Callable[[Callable[P, R]], CustomOp[P, R]]:
    """Turns a type-hinted function into the inference-only operator `torch.ops.<namespace>.<op>`.

    Args:
        name: `"namespace::op"`.
        mutates_args: The names of the arguments that the op writes.
        device_types: The devices on which the function is the kernel, or None for all.
    """
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) != 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"An op's name has the form 'namespace::op', but got {name!r}.")
    devices = _parse_devices(name, device_types)

    def define(fn: Callable[P, R]) -> CustomOp[P, R]:
        schema = torch.library.infer_schema(fn, mutates_args=mutates_args)
        for argument in torch._C.parse_schema(name + schema).arguments:
            if argument.kwarg_only and "Tensor" in str(argument.type):
                raise ValueError(
                    f"{name} has the keyword-only tensor {argument.name!r}, which PyTorch "
                    "cannot trace. Move it before the `*`."
                )
        op: Any = _OPS.get(name)
        if op is None:
            op = type("CustomOp", (CustomOp,), {})(name)
        elif op.reference.__module__ != fn.__module__ and (
            inspect.getfile(op.reference) != inspect.getfile(fn)
        ):
            raise ValueError(
                f"{name} is already defined in {op.reference.__module__}. Choose another name."
            )
        # A reload updates the op in place, so modules that imported it keep a working one.
        op._define(fn, schema, devices)
        _OPS[name] = op
        return op

    return define


def registered_ops() -> list[CustomOp[..., Any]]:
    """Lists the ops that `custom_op` has defined in this process."""
    return list(_OPS.values())
