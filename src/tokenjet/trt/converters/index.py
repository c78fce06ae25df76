"""Reading through integer indices, and the layout that reading and writing share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tokenjet.trt.network import Network, Spec, Value, broadcast
from tokenjet.trt.registry import converter
from tokenjet.trt.sizes import Shape

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class Layout:
    """How `x[indices]` is arranged, by NumPy's rules."""

    indexed: list[int]  # the axes of x that have an index
    free: list[int]  # the others
    grid: Shape  # the indices' shapes, broadcast
    grid_axis: int  # where the grid is in the result: in place if the indices touch, else first

    @classmethod
    def of(cls, x: Spec, indices: Sequence[Spec | None]) -> "Layout":
        indexed = [axis for axis, index in enumerate(indices) if index]
        free = [axis for axis in range(x.rank) if axis not in indexed]
        touching = indexed[-1] - indexed[0] == len(indexed) - 1
        grid = broadcast(*(index.shape for index in indices if index))
        return cls(indexed, free, grid, indexed[0] if touching else 0)

    @property
    def rank(self) -> int:
        return len(self.grid) + len(self.free)

    @property
    def grid_first(self) -> list[int]:
        """The order of the result's axes that puts the grid first."""
        start, end = self.grid_axis, self.grid_axis + len(self.grid)
        return [*range(start, end), *range(start), *range(end, self.rank)]

    def coordinates(self, net: Network, x: Value, indices: Sequence[Any]) -> list[Value]:
        """An int64 column [N, 1] for each indexed axis, with negative indices wrapped."""
        columns = []
        for axis in self.indexed:
            index = net.cast(indices[axis], torch.int64)
            wrapped = net.binary("SUM", index, x.shape[axis])
            index = net.expand(net.where(net.binary("LESS", index, 0), wrapped, index), self.grid)
            columns.append(net.reshape(index, (math.prod(self.grid), 1)))
        return columns


def along(net: Network, index: Value, dim: int) -> list[Value]:
    """The indices that address what `gather` and `scatter` do."""
    return [
        index
        if axis == dim % index.rank
        else net.reshape(net.arange(size), (size, *[1] * (index.rank - 1 - axis)))
        for axis, size in enumerate(index.shape)
    ]


def _no_masks(out: Spec, x: Spec, indices: list[Spec | None]) -> str | None:
    if any(index and index.dtype == torch.bool for index in indices):
        return "the size of a masked read depends on the data"
    return None


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, validator=_no_masks)
def read(net: Network, out: Spec, x: Value, indices: Sequence[Value | None]) -> Value:
    layout = Layout.of(x, indices)
    points = net.concat(layout.coordinates(net, x, indices), 1)
    slices = net.gather(net.permute(x, layout.indexed + layout.free), points)
    slices = net.reshape(slices, (*layout.grid, *slices.shape[1:]))
    return net.permute(slices, sorted(range(layout.rank), key=layout.grid_first.__getitem__))


@converter(aten.embedding.default)
def embedding(net: Network, out: Spec, table: Value, ids: Value, *_: Any) -> Value:
    return net.take(table, ids)


@converter(aten.index_select.default)
def index_select(net: Network, out: Spec, x: Value, dim: int, index: Value) -> Value:
    x = net.with_rank(x, max(x.rank, 1))
    return net.reshape(net.take(x, index, dim % x.rank), out.shape)


@converter(aten.gather.default)
def gather(net: Network, out: Spec, x: Value, dim: int, index: Value, *_: Any) -> Value:
    x, index = (net.with_rank(each, max(x.rank, 1)) for each in (x, index))
    return net.reshape(read(net, out, x, along(net, index, dim)), out.shape)
