"""Tensors that point at memory without keeping it allocated."""

import torch
from torch import Tensor


def weak_ref(tensor: Tensor) -> Tensor:
    """Returns a tensor with the same memory, dtype, shape, strides and offset, but no ownership.

    It is valid while something else keeps the memory: the original, or a graph's memory pool.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"weak_ref takes a tensor, but got {type(tensor).__name__}.")
    if not has_plain_memory(tensor):
        raise ValueError(
            f"weak_ref needs a dense tensor with memory of its own, but got a "
            f"{type(tensor).__name__} with layout {tensor.layout} on {tensor.device}. "
            "Keep an ordinary reference to it."
        )
    owner = tensor.untyped_storage()
    # The one private call: torch has no public way to borrow a device pointer with its strides.
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    weak = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    weak.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        weak = weak.conj()
    return torch._neg_view(weak) if tensor.is_neg() else weak


def has_plain_memory(tensor: Tensor) -> bool:
    """Tells whether a pointer, a dtype and strides describe the tensor fully."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def same_view(a: Tensor, b: Tensor) -> bool:
    """Tells whether two tensors are the same elements of the same memory."""
    return (
        a.data_ptr() == b.data_ptr()
        and a.dtype == b.dtype
        and a.shape == b.shape
        and a.stride() == b.stride()
    )
