"""Sums the rows that share a key, without the scatter-add that TensorRT for RTX lacks.

The rows are sorted by key and cut into blocks. A group's total is the sum of its rows in the block
where it ends, and of what it carries in from the blocks before. Only the carries, one row for each
block, are ever stored. No row is multiplied or subtracted: integers stay exact, and an `inf` stays
in its own group. Sums are made, and returned, in `math_dtype`.
"""

import torch
from torch.utils._sympy.functions import FloorDiv

from tokenjet.trt.converters.pointwise import math_dtype
from tokenjet.trt.network import Network, Value
from tokenjet.trt.sizes import Size

# Up to this many keys, comparing all pairs sorts them in a few layers, with a table of at most
# 16 MiB. Beyond it they get a radix sort, which takes more layers and linear memory.
PAIRWISE_LIMIT = 2048
# A total reads this many rows, and the carries take this many times less memory than the rows.
BLOCK = 8
_NOTHING = -0.0  # the one number whose addition changes no float, -0.0 included


def sum_duplicates(net: Network, keys: Value, key_count: Size, rows: Value) -> Value:
    """For each of `rows` [N, ...], the sum of all rows with its key. 0 <= keys < key_count."""
    if net.ranges.bounds(keys.shape[0])[1] <= 1:
        return net.cast(rows, math_dtype(rows.dtype))
    groups = _Groups(net, keys, key_count, rows, 0)
    first, last = (_move(net, end, groups.order, onto=end) for end in (groups.first, groups.last))
    return groups.total(first, last)


def sum_by_key(net: Network, keys: Value, key_count: Size, rows: Value, axis: int) -> Value:
    """For each key below `key_count`, which is not 0, the sum of its rows along `axis`."""
    if net.ranges.bounds(keys.shape[0])[0] == 0:  # a key without rows still reads one
        keys = net.concat([keys, net.full([1], 0, keys.dtype)], 0)
        blank = net.full([*rows.shape[:axis], 1, *rows.shape[axis + 1 :]], _NOTHING, rows.dtype)
        rows = net.concat([rows, blank], axis)
    groups = _Groups(net, keys, key_count, rows, axis)
    first, last = (
        _move(net, end, groups.keys, onto=net.full([key_count], absent, torch.int32))
        for end, absent in ((groups.first, 1), (groups.last, 0))
    )
    return groups.total(first, last)


