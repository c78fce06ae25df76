"""A layer's experts, with packed weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenjet.kernels.launch import power_of_two
from tokenjet.kernels.moe.choice import BUCKETS
from tokenjet.kernels.moe.experts import gated
from tokenjet.kernels.moe.pairs import activation, group, weighted_sum
from tokenjet.kernels.packed.gemm import Tile
from tokenjet.kernels.packed.gemv import Row
from tokenjet.kernels.packed.layout import Matrix
from tokenjet.ops import Tactic, Tunable, custom_op
from tokenjet.ops.invariance import is_invariant


def _matrices(*rest: Any) -> tuple[Matrix, Matrix]:
    return Matrix(*rest[:5]), Matrix(*rest[5:10])


def expert_by_expert(
    product: Callable[[Tensor, Matrix], Tensor], x: Tensor, ids: Tensor, weights: Tensor, *rest: Any
) -> Tensor:
    """`packed_experts`, from a `product` in float32."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        token, place = (ids == expert).nonzero().unbind(1)
        up, down = (w.of(expert) for w in _matrices(*rest))
        gate, linear = product(up.gather(x[token]), up).chunk(2, 1)
        active = gated(gate, linear, rest[10]).to(x.dtype)
        out[token] += product(down.gather(active), down) * weights[token, place, None]
    return out.to(x.dtype)


def _product(x: Tensor, w: Matrix) -> Tensor:
    return x.float() @ w.unpack()[:, : x.shape[1]].t()


@custom_op("tokenjet::packed_experts")
def packed_experts(
    x: Tensor, ids: Tensor, weights: Tensor,
    up: Tensor, up_scales: Tensor, up_zeros: Tensor | None, up_order: Tensor | None,
    up_floating: bool,
    down: Tensor, down_scales: Tensor, down_zeros: Tensor | None, down_order: Tensor | None,
    down_floating: bool,
    limit: float,
) -> Tensor:
    """`experts`, with each projection a `Matrix`. `limit` selects SwiGLU or GeGLU."""
    first = up, up_scales, up_zeros, up_order, up_floating
    second = down, down_scales, down_zeros, down_order, down_floating
    return expert_by_expert(_product, x, ids, weights, *first, *second, limit)


@packed_experts.register_fake
def _(x: Tensor, *rest: Any, **named: Any) -> Tensor:
    return torch.empty_like(x)


@packed_experts.register_kernel("cuda")
def _(*args: Any) -> Tensor:
    return PACKED_EXPERTS(*args)


def run(runner: Row | Tile, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Tensor:
    up, down = _matrices(*rest)
    pairs: Any = ids if isinstance(runner, Row) else group(ids, len(up.codes), x)
    active, parts = x.new_empty((ids.numel(), up.rows // 2)), x.new_empty((ids.numel(), down.rows))
    runner.multiply(active, x, up, None, activation(rest[10]), pairs)
    runner.multiply(parts, active, down, None, None, pairs)
    return weighted_sum(parts, ids, weights)


_ANY = Tile(16, 32, 1, gluon=False)
_GLUON, _PORTABLE = Tile(16, 64, 5), Tile(64, 64, 2, gluon=False)
# Best first, each with the highest load, in tokens for an average expert, that it is chosen for.
_RUNNERS: dict[Row | Tile, float] = {
    Row(4): 0.25,
    _GLUON: 8,
    Tile(32, 128, 4, warps=8): 16,
    Tile(64, 128, 4, warps=8): 64,
    Tile(128, 128, 3, warps=8): torch.inf,
    Tile(16, 64, 3, gluon=False): 16,
    _PORTABLE: torch.inf,
}


def _load(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, *rest: Any) -> float:
    return power_of_two(len(x)) * ids.shape[1] / len(up)


def _runs(runner: Row | Tile, x: Tensor, up: Matrix, down: Matrix) -> bool:
    if isinstance(runner, Row) or runner.gluon:
        if up.order is not None or down.order is not None or up.rows % 32:
            return False
    return runner == _ANY or (runner.takes(x, up) and runner.takes(x, down))


def _takes(runner: Row | Tile, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> bool:
    operands = x, *_matrices(*rest)
    if isinstance(runner, Row):
        if is_invariant() or _load(x, ids, weights, *rest) > 1:
            return False
    elif is_invariant():  # see `Tile`
        best = next(tile for tile in (_GLUON, _PORTABLE, _ANY) if _runs(tile, *operands))
        if runner != best and not (runner.gluon and best.gluon):
            return False
    return _runs(runner, *operands)


def _default(*args: Any) -> str:
    fitting = (str(r) for r, most in _RUNNERS.items() if _load(*args) <= most and _takes(r, *args))
    return next(fitting, "any")


def _describe(x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> str:
    forms = (f"{w}" + " ordered" * (w.order is not None) for w in _matrices(*rest))
    return f"{ids.shape[1]} of {len(rest[0])} {' '.join(forms)} {x.dtype}".replace("torch.", "")


PACKED_EXPERTS = Tunable(
    "tokenjet::packed_experts", reference=packed_experts.reference,
    tactics=[
        Tactic("any", partial(run, _ANY), partial(_takes, _ANY)),
        *(Tactic(str(r), partial(run, r), partial(_takes, r)) for r in _RUNNERS),
    ],
    dynamic={0: 0, 1: 0, 2: 0}, buckets=BUCKETS, default=_default, weights=(3, 4, 8, 9),
    key=_describe,
)
