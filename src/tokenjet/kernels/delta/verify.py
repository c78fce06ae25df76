"""Gated DeltaNet for a token and its drafts, whose effect on the state waits for their verdict.

`delta_verify` leaves the state as it is, and notes what each token would do to it. Once drafts are
accepted, `delta_commit` does that for all layers at once. A token's update is float32: the inputs
of the convolution, each head's key, each head's correction, and each head's decay.
"""

from __future__ import annotations

from torch import Tensor

from tokenjet.kernels.delta.reference import advance, gated_norm, log_decay, silu, unit
from tokenjet.kernels.delta.state import count_lines, find_lines, locate, locate_matrix, sizes_of
from tokenjet.kernels.launch import (
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.swiglu import sigmoid
from tokenjet.ops import custom_op


def update_width(key_heads: int, heads: int, size: int) -> int:
    return (2 * key_heads + 3 * heads) * size + cdiv(heads, 16) * 16


@custom_op("tokenjet::delta_verify", mutates_args=("updates", "out"))
def delta_verify(
    x: Tensor, gates: Tensor, conv: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor,
    eps: float, pool: Tensor, tables: Tensor, first: int, rows: Tensor, lengths: Tensor,
    updates: Tensor, out: Tensor,
) -> None:
    """`rows` and `lengths` are `[sequences, columns]`, as for `verify_attention`."""
    for i, (row, own) in enumerate(zip(rows[:, 0].tolist(), lengths.tolist(), strict=True)):
        if count := len(own) - own.count(0):
            tokens = slice(i * len(own), i * len(own) + count)
            state = pool, tables[row], first, own[0] - 1
            out[tokens] = advance(
                x[tokens], gates[tokens], conv, log_rate, bias, gain, eps, *state, updates[tokens]
            )


@jit()
def _convolve(
    x: tl.tensor, x_stride: tl.tensor, column: tl.tensor, start: tl.tensor, conv: tl.tensor,
    pool: tl.tensor, blocks: tl.tensor, table: tl.tensor, ring: tl.tensor, head: tl.tensor,
    RING_HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, SLABS: tl.constexpr,
    PAGE: tl.constexpr, BT: tl.constexpr,
) -> tl.tensor:
    """One head of a column. Its taps lie in the sequence's `x`, and before `start` in the ring."""
    d, tap = tl.arange(0, SIZE)[None, :], tl.arange(0, BT)[:, None]
    source = column + tap - (TAPS - 1)
    line = ring + tl.maximum(start + source, 0) % TAPS * RING_HEADS + head
    at = locate(pool, blocks, table, line, SLABS, PAGE, SIZE) + d
    past = tl.load(at, (source < 0) & (start + source >= 0), 0.0)
    new = tl.load(x + source * x_stride + head * SIZE + d, (source >= 0) & (tap < TAPS), 0.0)
    weights = tl.load(conv + (head * SIZE + d) * TAPS + tap, tap < TAPS, 0.0)
    return silu(tl.sum((past + new.to(tl.float32)) * weights.to(tl.float32), 0))


@jit("blocks", "table_stride", "first", "columns")
def _delta_verify(
    x: tl.tensor, gates: tl.tensor, conv: tl.tensor, log_rate: tl.tensor, bias: tl.tensor,
    gain: tl.tensor, eps: float, pool: tl.tensor, tables: tl.tensor, first: int, rows: tl.tensor,
    lengths: tl.tensor, updates: tl.tensor, out: tl.tensor, blocks: int, table_stride: int,
    columns: int, x_stride: int, gates_stride: int, width: int, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, SLABS: tl.constexpr,
    PAGE: tl.constexpr, BT: tl.constexpr, PDL: tl.constexpr,
) -> None:
    RING_HEADS: tl.constexpr = 2 * KEY_HEADS + HEADS
    head, token = tl.program_id(0), tl.program_id(1).to(tl.int64) * columns
    d, every = tl.arange(0, SIZE), tl.arange(0, 16)
    let_next_start(PDL)
    count = tl.sum((tl.load(lengths + token + every, every < columns, 0) > 0).to(tl.int32))
    if count == 0:
        wait_for_inputs(PDL)
        return
    start = tl.load(lengths + token) - 1
    table, ring = tables + tl.load(rows + token) * table_stride, first + HEADS * SIZE
    cells = locate_matrix(pool, blocks, table, first + head * SIZE, SLABS, PAGE, SIZE) + d[None, :]
    matrix = tl.load(cells, start > 0, 0.0)
    q_head = head // (HEADS // KEY_HEADS)
    k_head, v_head = KEY_HEADS + q_head, 2 * KEY_HEADS + head
    gains = tl.load(gain + d).to(tl.float32)
    own_rate, own_bias = tl.load(log_rate + head), tl.load(bias + head)
    wait_for_inputs(PDL)

    x += token * x_stride
    for column in range(count):
        q = _convolve(
            x, x_stride, column, start, conv, pool, blocks, table, ring, q_head, RING_HEADS, SIZE,
            TAPS, SLABS, PAGE, BT,
        )
        k = _convolve(
            x, x_stride, column, start, conv, pool, blocks, table, ring, k_head, RING_HEADS, SIZE,
            TAPS, SLABS, PAGE, BT,
        )
        v = _convolve(
            x, x_stride, column, start, conv, pool, blocks, table, ring, v_head, RING_HEADS, SIZE,
            TAPS, SLABS, PAGE, BT,
        )
        at, own_gates = x + column * x_stride + d, gates + (token + column) * gates_stride + head
        gate = tl.load(at + (RING_HEADS + head) * SIZE).to(tl.float32)
        beta = sigmoid(tl.load(own_gates).to(tl.float32))
        decay = tl.exp(log_decay(tl.load(own_gates + HEADS).to(tl.float32), own_rate, own_bias))
        q_new, k_new = tl.load(at + q_head * SIZE), tl.load(at + k_head * SIZE)
        v_new, q, k = tl.load(at + v_head * SIZE), unit(q), unit(k)
        matrix *= decay
        correction = beta * (v - tl.sum(matrix * k[:, None], 0))
        found = tl.sum(matrix * q[:, None], 0) + tl.sum(q * k) * correction
        matrix += k[:, None] * correction[None, :]
        result = gated_norm(found, gate, gains, eps, SIZE).to(out.dtype.element_ty)
        tl.store(out + ((token + column) * HEADS + head) * SIZE + d, result)
        to, first_sharer = updates + (token + column) * width, head % (HEADS // KEY_HEADS) == 0
        tl.store(to + q_head * SIZE + d, q_new.to(tl.float32), first_sharer)
        tl.store(to + k_head * SIZE + d, k_new.to(tl.float32), first_sharer)
        tl.store(to + v_head * SIZE + d, v_new.to(tl.float32))
        tl.store(to + (RING_HEADS + head) * SIZE + d, k)
        tl.store(to + (RING_HEADS + HEADS + head) * SIZE + d, correction)
        tl.store(to + (RING_HEADS + 2 * HEADS) * SIZE + head, decay)


@delta_verify.register_kernel("cuda")
def delta_verify_triton(
    x: Tensor, gates: Tensor, conv: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor,
    eps: float, pool: Tensor, tables: Tensor, first: int, rows: Tensor, lengths: Tensor,
    updates: Tensor, out: Tensor,
) -> None:
    launch(
        _delta_verify, (len(bias), len(rows)), x, gates, conv, log_rate, bias, gain, eps, pool,
        tables, first, rows, lengths, updates, out, pool.shape[1], tables.stride(0), rows.shape[1],
        x.stride(0), gates.stride(0), updates.shape[1], **sizes_of(pool, conv, bias, gain),
        BT=power_of_two(conv.shape[1]), num_warps=8 if len(gain) > 64 else 4,
    )


@custom_op("tokenjet::delta_commit", mutates_args=("pool",))
def delta_commit(
    updates: Tensor, pool: Tensor, tables: Tensor, rows: Tensor, deferred: Tensor | None,
    lengths: Tensor, row_lengths: Tensor, layer_lines: int, key_heads: int, heads: int, size: int,
    taps: int,
) -> None:
    """Apply `updates [layers, tokens, width]` of the tokens that lie within their row's length.

    It follows `accept_drafts`, and skips the same `rows`. Layer n's state begins at line
    n · `layer_lines`.
    """
    channels, count = (2 * key_heads + heads) * size, count_lines(key_heads, heads, size, taps)
    for i, (row, own) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=False)):
        if row < 0 or not own[0] or (deferred is not None and deferred[row]):
            continue
        for layer, noted in enumerate(updates[:, i * len(own) :]):
            lines, index = find_lines(pool, tables[row], layer * layer_lines, count, size)
            state = lines[index]
            matrices = state[: heads * size].view(heads, size, size)
            if own[0] == 1:  # a prompt's first token, in blocks that another request has left
                matrices.zero_()
            for length, update in enumerate(noted[: row_lengths[row] - own[0] + 1], own[0]):
                inputs, k, correction, rest = update.tensor_split(
                    (channels, channels + heads * size, channels + 2 * heads * size)
                )
                state[heads * size :].view(taps, channels)[(length - 1) % taps] = inputs
                matrices *= rest[:heads, None, None]
                matrices.addcmul_(k.view(heads, size, 1), correction.view(heads, 1, size))
            lines[index] = state


