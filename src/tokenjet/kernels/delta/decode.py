"""Gated DeltaNet for sequences that add one token: convolution, delta rule and norm in one kernel.

The time is that of reading and writing the state, so a program holds a whole head's matrix, and
fetches it while the projection ahead is still running.
"""

from __future__ import annotations

from torch import Tensor

from tokenjet.kernels.delta.reference import advance, log_decay, silu
from tokenjet.kernels.delta.state import locate, locate_matrix, sizes_of
from tokenjet.kernels.launch import gl, gluon_jit, launch, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.swiglu import sigmoid
from tokenjet.ops import custom_op


@custom_op("tokenjet::delta_decode", mutates_args=("pool", "out"))
def delta_decode(
    x: Tensor, gates: Tensor, conv: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor,
    eps: float, pool: Tensor, tables: Tensor, first: int, rows: Tensor, lengths: Tensor,
    out: Tensor,
) -> None:
    """Token i is the last of `lengths[i]` in `rows[i]`. A length of 0 is skipped."""
    for i, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True)):
        if length:
            token, weights = slice(i, i + 1), (conv, log_rate, bias, gain, eps)
            out[token] = advance(
                x[token], gates[token], *weights, pool, tables[row], first, length - 1
            )


# In Gluon, since Triton's own layouts cost some thirty more barriers.
@gluon_jit("blocks", "table_stride", "first")
def _delta_decode(
    x: tl.tensor, gates: tl.tensor, conv: tl.tensor, log_rate: tl.tensor, bias: tl.tensor,
    gain: tl.tensor, eps: float, pool: tl.tensor, tables: tl.tensor, first: int, rows: tl.tensor,
    lengths: tl.tensor, out: tl.tensor, blocks: int, table_stride: int, x_stride: int,
    gates_stride: int, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    TAPS: tl.constexpr, SLABS: tl.constexpr, PAGE: tl.constexpr, PDL: tl.constexpr,
) -> None:
    RING_HEADS: tl.constexpr = 2 * KEY_HEADS + HEADS
    WARPS: tl.constexpr = SIZE // 16
    # A warp holds whole lines of the matrix, so only the sums over keys cross warps.
    MATRIX: tl.constexpr = gl.BlockedLayout(
        [SIZE // 8, 4], [128 // SIZE, SIZE // 4], [WARPS, 1], [1, 0]
    )
    DOWN: tl.constexpr = gl.SliceLayout(1, MATRIX)
    ACROSS: tl.constexpr = gl.SliceLayout(0, MATRIX)
    head, token, d = gl.program_id(0), gl.program_id(1).to(gl.int64), gl.arange(0, SIZE, ACROSS)
    let_next_start(PDL)
    # Volatile loads keep their place. Otherwise ptxas starts some only once others have come.
    position, row = gl.load(lengths + token) - 1, gl.load(rows + token, volatile=True)
    if position < 0:
        wait_for_inputs(PDL)
        return
    table, key = tables + row * table_stride, gl.arange(0, SIZE, DOWN)
    lines = locate_matrix(pool, blocks, table, first + head * SIZE, SLABS, PAGE, SIZE, key)
    matrix = gl.load(lines + d[None, :], position > 0, 0.0)

    # Q, K, V and the gate lie end to end. The gate is convolved with a lone weight of 1.
    cell = gl.arange(0, 4 * SIZE, gl.BlockedLayout([2], [32], [WARPS], [0]))
    part, sharers = cell // SIZE, HEADS // KEY_HEADS
    own = gl.where(part < 2, head // sharers + part * KEY_HEADS, 2 * KEY_HEADS + head)
    channel = gl.where(part < 3, own, RING_HEADS + head) * SIZE + cell % SIZE
    past = 0.0
    for tap in gl.static_range(TAPS):
        line = first + HEADS * SIZE + (position + 1 + tap) % TAPS * RING_HEADS + own
        place = locate(pool, blocks, table, line, SLABS, PAGE, SIZE) + cell % SIZE
        weight = gl.load(conv + channel * TAPS + tap, part < 3, 1.0).to(gl.float32)
        if tap < TAPS - 1:
            past += weight * gl.load(place, part < gl.where(position + tap < TAPS - 1, 0, 3), 0.0)
    gains = gl.load(gain + d).to(gl.float32)
    own_rate, own_bias = gl.load(log_rate + head), gl.load(bias + head)
    wait_for_inputs(PDL)

    gates += token * gates_stride + head
    beta = sigmoid(gl.load(gates, volatile=True).to(gl.float32))
    rate = gl.load(gates + HEADS, volatile=True).to(gl.float32)
    new = gl.load(x + token * x_stride + channel, volatile=True).to(gl.float32)
    decay = gl.exp(log_decay(rate, own_rate, own_bias))
    gl.store(place, new, (part == 2) | ((part < 2) & (head % sharers == 0)))
    mixed = gl.allocate_shared_memory(gl.float32, [4 * SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    mixed.store(silu(past + weight * new))
    q_part, k_part = mixed.slice(0, SIZE), mixed.slice(SIZE, SIZE)
    q, k = q_part.load(ACROSS), k_part.load(ACROSS)
    v, gate = mixed.slice(2 * SIZE, SIZE).load(ACROSS), mixed.slice(3 * SIZE, SIZE).load(ACROSS)
    q_down, k_down = q_part.load(DOWN)[:, None], k_part.load(DOWN)[:, None]

    # Through q S and k S of the old matrix, with Q and K unscaled, so no sum waits for another.
    q_scale, k_scale = gl.rsqrt(gl.sum(q * q, 0) + 1e-6), gl.rsqrt(gl.sum(k * k, 0) + 1e-6)
    overlap = gl.sum(q * k, 0)
    recalled, found = gl.split(gl.sum(gl.join(matrix * k_down, matrix * q_down), 0))
    recalled, found = gl.convert_layout(recalled, ACROSS), gl.convert_layout(found, ACROSS)
    correction = beta * k_scale * (v - decay * k_scale * recalled)
    gl.store(lines + d[None, :], matrix * decay + k_down * correction[None, :])
    found = (decay * found + overlap * correction) * (q_scale * SIZE**-0.5)
    result = found * gl.rsqrt(gl.sum(found * found, 0) / SIZE + eps) * gains * gate
    gl.store(out + (token * HEADS + head) * SIZE + d, result.to(out.dtype.element_ty))


@delta_decode.register_kernel("cuda")
def delta_decode_triton(
    x: Tensor, gates: Tensor, conv: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor,
    eps: float, pool: Tensor, tables: Tensor, first: int, rows: Tensor, lengths: Tensor,
    out: Tensor,
) -> None:
    launch(
        _delta_decode, (len(bias), len(rows)), x, gates, conv, log_rate, bias, gain, eps, pool,
        tables, first, rows, lengths, out, pool.shape[1], tables.stride(0), x.stride(0),
        gates.stride(0), **sizes_of(pool, conv, bias, gain),
        num_warps=len(gain) // 16,
        maxnreg=128,  # two programs an SM, so that one computes while the other loads
    )
