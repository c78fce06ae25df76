"""Host buffers that steps take in turn, so that none allocates or slices a tensor to copy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import cycle

import torch
from torch import Tensor

from tokenjet.core.step import Ints

# Two steps may be in flight while the host fills the next one's buffer.
_SLOTS = 3


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    array: Ints
    first: Callable[[int], Tensor]  # the same memory, up to a length
    copied: torch.Event | None  # on a GPU, for a user who has to wait for a copy


def prefixes(tensor: Tensor) -> Callable[[int], Tensor]:
    """Gives `tensor[:length]`, and keeps each for the next time."""
    return cache(lambda length: tensor[:length])


def ring(size: int, device: torch.device) -> Iterator[Slot]:
    """Endless turns on buffers of `size` int32, for copies to or from `device`."""
    on_gpu, slots = device.type == "cuda", []
    for _ in range(_SLOTS):
        tensor = torch.zeros(size, dtype=torch.int32, pin_memory=on_gpu)
        copied = torch.Event(device) if on_gpu else None
        slots.append(Slot(tensor.numpy(), prefixes(tensor), copied))
    return cycle(slots)
