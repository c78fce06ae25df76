"""`index_put`, and every other indexed write as a case of it."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tokenjet.trt.converters.duplicates import BLOCK, sum_by_key, sum_duplicates
from tokenjet.trt.converters.index import Layout, along
from tokenjet.trt.converters.pointwise import math_dtype
from tokenjet.trt.converters.shape import position, slice_start
from tokenjet.trt.library import MAX_RANK
from tokenjet.trt.network import Network, Spec, Value
from tokenjet.trt.registry import converter
from tokenjet.trt.sizes import Size

aten = torch.ops.aten

# With an index for every so many slices, visiting each slice costs little more than a scatter.
_DENSE_RATIO = 4


def _convertible(out: Spec, x: Spec, indices: list[Spec | None], *_: Any) -> str | None:
    given = [index for index in indices if index]
    if not given:
        return "it has no index"
    if any(index.dtype == torch.bool for index in given):
        if len(given) > 1:
            return "a mask beside another index needs NonZero, which TensorRT for RTX lacks"
        rank = x.rank - given[0].rank + 1
    else:
        layout = Layout.of(x, indices)
        rank = max(layout.rank, len(layout.free) + 1, layout.indexed[-1] - len(given) + 3)
    if rank > MAX_RANK:
        return f"it needs a tensor of {rank} dimensions, and TensorRT allows {MAX_RANK}"
    return None


@converter(aten.index_put.default, aten._unsafe_index_put.default, validator=_convertible)
def put(
    net: Network,
    out: Spec,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Value:
    for axis, index in enumerate(indices):
        if index and index.dtype == torch.bool:
            return _put_masked(net, x, axis, index, values, accumulate)

    layout = Layout.of(x, indices)
    columns = layout.coordinates(net, x, indices)
    values = net.with_rank(values, layout.rank)
    count, slice_shape = math.prod(layout.grid), [x.shape[axis] for axis in layout.free]
    if accumulate and len(columns) == 1:
        fewest, most = net.ranges.bounds(x.shape[layout.grid_axis])
        most_indices = net.ranges.bounds(count)[1]
        # A single block's sum has no scatter in it, so TensorRT would fuse a chain of them into
        # one kernel, whose build time multiplies with each.
        if fewest and most <= _DENSE_RATIO * most_indices and most_indices > BLOCK:
            return _add_densely(net, x, layout, net.reshape(columns[0], [count]), values)

    values = net.expand(net.permute(values, layout.grid_first), (*layout.grid, *slice_shape))
    values = net.reshape(values, (count, *slice_shape))
    points = _points(net, x, dict(zip(layout.indexed, columns, strict=True)))
    if accumulate:
        # TensorRT's scatter only overwrites. So every duplicate writes its whole group's total,
        # and it does not matter which of them lands last.
        sizes = [x.shape[axis] for axis in layout.indexed]
        keys = columns[0]
        for column, size in zip(columns[1:], sizes[1:], strict=True):
            keys = net.binary("SUM", net.binary("PROD", keys, size), column)
        keys = net.reshape(keys, [count])
        if len(columns) == 1:  # without `points`, which may be larger than the values
            (axis,) = layout.indexed
            old = net.permute(net.take(x, keys, axis), [axis, *layout.free])
        else:
            old = net.gather(x, points)
        values = net.binary("SUM", sum_duplicates(net, keys, math.prod(sizes), values), old)
    return net.scatter(x, points, net.cast(values, x.dtype))


def _add_densely(net: Network, x: Value, layout: Layout, keys: Value, values: Value) -> Value:
    """Adds a total to every slice along one axis, so that no totals or points are stored."""
    (axis,) = layout.indexed
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    values = net.expand(values, (*before, *layout.grid, *after))
    values = net.reshape(values, (*before, *keys.shape, *after))
    totals = sum_by_key(net, keys, x.shape[axis], values, axis)
    return net.cast(net.binary("SUM", totals, x), x.dtype)


def _points(net: Network, x: Value, columns: dict[int, Value]) -> Value:
    """Coordinates [N, *skipped, k] in the k axes up to the last indexed one.

    An axis that the indices skip is enumerated. Moving it behind them would copy `x` twice.
    """
    last = max(columns)
    skipped = [axis for axis in range(last) if axis not in columns]
    shape = (columns[last].shape[0], *(x.shape[axis] for axis in skipped), 1)
    parts = []
    for axis in range(last + 1):
        if axis in columns:
            part, at = net.cast(columns[axis], torch.int32), 0
        else:
            part, at = net.arange(x.shape[axis], torch.int32), 1 + skipped.index(axis)
        part = net.reshape(part, [size if i == at else 1 for i, size in enumerate(shape)])
        parts.append(net.expand(part, shape))
    return net.concat(parts, len(shape) - 1)


def _put_masked(
    net: Network, x: Value, axis: int, mask: Value, values: Value, accumulate: bool
) -> Value:
    """A select over the whole of `x`, so that no size depends on how many entries are set."""
    before, after = x.shape[:axis], x.shape[axis + mask.rank :]
    count = math.prod(mask.shape)
    flat = net.reshape(x, (*before, count, *after))
    mask = net.reshape(mask, [count])
    values = net.with_rank(values, flat.rank)
    if (rows := values.shape[axis]) != 1:
        # The n-th set entry takes the n-th row. A row 0 is added for the entries that are not
        # set, since there may be no other. A dynamic count of rows may be 1, and then broadcasts.
        blank = net.full((*values.shape[:axis], 1, *values.shape[axis + 1 :]), 0, values.dtype)
        row = net.cumsum(net.cast(mask, torch.int32), 0)
        row = net.where(net.binary("EQUAL", net.cast(rows, torch.int32), 1), 1, row)
        values = net.take(net.concat([blank, values], axis), net.where(mask, row, 0), axis)
    if accumulate:
        values = net.binary("SUM", net.cast(flat, math_dtype(x.dtype)), values)
    mask = net.reshape(mask, (count, *[1] * len(after)))
    return net.reshape(net.where(mask, net.cast(values, x.dtype), flat), x.shape)


def _put_along(
    net: Network, x: Value, dim: int, index: Value, values: Value, accumulate: bool = False
) -> Value:
    """`x[:, ..., index] = values` on one axis. PyTorch lets any of the three be a scalar."""
    target = net.with_rank(x, max(x.rank, 1))
    indices = [*[None] * (dim % target.rank), net.with_rank(index, 1)]
    return net.reshape(put(net, target, target, indices, values, accumulate), x.shape)


@converter(aten.index_copy.default)
def index_copy(net: Network, out: Spec, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_along(net, x, dim, index, source)


@converter(aten.index_add.default)
def index_add(
    net: Network, out: Spec, x: Value, dim: int, index: Value, source: Value, alpha: Any
) -> Value:
    if alpha != 1:
        source = net.binary("PROD", net.cast(source, math_dtype(x.dtype)), alpha)
    return _put_along(net, x, dim, index, source, accumulate=True)


@converter(aten.slice_scatter.default)
def slice_scatter(net: Network, out: Spec, x: Value, source: Value, dim: int, *span: Size) -> Value:
    start, end, step = span
    position(net, end or 0, x.shape[dim])  # for its check
    if source.shape == x.shape and step == 1:
        return source
    steps = net.binary("PROD", net.arange(source.shape[dim]), step)
    index = net.binary("SUM", steps, slice_start(net, start, x.shape[dim]))
    return _put_along(net, x, dim, index, source)


@converter(aten.select_scatter.default)
def select_scatter(net: Network, out: Spec, x: Value, source: Value, dim: int, at: Size) -> Value:
    index = net.cast(position(net, at, x.shape[dim]), torch.int64)
    return put(net, out, x, [*[None] * (dim % x.rank), index], source)


@converter(aten.scatter.src, aten.scatter.value)
def scatter(
    net: Network, out: Spec, x: Value, dim: int, index: Value, source: Any, accumulate: bool = False
) -> Value:
    x, index = (net.with_rank(each, max(x.rank, 1)) for each in (x, index))
    source = net.cast(source, x.dtype)
    for axis in range(source.rank):  # the source may be larger than the index
        source = net.narrow(source, axis, 0, index.shape[axis])
    return net.reshape(put(net, x, x, along(net, index, dim), source, accumulate), out.shape)


@converter(aten.scatter_add.default)
def scatter_add(net: Network, out: Spec, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(net, out, x, dim, index, source, accumulate=True)
