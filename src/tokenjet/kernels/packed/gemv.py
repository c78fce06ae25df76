"""One token times a packed integer weight, or each token times each of its experts.

A program takes one tile of 16 rows, straight into registers. A product has eight columns and there
is only one token, so each column holds another span of the inputs. That keeps the groups' sums
apart, and their scales and zeros apply to the sums, not to every weight.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tokenjet.kernels.launch import (
    ampere,
    cdiv,
    gl,
    gluon_jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.moe.mxfp4_gemv import along
from tokenjet.kernels.moe.pairs import activate
from tokenjet.kernels.packed.layout import CHUNK, Matrix, raised, split_blocks


@gluon_jit()
def _load_round(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FIRST: tl.constexpr,
    CHUNKS: tl.constexpr, SPAN: tl.constexpr, PLANES: tl.constexpr, GROUP: tl.constexpr,
    MMA: tl.constexpr,
) -> tl.tensor:
    """Eight spans for each warp, from chunk FIRST on: their words, scales and zeros."""
    WARPS: tl.constexpr = gl.num_warps()
    WORDS: tl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    OWN: tl.constexpr = SPAN // 16
    chunk = FIRST + along(0, WARPS, WORDS) * OWN
    at = codes + chunk * (PLANES * 512) + along(1, 16, WORDS) * 32 + along(2, 32, WORDS)
    words: tl.tensor = ()
    for i in gl.static_range(OWN * PLANES):
        # Past the end a warp reads the last chunk again, which needs no mask, for inputs of zero.
        back = 0
        if FIRST + WARPS * OWN > CHUNKS:
            back = gl.maximum(chunk + i // PLANES + 1 - CHUNKS, 0)
        loaded = gl.load(at + (i - back * PLANES) * 512, eviction_policy="evict_first")
        words += (gl.reshape(loaded, (WARPS * 16, 32)),)
    k = FIRST * 128 + (along(0, WARPS, MMA) * 8 + along(2, 8, MMA)) * SPAN
    term = gl.minimum(k, CHUNKS * 128 - 1) // GROUP * 16 + along(1, 16, MMA)
    zero = 8.0 * 16 ** (PLANES - 1) if zeros is None else gl.load(zeros + term).to(gl.float32)
    return words, gl.load(scales + term), zero


@gluon_jit()
def _prefetch(first: tl.tensor, BYTES: tl.constexpr) -> None:
    WARPS: tl.constexpr = gl.num_warps()
    line = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    for start in gl.static_range(0, BYTES, 2048 * WARPS):
        at = first.to(gl.int64) + gl.minimum(start + line * 64, BYTES - 1)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; //$0", "=r,l", [at], gl.int32, False, 1)


@gluon_jit()
def _multiply_round(
    x: tl.tensor, loaded: tl.tensor, FIRST: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr,
    PLANES: tl.constexpr, MMA: tl.constexpr,
) -> tl.tensor:
    WARPS: tl.constexpr = gl.num_warps()
    TYPE: tl.constexpr = x.dtype.element_ty
    LEFT: tl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    RIGHT: tl.constexpr = gl.DotOperandLayout(1, MMA, 2)
    BLOCKS: tl.constexpr = SPAN // 32
    words, scale, zero = loaded
    k = FIRST * 128 + (along(0, WARPS, RIGHT) * 8 + along(2, 8, RIGHT)) * SPAN + along(1, 32, RIGHT)
    nothing = gl.zeros((WARPS, 16, 8), gl.float32, MMA)
    ones = (gl.zeros((WARPS, 16, 32), gl.float32, LEFT) + 1).to(TYPE)
    inputs: tl.tensor = ()
    input_sums = nothing
    for block in gl.static_range(BLOCKS):
        inputs += (gl.load(x + 32 * block + k, k < K - 32 * block, 0.0),)
        input_sums = ampere.mma_v2(ones, inputs[block], input_sums)
    total = -zero * input_sums
    for plane in gl.static_range(PLANES):
        sums = nothing
        for column in gl.static_range(8):
            products = nothing
            for block in gl.static_range(BLOCKS):
                chunk = split_blocks(words[column * BLOCKS // 4 * PLANES + plane])
                weights = raised(chunk[(column * BLOCKS + block) % 4], TYPE)
                weights = gl.reshape(weights, (WARPS, 16, 32))
                weights = gl.convert_layout(weights, LEFT, assert_trivial=True)
                products = ampere.mma_v2(weights, inputs[block], products)
            sums = gl.where(along(2, 8, MMA) == column, products, sums)
        total += (sums - (128.0 if gl.bfloat16 == TYPE else 1024.0) * input_sums) * 16.0**plane
    return total * scale.to(gl.float32)


@gluon_jit()
def packed_row(
    out: tl.tensor, x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    bias: tl.tensor, ids: tl.tensor, K: tl.constexpr, CHUNKS: tl.constexpr, COUNT: tl.constexpr,
    ACT: tl.constexpr, SPAN: tl.constexpr, PLANES: tl.constexpr, GROUP: tl.constexpr,
    AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:
    MMA: tl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1, 1], [1, 16, 8])
    ROW: tl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, MMA))
    ROUND: tl.constexpr = gl.num_warps() * SPAN // 16
    tile, tiles, pair = gl.program_id(0), gl.num_programs(0), gl.program_id(1)
    first = tile.to(gl.int64)
    if ids is not None:
        wait_for_inputs(PDL)
        first += gl.maximum(gl.load(ids + pair), 0) * tiles
    codes += first * (CHUNKS * PLANES * 512)
    scales += first * (CHUNKS * 2048 // GROUP)
    if zeros is not None:
        zeros += first * (CHUNKS * 2048 // GROUP)
    loaded = _load_round(codes, scales, zeros, 0, CHUNKS, SPAN, PLANES, GROUP, MMA)
    lane = gl.arange(0, 16, ROW)
    n = tile * 8 + lane % 8 + lane // 8 * (tiles * 8)
    addend = 0.0 if bias is None else gl.load(bias + n).to(gl.float32)
    wait_for_inputs(PDL)
    let_next_start(PDL)
    if AHEAD:  # registers hold one round, and memory would idle while that is multiplied
        _prefetch(codes + ROUND * PLANES * 512, (CHUNKS - ROUND) * PLANES * 1024)
    x += pair // COUNT * K
    total = _multiply_round(x, loaded, 0, K, SPAN, PLANES, MMA)
    for chunk in gl.static_range(ROUND, CHUNKS, ROUND):
        loaded = _load_round(codes, scales, zeros, chunk, CHUNKS, SPAN, PLANES, GROUP, MMA)
        total += _multiply_round(x, loaded, chunk, K, SPAN, PLANES, MMA)
    y = gl.sum(gl.sum(total, 2), 0) + addend
    if ACT is not None:
        gate, up = gl.split(gl.permute(gl.reshape(y, (2, 8)), (1, 0)))
        y = activate(gate, up, 0.0, ACT)
        n = tile * 8 + gl.arange(0, 8, y.type.layout)
    gl.store(out + pair * tiles * y.shape[0] + n, y.to(out.dtype.element_ty))


@dataclass(frozen=True, slots=True)
class Row:
    """Each warp holds eight spans at a time, of a chunk's inputs at most."""

    warps: int
    ahead: bool = False

    def __str__(self) -> str:
        return f"row-k{CHUNK}-w{self.warps}" + "-ahead" * self.ahead

    def takes(self, x: Tensor, w: Matrix) -> bool:
        return x.element_size() == 2 and not w.floating and w.group >= 32

    def multiply(
        self, out: Tensor, x: Tensor, w: Matrix, bias: Tensor | None, act: str | None,
        ids: Tensor | None = None,
    ) -> None:
        span = min(max(CHUNK // w.planes, 32), w.group)
        warps = min(self.warps, power_of_two(cdiv(w.chunks * CHUNK, 8 * span)))
        launch(
            packed_row, (w.rows // 16, len(out)), out, x, *w[:3], bias, ids, K=x.shape[1],
            CHUNKS=w.chunks, COUNT=len(out) // len(x), ACT=act, SPAN=span, PLANES=w.planes,
            GROUP=w.group, AHEAD=self.ahead, num_warps=warps, maxnreg=128,
        )
