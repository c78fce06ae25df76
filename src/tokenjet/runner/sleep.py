"""Tensors that can give their memory back and get it again, at the same addresses."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tokenjet.core.errors import EngineError
from tokenjet.kernels.launch import cdiv
from tokenjet.runner.virtual_memory import Region

_REGION_BYTES = 256 << 20  # what moving takes beside the tensors, unless one is larger
_PIECE_BYTES = 64 << 20  # PyTorch rounds pinned memory up to a power of two
_ALIGNED = 512  # as PyTorch's allocator does


def tensors_in(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple | list):
        for item in part:
            yield from tensors_in(item)
    elif is_dataclass(part):
        yield from tensors_in([getattr(part, field.name) for field in fields(part)])


class Releasable:
    """Moves `tensors` into regions of its own. They must not outlive it.

    They must include every view of their memory, and no graph may have recorded them yet.
    Without `keep_values` they become zeros, and are never held twice.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device, keep_values: bool) -> None:
        self.asleep = False
        self._device, self._regions = device, list[Region]()
        self._saved: list[tuple[Tensor, Tensor]] = []  # a piece of a region, and its copy
        views: dict[int, dict[int, Tensor]] = {}  # by storage
        for tensor in tensors:
            if tensor.device == device and _storage_bytes(tensor):
                views.setdefault(tensor.untyped_storage().data_ptr(), {})[id(tensor)] = tensor
        batch: list[list[Tensor]] = []
        while views:
            batch.append(list(views.popitem()[1].values()))
            if not views or sum(_storage_bytes(each[0]) for each in batch) >= _REGION_BYTES:
                self._move(batch, keep_values)
                batch = []

    def sleep(self, save: bool) -> None:
        """With `save` the values wait on the host. Those that are there already stay put."""
        if save and not self.asleep and self._device.type == "cuda":
            self._saved = self._save()
        elif not save:
            self._saved = []
        self.asleep = True
        if self._saved or not save:
            self._release()

    def wake_up(self) -> None:
        """If there is too little memory it raises, and sleeps on with its values."""
        try:
            for region in self._regions:
                region.map()
        except torch.OutOfMemoryError:
            self._release()
            raise
        for piece, saved in self._saved:
            piece.copy_(saved, non_blocking=True)
        self.asleep, self._saved = False, []

    def _save(self) -> list[tuple[Tensor, Tensor]]:
        pieces = (p for region in self._regions for p in region.as_bytes().split(_PIECE_BYTES))
        try:
            return [(piece, piece.to("cpu", non_blocking=True)) for piece in pieces]
        except RuntimeError as error:  # PyTorch has no type for a lack of pinned memory
            raise EngineError(
                f"The weights could not be copied to pinned host memory ({error}). Free some, "
                "or sleep at level 2."
            ) from None

    def _release(self) -> None:
        for region in self._regions:
            region.unmap()

    def _move(self, storages: list[list[Tensor]], keep_values: bool) -> None:
        sizes = [_storage_bytes(views[0]) for views in storages]
        *offsets, total = accumulate((cdiv(n, _ALIGNED) * _ALIGNED for n in sizes), initial=0)
        self._regions.append(region := Region.reserve(total, self._device))
        if keep_values:
            region.map()
        for views, offset, size in zip(storages, offsets, sizes, strict=True):
            if keep_values:
                region.as_bytes(offset, size).copy_(_as_bytes(views[0]))
            storage = region.storage(offset, size)
            for view in views:
                view.set_(storage, view.storage_offset(), view.shape, view.stride())
        torch.cuda.empty_cache()
        if not keep_values:
            region.map()


def _storage_bytes(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
