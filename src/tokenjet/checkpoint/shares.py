"""Which slice of each stored tensor a rank takes, and how it reads only that.

Every rank's slice has the same size. One that runs past the tensor's end is filled with zeros,
which add nothing to a sum. So all ranks have the same shapes, kernels and tuned tactics.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenjet.checkpoint.files import Stored
from tokenjet.kernels.launch import cdiv


@dataclass(frozen=True, slots=True)
class Share:
    """`size` indices along a dimension, from `start` on."""

    start: int
    size: int


def scaled(share: Share | None, times: int, over: int = 1) -> Share | None:
    """The same share in other units."""
    return share and Share(share.start * times // over, share.size * times // over)


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank among `ranks`. With a single rank every share is None, which means all."""

    rank: int = 0
    ranks: int = 1

    def heads(self, count: int) -> Share | None:
        """Where there are fewer heads than ranks, neighbouring ranks repeat one."""
        if self.ranks == 1:
            return None
        return Share(self.rank * count // self.ranks, max(count // self.ranks, 1))

    def split(self, total: int, unit: int) -> Share | None:
        """An equal share, rounded up to whole units."""
        size = cdiv(total, self.ranks * unit) * unit
        return None if self.ranks == 1 else Share(self.rank * size, size)

    def once(self, total: int) -> Share | None:
        """All for rank 0 and zeros for the rest: a bias that the all-reduce must count once."""
        return None if self.rank == 0 else Share(total, total)


@dataclass(frozen=True, slots=True)
class _Slice(Stored):
    """Reads as if only the slice were stored."""

    whole: Stored
    dim: int
    share: Share
    parts: int

    def read(self, rows: range | None = None, buffer: Tensor | None = None) -> Tensor:
        whole, dim, start = self.whole, self.dim, self.share.start
        rows = range(self.shape[0]) if rows is None else rows
        if dim == 0 and start + rows.stop <= whole.shape[0]:
            return whole.read(range(start + rows.start, start + rows.stop), buffer)
        size = len(rows) * self.row_bytes
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8)
        # The slice lies in many short runs. A mapping touches only their pages, with no call each.
        run = math.prod(whole.shape[dim + 1 :]) * self.dtype.itemsize
        layout = *whole.shape[:dim], self.parts, whole.shape[dim] // self.parts, run
        source = np.memmap(whole.path, np.uint8, "r", whole.offset, layout).view(np.ndarray)
        if dim == 0:
            start, length = start + rows.start, len(rows)
        else:
            source, length = source[rows.start : rows.stop], self.share.size
        source = source[..., start : start + length, :]
        target = buffer[:size].numpy().reshape(*source.shape[:-2], length, run)
        target[..., : source.shape[-2], :] = source
        target[..., source.shape[-2] :, :] = 0
        return buffer[:size].view(self.dtype).view(len(rows), *self.shape[1:])


def cut(stored: Stored, dim: int, share: Share | None, parts: int = 1) -> Stored:
    """`share` of `dim`. Past the first, `dim` may hold equal `parts`, and each gives its share."""
    if share is None:
        return stored
    shape = (*stored.shape[:dim], parts * share.size, *stored.shape[dim + 1 :])
    size_bytes = math.prod(shape) * stored.dtype.itemsize
    place = stored.name, stored.path, stored.offset, size_bytes, stored.type_name, shape
    return _Slice(*place, stored, dim, share, parts)