class _Groups:
    """Rows in the order of their keys. A place is a position in that order."""

    def __init__(self, net: Network, keys: Value, key_count: Size, rows: Value, axis: int) -> None:
        self._net, self._rows, self._axis = net, rows, axis
        (count,) = keys.shape
        self._most = net.ranges.bounds(count)[1]
        places = net.arange(count, torch.int32)
        if self._most <= PAIRWISE_LIMIT:
            self.order = _sort_pairwise(net, keys, places)
        else:
            self.order = _sort_by_bits(net, keys, places, net.ranges.bounds(key_count)[1])
        self.keys = net.take(keys, self.order)
        self.first, self.last = _group_ends(net, self.keys, places)

    def total(self, first: Value, last: Value) -> Value:
        """The sums of whole groups, given their ends. Where first > last, the sum of no rows."""
        net, sums = self._net, self._within_block(first, last)
        if self._most <= BLOCK:
            return sums
        before = net.binary("SUB", net.binary("FLOOR_DIV", last, BLOCK), 1)
        return self._add(sums, self._carries(), before, net.binary("FLOOR_DIV", first, BLOCK))

    def _within_block(self, first: Value, last: Value) -> Value:
        """The sums from `first` to `last`, of only the places in the block of `last`."""
        net = self._net
        block_start = net.binary("PROD", net.binary("FLOOR_DIV", last, BLOCK), BLOCK)
        first = net.binary("MAX", first, block_start)
        sums = net.cast(_NOTHING, math_dtype(self._rows.dtype))
        for back in range(min(BLOCK, self._most)):
            sums = self._add(sums, self._rows, net.binary("SUB", last, back), first, self.order)
        return sums

    def _carries(self) -> Value:
        """For each block, the sum so far of the group that is at its end."""
        net, (count,) = self._net, self.order.shape
        blocks = net.arange(FloorDiv(count + BLOCK - 1, BLOCK), torch.int32)
        ends = net.binary("SUM", net.binary("PROD", blocks, BLOCK), BLOCK - 1)
        ends = net.binary("MIN", ends, count - 1)
        first = net.take(self.first, ends)
        sums, first_block = self._within_block(first, ends), net.binary("FLOOR_DIV", first, BLOCK)
        swap = list(range(sums.rank))
        swap[0], swap[self._axis] = self._axis, 0
        # Round r adds the sum from 2^r blocks earlier, if the group had begun by then.
        for exponent in range(((self._most - 1) // BLOCK).bit_length()):
            added = self._add(sums, sums, net.binary("SUB", blocks, 1 << exponent), first_block)
            # The scatter moves nothing. It keeps the rounds apart, as a precaution: TensorRT builds
            # a chain of single blocks' sums slowly when no scatter separates them.
            moved = _move(net, net.permute(added, swap), blocks, onto=net.permute(sums, swap))
            sums = net.permute(moved, swap)
        return sums

    def _add(
        self, sums: Value, rows: Value, at: Value, least: Value, order: Value | None = None
    ) -> Value:
        """`sums + rows[order][at]` where `at >= least`, and `sums` elsewhere."""
        net, trailing = self._net, [1] * (rows.rank - 1 - self._axis)
        skip = net.reshape(net.binary("LESS", at, least), (*at.shape, *trailing))
        at = net.binary("MAX", at, 0)
        picked = net.take(rows, at if order is None else net.take(order, at), self._axis)
        return net.binary("SUM", sums, net.where(skip, _NOTHING, net.cast(picked, sums.dtype)))


def _move(net: Network, rows: Value, to: Value, onto: Value) -> Value:
    """`onto`, with `rows[i]` at `to[i]`."""
    return net.scatter(onto, net.reshape(to, (*to.shape, 1)), rows)


def _group_ends(net: Network, keys: Value, places: Value) -> tuple[Value, Value]:
    """For each of the sorted keys, the first and the last place that holds it."""
    (count,) = keys.shape

    def is_end(offset: int) -> Value:
        beside = net.binary(
            "MAX", net.binary("MIN", net.binary("SUM", places, offset), count - 1), 0
        )
        differs = net.unary("NOT", net.binary("EQUAL", net.take(keys, beside), keys))
        return net.binary("OR", differs, net.binary("EQUAL", beside, places))

    ends = is_end(-1), is_end(1)
    # Groups count from 1, which leaves entry 0 for the places that are not ends to write to.
    group = net.cumsum(net.cast(ends[0], torch.int32), 0)
    table = net.full([count + 1], 0, torch.int32)
    first, last = (
        net.take(_move(net, places, net.where(end, group, 0), onto=table), group) for end in ends
    )
    return first, last


def _sort_pairwise(net: Network, keys: Value, places: Value) -> Value:
    """The order that sorts the keys. Each belongs after as many as are smaller or came earlier."""
    (count,) = keys.shape
    own_key, own_place = (net.reshape(x, (count, 1)) for x in (keys, places))
    tied = net.binary(
        "AND", net.binary("EQUAL", keys, own_key), net.binary("LESS", places, own_place)
    )
    ahead = net.cast(net.binary("OR", net.binary("LESS", keys, own_key), tied), torch.int32)
    return _move(net, places, net.reshape(net.reduce("SUM", ahead, [1]), [count]), onto=places)


def _sort_by_bits(net: Network, keys: Value, places: Value, key_count: int) -> Value:
    """The same order, from one stable split for each bit. TensorRT's TopK stops at 3,840."""
    (count,) = keys.shape
    order = places
    for exponent in range((key_count - 1).bit_length()):
        high = net.binary("FLOOR_DIV", net.take(keys, order), 1 << exponent)
        even = net.binary("PROD", net.binary("FLOOR_DIV", high, 2), 2)
        bits = net.cast(net.binary("SUB", high, even), torch.int32)
        ones = net.cumsum(bits, 0)
        last_zero = net.binary("SUB", count - 1, net.reduce("SUM", bits, [0]))
        moved = net.where(
            net.cast(bits, torch.bool),
            net.binary("SUM", last_zero, ones),
            net.binary("SUB", places, ones),
        )
        order = _move(net, order, moved, onto=places)
    return order
