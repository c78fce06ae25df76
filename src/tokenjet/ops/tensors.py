"""Finds, measures and copies the tensors among an op's arguments."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yields `value` if it is a tensor, or the tensors in nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def span(tensor: Tensor) -> int:
    """Counts the elements of storage from the tensor's first to its last, gaps included."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Tells whether the address ranges of two tensors meet."""
    if a.device != b.device or a.numel() == 0 or b.numel() == 0:
        return False
    a_end = a.data_ptr() + span(a) * a.element_size()
    b_end = b.data_ptr() + span(b) * b.element_size()
    return a.data_ptr() < b_end and b.data_ptr() < a_end


def copy_with_strides(value: Any) -> Any:
    """Copies a tensor, or a list of them. Unlike `clone`, keeps gaps and expanded dimensions."""
    if isinstance(value, list | tuple):
        return [copy_with_strides(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    flat = value.detach().as_strided((span(value),), (1,)).clone()
    return flat.as_strided(value.shape, value.stride())


def is_capturing() -> bool:
    """Tells whether a CUDA graph is being captured, without starting CUDA to find out."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
