"""A linear layer with a packed weight: its reference, and the tactics that the tuner times."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tokenjet.kernels.gemm.linear import LINEAR
from tokenjet.kernels.gemm.tactics import BUCKETS, bucket_of
from tokenjet.kernels.launch import card, cdiv, power_of_two
from tokenjet.kernels.packed.gemm import Tile, widen
from tokenjet.kernels.packed.gemv import Row
from tokenjet.kernels.packed.layout import Matrix
from tokenjet.kernels.swiglu import swiglu
from tokenjet.ops import Tactic, Tunable, custom_op
from tokenjet.ops.invariance import is_invariant


@custom_op("tokenjet::packed_linear")
def packed_linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, floating: bool,
    bias: Tensor | None, gated: bool,
) -> Tensor:
    """`linear`, with a weight as `layout` describes it."""
    y = x.float() @ _matrix(codes, scales, zeros, floating).unpack()[:, : x.shape[1]].t()
    if bias is not None:
        y += bias
    return (swiglu.reference(y, None) if gated else y).to(x.dtype)


@packed_linear.register_fake
def _empty(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, floating: bool,
    bias: Tensor | None, gated: bool,
) -> Tensor:
    return x.new_empty((x.shape[0], 16 * codes.shape[0] // (1 + gated)))


@packed_linear.register_kernel("cuda")
def _(*args: Any) -> Tensor:
    return PACKED_LINEAR(*args)


@custom_op("tokenjet::packed_linear_into", mutates_args=("out",))
def packed_linear_into(
    out: Tensor, x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, floating: bool,
    bias: Tensor | None,
) -> None:
    """`packed_linear`, written straight into contiguous `out`."""
    out.copy_(packed_linear.reference(x, codes, scales, zeros, floating, bias, False))


@packed_linear_into.register_kernel("cuda")
def _(out: Tensor, *args: Any) -> None:
    PACKED_LINEAR.choose(*args, False).run(*args, False, out=out)


@dataclass(frozen=True, slots=True)
class Widened:
    """Unpacks the weight to scratch memory for the 16-bit GEMM, which many tokens repay."""

    def __str__(self) -> str:
        return "widened"


Runner = Row | Tile | Widened
ROWS = [Row(8), Row(8, ahead=True), Row(16)]
# Tokens, weight rows, stages and the most splits.
TILES = [
    Tile(tokens, rows, stages, splits, rows // 16)
    for tokens, rows, stages, most in (
        (16, 64, 6, 8), (16, 128, 6, 8), (32, 64, 5, 4), (32, 128, 5, 8), (64, 128, 4, 8),
        (128, 128, 4, 4), (256, 128, 3, 2),
    )
    for splits in (1, 2, 4, 8)
    if splits <= most
] + [Tile(tokens, 64, 3, splits, gluon=False) for tokens in (16, 64) for splits in (1, 4)]
_PORTABLE = Tile(64, 64, 3, gluon=False)


def _matrix(codes: Tensor, scales: Tensor, zeros: Tensor | None, floating: bool) -> Matrix:
    return Matrix(codes, scales, zeros, None, floating)


def run(runner: Runner, x: Tensor, *rest: Any, out: Tensor | None = None) -> Tensor:
    w, (bias, gated) = _matrix(*rest[:4]), rest[4:]
    if isinstance(runner, Widened):
        # Strict, since the kernel just ahead writes the weight.
        args = x, widen(w, x.shape[1]), None, None, bias, None, gated, x.dtype, True
        y: Tensor = LINEAR.choose(*args).run(*args, out)
        return y
    y = _empty(x, *rest) if out is None else out
    runner.multiply(y, x, w, bias, "silu" if gated else None)
    return y


def _programs(tile: Tile, x: Tensor, w: Matrix) -> int:
    return cdiv(bucket_of(x), tile.tokens) * cdiv(w.rows, tile.rows) * tile.splits


def _takes(runner: Runner, x: Tensor, *rest: Any) -> bool:
    """Whether `runner` can run this GEMM, and is near enough to its size to be worth timing."""
    w, tokens = _matrix(*rest[:4]), max(power_of_two(len(x)), 16)
    if is_invariant() and not TILES[0].takes(x, w) and _PORTABLE.takes(x, w):
        return runner == _PORTABLE  # see `Tile`
    if isinstance(runner, Row):
        return len(x) == 1 and runner.takes(x, w) and not is_invariant()
    if isinstance(runner, Tile):
        if not runner.gluon and TILES[0].takes(x, w):
            return False
        crowded = _programs(runner, x, w) > 8 * card(x).multiprocessors
        short = w.chunks < 2 * runner.splits
        if runner.splits > 1 and (is_invariant() or rest[5] or crowded or short):
            return False
        return tokens / 8 <= runner.tokens <= tokens and runner.takes(x, w)
    return True


def _microseconds(runner: Runner, x: Tensor, w: Matrix) -> float:
    """An estimate, fitted to an H100's times for 4-bit weights."""
    if isinstance(runner, Row):
        return 0
    if isinstance(runner, Widened):
        return 8 + w.rows * x.shape[1] * (1 + bucket_of(x) / 440) / 1e6
    # The busiest multiprocessor sets the time. A program costs it two rows, and unpacking a row
    # as much as 32 tokens.
    rows = cdiv(_programs(runner, x, w), card(x).multiprocessors) * (runner.rows + 2)
    chunk = 0.13 + rows * (runner.tokens + 32) / 23_000
    sums = (runner.splits > 1) * runner.splits * bucket_of(x) * w.rows / 400_000
    return 3 + cdiv(w.chunks, runner.splits) * chunk + sums


def _default(x: Tensor, *rest: Any) -> str:
    """What usually wins on an H100, for shapes that were never tuned."""
    w, runners = _matrix(*rest[:4]), [r for r in _RUNNERS if _takes(r, x, *rest)]
    # With more tokens the tiles lose to the first, which is `Widened` if that is allowed.
    if len(x) > (1024 if TILES[0].takes(x, w) else 128):
        return str(runners[0])
    return str(min(runners, key=lambda runner: _microseconds(runner, x, w)))


def _describe(x: Tensor, *rest: Any) -> str:
    extras = " bias" * (rest[4] is not None) + " gated" * rest[5]
    return f"{_matrix(*rest[:4])}{extras} {x.dtype}".replace("torch.", "")


_RUNNERS: list[Runner] = [Widened(), *ROWS, *TILES]
PACKED_LINEAR = Tunable(
    "tokenjet::packed_linear", reference=packed_linear.reference,
    tactics=[Tactic(str(r), partial(run, r), partial(_takes, r)) for r in _RUNNERS],
    dynamic={0: 0}, buckets=BUCKETS, default=_default, weights=(1, 2, 3), key=_describe,
)
