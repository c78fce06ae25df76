"""The feed-forward half of a layer of experts, for a few tokens, in four kernels.

So few tokens make each short kernel cost its latency, a microsecond in which memory idles. Here
the router normalizes its own input, so that the norm can run beside the routing, and the experts'
sum is left to the next norm.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.kernels.launch import (
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    prefetch,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.moe.choice import Problem
from tokenjet.kernels.moe.experts import experts
from tokenjet.kernels.moe.pairs import empty_fp8
from tokenjet.kernels.moe.route import Rule, choose_experts, route
from tokenjet.kernels.moe.tactics import Gemv, Grouped, Mxfp4Gemv, unpack_arguments
from tokenjet.kernels.quantize import GROUP, store_row
from tokenjet.kernels.rms_norm import normalize_row, rms_norm, sum_row
from tokenjet.ops import custom_op

_FIRST, _RULE = 8, len(Rule._fields)  # arguments of `fused_moe`: ahead of the rule's, and those


def is_short(x: Tensor, places: int, up: Tensor, down: Tensor, fp8_inputs: bool) -> bool:
    """Whether `fused_moe` can take these tokens on their GPU, and is faster."""
    return Problem(x, places, up, down, fp8_inputs).best_short() is not None


@custom_op("tokenjet::fused_moe", mutates_args=("x",))
def fused_moe(
    x: Tensor, delta: Tensor | None, gain: Tensor, router_gain: Tensor, eps: float, router: Tensor,
    router_bias: Tensor | None, slots: Tensor | None,
    count: int, normalize: bool, bias: Tensor | None, groups: int, open_groups: int, scale: float,
    gains: Tensor | None, shared: str,
    up: Tensor, up_scales: Tensor | None, up_gains: Tensor | None, up_bias: Tensor | None,
    down: Tensor, down_scales: Tensor | None, down_gains: Tensor | None, down_bias: Tensor | None,
    limit: float, fp8_inputs: bool,
) -> Tensor:
    """`rms_norm`, the router's `linear`, `route` and `experts`, where `is_short` holds.

    The router's input has `router_gain` in its norm. Returns each chosen expert's weighted output,
    `[tokens, places, width]`, for `rms_norm` to add.
    """
    normed = rms_norm.reference(x, delta, gain, eps, None)
    logits = F.linear(rms_norm.reference(x, None, router_gain, eps, None), router, router_bias)
    rule = count, normalize, bias, groups, open_groups, scale, gains, shared
    ids, weights = route.reference(logits, slots, *rule)
    matrices = up, up_scales, up_gains, up_bias, down, down_scales, down_gains, down_bias
    places = zip(ids.split(1, dim=1), weights.split(1, dim=1), strict=True)
    parts = [experts.reference(normed, i, w, *matrices, limit, fp8_inputs) for i, w in places]
    return torch.stack(parts, 1)


def _split(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Rule, tuple[Any, ...]]:
    return args[:_FIRST], Rule(*args[_FIRST:][:_RULE]), args[_FIRST + _RULE :]


@fused_moe.register_fake
def _(*args: Any) -> Tensor:
    x: Tensor = args[0]
    return x.new_empty((x.shape[0], _split(args)[1].places, x.shape[1]))


@jit()
def _logits_gemv(
    x: tl.tensor, delta: tl.tensor, gain: tl.tensor, eps: float, router: tl.tensor,
    bias: tl.tensor, logits: tl.tensor, LOGITS: tl.constexpr, ROWS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    token, column = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    expert = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), LOGITS - 1)
    gains = tl.load(gain + column, column < WIDTH, 0.0)
    rows = tl.load(router + expert[:, None] * WIDTH + column, column < WIDTH, 0.0)
    logit = 0.0 if bias is None else tl.load(bias + expert).to(tl.float32)
    wait_for_inputs(PDL)
    let_next_start(PDL)
    values = sum_row(x, delta, token, column, WIDTH, 0 if delta is None else 1)
    normed = normalize_row(values, gains, WIDTH, eps).to(values.dtype)
    logit += tl.sum(normed.to(tl.float32) * rows.to(tl.float32), 1)
    tl.store(logits + token * LOGITS + expert, logit.to(values.dtype))


@jit()
def _route_and_norm(
    x: tl.tensor, delta: tl.tensor, gain: tl.tensor, eps: float, normed: tl.tensor,
    scales: tl.tensor, logits: tl.tensor, slots: tl.tensor, ids: tl.tensor, weights: tl.tensor,
    bias: tl.tensor, gains: tl.tensor, scale: float, LOGITS: tl.constexpr, EXPERTS: tl.constexpr,
    COUNT: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, OPEN: tl.constexpr,
    SHARED: tl.constexpr, BE: tl.constexpr, BC: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    token, column = tl.program_id(1), tl.arange(0, BLOCK)
    norm_gains = tl.load(gain + column, column < WIDTH, 0.0)
    slot = token if slots is None else tl.load(slots + token)
    # By the time that the logits are ready, these would otherwise still be a trip to memory away.
    if bias is not None:
        prefetch(bias + tl.zeros((1, 1), tl.int32), tl.arange(0, 32)[None, :], 4 * EXPERTS)
    if gains is not None:
        prefetch(gains + tl.zeros((1, 1), tl.int32), tl.arange(0, 32)[None, :], 2 * EXPERTS)
    wait_for_inputs(PDL)
    let_next_start(PDL)
    if tl.program_id(0) == 0:
        # A row for each of the eight warps, so that the reductions stay inside the first.
        row = token + tl.arange(0, 8)[:, None]
        choose_experts(
            logits, ids, weights, row, row == token, slot >= 0, bias, gains, scale, LOGITS, EXPERTS,
            COUNT, NORMALIZE, GROUPS, OPEN, SHARED, BE, BC,
        )
    else:
        values = sum_row(x, delta, token, column, WIDTH, 0 if delta is None else 1)
        if delta is not None:
            tl.store(x + token * WIDTH + column, values, column < WIDTH)
        values = normalize_row(values, norm_gains, WIDTH, eps).to(values.dtype)
        KIND: tl.constexpr = "none" if scales is None else "group"
        groups = (WIDTH + 127) // 128
        store_row(normed, values.to(tl.float32), token, 0, WIDTH, scales, groups, 1, KIND)


def _router_rows(tokens: int, logits: int, block: int) -> int:
    """For one program: enough that all run at once, as far as its registers hold them."""
    return min(power_of_two(power_of_two(tokens) * logits // 512 + 1), max(32768 // block, 1))


def run_fused_moe(tactic: Gemv | Grouped | Mxfp4Gemv, *args: Any) -> Tensor:
    (x, delta, gain, router_gain, eps, router, router_bias, slots), rule, rest = _split(args)
    (tokens, width), block = x.shape, max(power_of_two(x.shape[1]), GROUP)
    logits, rows = x.new_empty((tokens, len(router))), _router_rows(tokens, len(router), block)
    ids, weights = rule.empty_choices(logits)
    in_fp8 = rest[-1] and isinstance(tactic, Grouped)  # a GEMV rounds its own input
    normed, scales = empty_fp8(x, tokens, width) if in_fp8 else (torch.empty_like(x), None)
    sizes = {"WIDTH": width, "BLOCK": block, "num_warps": 8}
    launch(
        _logits_gemv, (cdiv(len(router), rows), tokens), x, delta, router_gain, eps, router,
        router_bias, logits, LOGITS=len(router), ROWS=rows, **sizes,
    )
    launch(
        _route_and_norm, (2, tokens), x, delta, gain, eps, normed, scales, logits, slots, ids,
        weights, **rule.terms(logits), **sizes,
    )
    if scales is not None and isinstance(tactic, Grouped):
        parts = tactic.parts(x, ids, weights, *rest, quantized=(normed, scales))
    else:
        parts = tactic.parts(normed, ids, weights, *rest)
    return parts.view(tokens, rule.places, width)


@fused_moe.register_kernel("cuda")
def fused_moe_triton(*args: Any) -> Tensor:
    (x, *_), rule, rest = _split(args)
    up, down, _, fp8_inputs = unpack_arguments(*rest)
    if (tactic := Problem(x, rule.places, up.weight, down.weight, fp8_inputs).best_short()) is None:
        raise ValueError(f"fused_moe has no kernels for {len(x)} such tokens. Use `experts`.")
    return run_fused_moe(tactic, *args)
