"""Checks one call of a kernel against what its op's schema and fake promise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tokenjet.ops.tensors import is_capturing, may_overlap, tensors_in


class OpContractError(RuntimeError):
    """A kernel did something that would make a traced program wrong."""


def checked_call(
    overload: torch._ops.OpOverload,
    kernel: Callable[..., Any],
    fake: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs `kernel`, which must be given every argument, and raises if it broke the contract."""
    schema = overload._schema
    inputs, written = [], []
    for index, argument in enumerate(schema.arguments):
        for tensor in tensors_in(args[index] if index < len(args) else kwargs[argument.name]):
            if tensor.layout is torch.strided:
                inputs.append((argument.name, tensor))
                if argument.is_write:
                    written.append(tensor)

    # Comparing contents waits for the device, which a capture forbids. An input that shares
    # memory with a declared one changes through no fault of the kernel.
    before = [
        (name, tensor, _bytes(tensor).clone())
        for name, tensor in ([] if is_capturing() else inputs)
        if not any(may_overlap(tensor, other) for other in written)
    ]
    result = kernel(*args, **kwargs)

    for name, tensor, contents in before:
        if not torch.equal(_bytes(tensor), contents):
            raise OpContractError(
                f"{schema.name} wrote to its argument {name!r}. Add it to mutates_args."
            )
    _check_aliases(schema.name, inputs, result)
    if not schema.returns and result is not None:
        raise OpContractError(
            f"{schema.name} is annotated to return None, but its kernel returned "
            f"{type(result).__name__}. Correct the annotation or the kernel."
        )
    if fake is not None:
        _check_fake(schema.name, _run_fake(overload, fake, args, kwargs), result)
    return result


def _bytes(tensor: Tensor) -> Tensor:
    # As bytes, NaN equals itself and FP8 can be compared.
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _check_aliases(op: str, inputs: list[tuple[str, Tensor]], result: object) -> None:
    owners = {t.untyped_storage().data_ptr(): f"its argument {name!r}" for name, t in inputs}
    for index, output in enumerate(tensors_in(result)):
        if output.layout is not torch.strided or output.numel() == 0:
            continue
        address = output.untyped_storage().data_ptr()
        if address in owners:
            raise OpContractError(
                f"Output {index} of {op} aliases {owners[address]}. Return a clone."
            )
        owners[address] = f"output {index}"


def _run_fake(
    overload: torch._ops.OpOverload,
    fake: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    # Imported here because they load sympy, which takes a second.
    from torch._library.fake_impl import FakeImplCtx, set_ctx_getter
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    args, kwargs = tree_map_only(Tensor, mode.from_tensor, (args, kwargs))
    # Not through the dispatcher, which is stricter about scalar types than a direct call is.
    with mode, set_ctx_getter(lambda: FakeImplCtx(mode, overload)):
        return fake(*args, **kwargs)


def _check_fake(op: str, promised: object, result: object) -> None:
    fakes, reals = list(tensors_in(promised)), list(tensors_in(result))
    if len(fakes) != len(reals):
        raise OpContractError(
            f"The fake of {op} returns {len(fakes)} tensors and its kernel {len(reals)}. "
            "Make them agree."
        )
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=True)):
        if not _agree(fake, real):
            raise OpContractError(
                f"The fake of {op} gives {_describe(fake)} for output {index}, but its kernel "
                f"gives {_describe(real)}. Make them agree."
            )


def _agree(fake: Tensor, real: Tensor) -> bool:
    if (fake.dtype, fake.device, fake.dim()) != (real.dtype, real.device, real.dim()):
        return False
    pairs = list(zip(fake.shape, real.shape, strict=True))
    if real.layout is torch.strided and real.numel() > 0:
        pairs += [(fake.stride(d), real.stride(d)) for d in range(real.dim()) if real.size(d) > 1]
    # A size that depends on the data is symbolic in the fake, and matches anything.
    return all(not isinstance(promised, int) or promised == found for promised, found in pairs)


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
