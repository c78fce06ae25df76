"""Sums the rows that share a key, without the scatter-add that TensorRT for RTX lacks.

The rows are sorted by key. Round r adds to each the row 2^r places before it, if that has the same
key, so after log2(N) rounds the last row of each group holds the group's total. No row is
multiplied or subtracted: integers stay exact, and an `inf` stays in its own group.
"""

import torch

from tokenjet.trt.network import Network, Value
from tokenjet.trt.sizes import Size

# Up to this many keys, comparing all pairs sorts them in a few layers, with a table of at most
# 16 MiB. Beyond it they get a radix sort, which takes more layers and linear memory.
PAIRWISE_LIMIT = 2048


def sum_duplicates(net: Network, keys: Value, key_count: Size, rows: Value) -> Value:
    """For each of `rows` [N, ...], the sum of all rows with its key. 0 <= keys < key_count."""
    (count,) = keys.shape
    most = net.ranges.bounds(count)[1]
    if most <= 1:
        return rows
    places = net.arange(count, torch.int32)
    if most <= PAIRWISE_LIMIT:
        order = _sort_pairwise(net, keys, places)
    else:
        order = _sort_by_bits(net, keys, places, net.ranges.bounds(key_count)[1])
    first, last = _group_ends(net, net.take(keys, order), places)

    sums = net.take(rows, order)
    for exponent in range((most - 1).bit_length()):
        partner = net.binary("SUB", places, 1 << exponent)
        alone = net.reshape(net.binary("LESS", partner, first), (count, *[1] * (rows.rank - 1)))
        added = net.binary("SUM", net.take(sums, net.binary("MAX", partner, 0)), sums)
        # The scatter moves nothing. It stops TensorRT from fusing the rounds into one kernel,
        # whose code and build time would double with each.
        sums = _move(net, net.where(alone, sums, added), places, onto=sums)
    return net.take(sums, _move(net, last, order, onto=places))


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
