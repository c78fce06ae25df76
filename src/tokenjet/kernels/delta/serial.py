"""The delta rule a token at a time, whose bits do not depend on where a chunk or a tile begins."""

from __future__ import annotations

from tokenjet.kernels.delta.reference import log_decay
from tokenjet.kernels.delta.state import locate_matrix
from tokenjet.kernels.launch import jit, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.swiglu import sigmoid


@jit("blocks", "table_stride", "first")
def scan_tokens(
    mixed: tl.tensor, gates: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, out: tl.tensor,
    pool: tl.tensor, tables: tl.tensor, first: int, sizes: tl.tensor, tiles: tl.tensor,
    firsts: tl.tensor, blocks: int, table_stride: int, gates_stride: int, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, SLABS: tl.constexpr,
    PAGE: tl.constexpr, BV: tl.constexpr, PDL: tl.constexpr,
) -> None:
    """`BV` columns of one head's state, between the convolution and the norm of `delta_prefill`."""
    head, d = tl.program_id(1), tl.arange(0, SIZE)[:, None]
    column = tl.program_id(0) * BV + tl.arange(0, BV)[None, :]
    key_head, lines = head // (HEADS // KEY_HEADS), first + head * SIZE
    own_rate, own_bias = tl.load(log_rate + head), tl.load(bias + head)
    wait_for_inputs(PDL)
    let_next_start(PDL)
    for chunk in range(tl.program_id(2), tl.load(sizes + 1), tl.num_programs(2)):
        begin = tl.load(firsts + chunk)
        table = tables + tl.load(tiles + 7 * begin + 3) * table_stride
        at = locate_matrix(pool, blocks, table, lines, SLABS, PAGE, SIZE) + column
        matrix = tl.load(at, tl.load(tiles + 7 * begin + 2) > 0, 0.0)
        for index in range(begin, tl.load(firsts + chunk + 1)):
            offset, cell = tl.load(tiles + 7 * index).to(tl.int64), tl.load(tiles + 7 * index + 6)
            for token in range(offset, offset + tl.load(tiles + 7 * index + 1)):
                heads = mixed + token * ((2 * KEY_HEADS + HEADS) * SIZE)
                q = tl.load(heads + key_head * SIZE + d).to(tl.float32)
                k = tl.load(heads + (KEY_HEADS + key_head) * SIZE + d).to(tl.float32)
                v = tl.load(heads + (2 * KEY_HEADS + head) * SIZE + column).to(tl.float32)
                own_gates = gates + token * gates_stride + head
                beta = sigmoid(tl.load(own_gates).to(tl.float32))
                rate = tl.load(own_gates + HEADS).to(tl.float32)
                matrix *= tl.exp(log_decay(rate, own_rate, own_bias))
                matrix = tl.fma(k, beta * (v - tl.sum(matrix * k, 0, keep_dims=True)), matrix)
                found = tl.sum(matrix * q, 0, keep_dims=True).to(out.dtype.element_ty)
                tl.store(out + (token * HEADS + head) * SIZE + column, found)
            if cell > 0:
                copy = locate_matrix(pool, blocks, table + cell, lines, SLABS, PAGE, SIZE)
                tl.store(copy + column, matrix)
        tl.store(at, matrix)