@jit("blocks", "table_stride", "stride", "columns", "tokens", "layer_lines")
def _delta_commit(
    updates: tl.tensor, pool: tl.tensor, tables: tl.tensor, rows: tl.tensor, deferred: tl.tensor,
    lengths: tl.tensor, row_lengths: tl.tensor, blocks: int, table_stride: int, stride: int,
    columns: int, tokens: int, layer_lines: int, width: int, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, SLABS: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    RING_HEADS: tl.constexpr = 2 * KEY_HEADS + HEADS
    head, token, layer = tl.program_id(0), tl.program_id(1) * columns, tl.program_id(2)
    row, start = tl.load(rows + tl.program_id(1)), tl.load(lengths + token) - 1
    live = (row >= 0) & (start >= 0)
    if deferred is not None:
        live &= tl.load(deferred + row * stride, live, 0) == 0
    if live:
        table, first, d = tables + row * table_stride, layer * layer_lines, tl.arange(0, SIZE)
        cells = locate_matrix(pool, blocks, table, first + head * SIZE, SLABS, PAGE, SIZE)
        matrix = tl.load(cells + d[None, :], start > 0, 0.0)
        for position in range(start, tl.load(row_lengths + row)):
            at = updates + (layer * tokens + token + position - start).to(tl.int64) * width
            k = tl.load(at + (RING_HEADS + head) * SIZE + d)
            correction = tl.load(at + (RING_HEADS + HEADS + head) * SIZE + d)
            matrix *= tl.load(at + (RING_HEADS + 2 * HEADS) * SIZE + head)
            matrix += k[:, None] * correction[None, :]
            ring = first + HEADS * SIZE + position % TAPS * RING_HEADS
            for line in range(head, RING_HEADS, HEADS):
                to = locate(pool, blocks, table, ring + line, SLABS, PAGE, SIZE)
                tl.store(to + d, tl.load(at + line * SIZE + d))
        tl.store(cells + d[None, :], matrix)


@delta_commit.register_kernel("cuda")
def delta_commit_triton(
    updates: Tensor, pool: Tensor, tables: Tensor, rows: Tensor, deferred: Tensor | None,
    lengths: Tensor, row_lengths: Tensor, layer_lines: int, key_heads: int, heads: int, size: int,
    taps: int,
) -> None:
    layers, tokens, width = updates.shape
    launch(
        _delta_commit, (heads, len(rows), layers), updates, pool, tables, rows, deferred, lengths,
        row_lengths, pool.shape[1], tables.stride(0), 0 if deferred is None else deferred.stride(0),
        lengths.shape[1], tokens, layer_lines, width, KEY_HEADS=key_heads, HEADS=heads, SIZE=size,
        TAPS=taps, SLABS=len(pool), PAGE=pool.shape[2], num_warps=8 if size > 64 else 4,
    )
