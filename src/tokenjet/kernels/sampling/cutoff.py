"""Min-p, top-k and top-p, as one cutoff per row: the smallest logit that may be sampled."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tokenjet.kernels.approx import exp2, log
from tokenjet.kernels.launch import jit, launch, let_next_start, power_of_two, tl, wait_for_inputs
from tokenjet.ops import custom_op


def live_entries(rows: Tensor, deferred: Tensor | None) -> list[tuple[int, int]]:
    """The entries that are not skipped, each with its row."""
    live = rows if deferred is None else rows.where(deferred[rows] == 0, -1)
    return [(i, row) for i, row in enumerate(live.tolist()) if row >= 0]


def deferral(rows: Tensor, deferred: Tensor | None) -> tuple[Tensor, int]:
    """A kernel's `deferred` and `defers`. With None, each would be compiled once more."""
    return (rows, 0) if deferred is None else (deferred, 1)


@jit()
def is_live(row: tl.tensor, deferred: tl.tensor, defers: tl.tensor, stride: tl.tensor) -> tl.tensor:
    live = row >= 0
    return live & (tl.load(deferred + row * stride, live & (defers != 0), 0) == 0)


def nucleus(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """The fewest of one row's largest logits that have `top_p` of its mass."""
    logits = logits.sort(descending=True).values
    mass = (logits.double() / temperature).softmax(0).cumsum(0)
    return logits[: int((mass < top_p).sum()) + 1]


@custom_op("tokenjet::find_cutoffs")
def find_cutoffs(
    logits: Tensor, rows: Tensor, settings: Tensor, deferred: Tensor | None, with_top_p: bool
) -> Tensor:
    """A float32 cutoff for each entry; -inf if it has no filter, or is skipped.

    `settings[rows[i]]` is temperature, min_p, top_k (0 is off) and top_p, in float32. The filters
    apply in that order, each to what the last one left. Ties with the last token kept are kept.
    `sample_tokens` applies top_p by itself, in less time than it takes to find its cutoff.
    """
    cutoffs = logits.new_full((len(rows),), -math.inf, dtype=torch.float32)
    for i, row in live_entries(rows, deferred):
        temperature, min_p, top_k, top_p = settings[row].tolist()
        top_p = top_p if with_top_p else 1
        if temperature > 0 and (min_p > 0 or top_k > 0 or top_p < 1):
            kept = logits[i].float()
            if min_p > 0:
                kept = kept[~(kept < kept.max() + temperature * math.log(min_p))]
            if top_k > 0:
                kept = kept[~(kept < kept.topk(min(int(top_k), len(kept))).values[-1])]
            cutoffs[i] = (nucleus(kept, temperature, top_p) if top_p < 1 else kept).min()
    return cutoffs


@find_cutoffs.register_fake
def _(
    logits: Tensor, rows: Tensor, settings: Tensor, deferred: Tensor | None, with_top_p: bool
) -> Tensor:
    return logits.new_empty(rows.shape, dtype=torch.float32)


# The first pass keeps the two largest logits of each of BLOCK lanes in registers. All above the
# largest third are among those, which is the best several hundred as a rule. A search that ends up
# there reads no memory again.
@jit()
def _keep_best(row: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    # Each thread has 8 neighbours, so that it can add them up in few registers.
    column = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    first = tl.full(column.shape, float("-inf"), tl.float32)
    second, third = first, tl.full((BLOCK // 8,), float("-inf"), tl.float32)
    for start in range(0, vocab, BLOCK):
        x = tl.load(row + start + column, column < vocab - start, float("-inf")).to(tl.float32)
        first, x = tl.maximum(first, x), tl.minimum(first, x)
        second, x = tl.maximum(second, x), tl.minimum(second, x)
        third = tl.maximum(third, tl.max(x, 1))
    return first, second, tl.max(third)


@jit()
def _tally(x: tl.tensor, bounds: tl.tensor, top: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    weight = 1.0
    if sharpness is not None:
        weight = exp2((x - top) * sharpness)
    a, b, c = bounds
    over_a, over_b = tl.where(x >= a, weight, 0.0), tl.where(x >= b, weight, 0.0)
    return tl.sum(over_a, 1), tl.sum(over_b, 1), tl.sum(tl.where(x >= c, weight, 0.0), 1)


@jit()
def _weigh(
    row: tl.tensor, vocab: tl.tensor, first: tl.tensor, second: tl.tensor, kept_only: tl.tensor,
    bounds: tl.tensor, top: tl.tensor, sharpness: tl.tensor,
) -> tl.tensor:
    """The mass of the logits at or above three bounds; or, without sharpness, their count."""
    if kept_only:
        a, b, c = _tally(first, bounds, top, sharpness)
        more_a, more_b, more_c = _tally(second, bounds, top, sharpness)
        a, b, c = a + more_a, b + more_b, c + more_c
    else:
        column = tl.arange(0, first.shape[0])[:, None] * 8 + tl.arange(0, 8)[None, :]
        a = tl.zeros((first.shape[0],), tl.float32)
        b, c = a, a
        for start in range(0, vocab, first.shape[0] * 8):
            x = tl.load(row + start + column, column < vocab - start, float("-inf")).to(tl.float32)
            new_a, new_b, new_c = _tally(x, bounds, top, sharpness)
            a, b, c = a + new_a, b + new_b, c + new_c
    return tl.sum(a), tl.sum(b), tl.sum(c)


@jit()
def _search(
    row: tl.tensor, vocab: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor,
    low: tl.tensor, top: tl.tensor, sharpness: tl.tensor, target: tl.tensor,
    RESOLUTION: tl.constexpr,
) -> tl.tensor:
    """Raise `low` while the weight at or above it reaches `target`, until one value is left."""
    kept, _, _ = _weigh(row, vocab, first, second, True, (third, third, third), top, sharpness)
    low = tl.where(kept >= target, tl.maximum(low, third), low)
    high = top + tl.maximum(tl.abs(top), 1.0) * 0.001
    passes = 0
    while (high - low > tl.maximum(tl.abs(low), 1e-3) * RESOLUTION) & (passes < 80):
        step = high * 0.25 - low * 0.25
        a, b, c = low + step, low + 2 * step, high - step
        over = _weigh(row, vocab, first, second, a > third, (a, b, c), top, sharpness)
        enough_a, enough_b, enough_c = over[0] >= target, over[1] >= target, over[2] >= target
        low = tl.where(enough_c, c, tl.where(enough_b, b, tl.where(enough_a, a, low)))
        high = tl.where(enough_c, high, tl.where(enough_b, c, tl.where(enough_a, b, a)))
        passes += 1
    return tl.minimum(low, top)


@jit("deferred", "defers", "stride")
def _find_cutoffs(
    logits: tl.tensor, rows: tl.tensor, settings: tl.tensor, deferred: tl.tensor, defers: int,
    cutoffs: tl.tensor, vocab: int, stride: int, TOP_P: tl.constexpr, RESOLUTION: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    state_row = tl.load(rows + tl.program_id(0))
    live = is_live(state_row, deferred, defers, stride)
    at = settings + tl.maximum(state_row, 0) * stride
    temperature, min_p = tl.load(at), tl.load(at + 1)
    top_k, top_p = tl.load(at + 2), tl.load(at + 3, TOP_P, 1.0)
    wait_for_inputs(PDL)
    low = float("-inf")
    if live & (temperature > 0) & ((min_p > 0) | (top_k > 0) | (top_p < 1)):
        row = logits + tl.program_id(0).to(tl.int64) * vocab
        first, second, third = _keep_best(row, vocab, BLOCK)
        top = tl.maximum(tl.max(first), -3e38)
        low = top + temperature * tl.minimum(log(tl.maximum(min_p, 1e-37)), 0.0)
        if top_k > 0:
            low = _search(row, vocab, first, second, third, low, top, None, top_k, RESOLUTION)
        if TOP_P and top_p < 1:
            sharpness = 1.4426950408889634 / tl.maximum(temperature, 1e-30)
            mass = _weigh(row, vocab, first, second, low > third, (low, low, low), top, sharpness)
            target = mass[0] * top_p
            low = _search(row, vocab, first, second, third, low, top, sharpness, target, RESOLUTION)
    tl.store(cutoffs + tl.program_id(0), low)


@find_cutoffs.register_kernel("cuda")
def find_cutoffs_triton(
    logits: Tensor, rows: Tensor, settings: Tensor, deferred: Tensor | None, with_top_p: bool
) -> Tensor:
    cutoffs, vocab = logits.new_empty(rows.shape, dtype=torch.float32), logits.shape[1]
    # The search ends on a span narrower than the gap between two logits.
    resolution = max(torch.finfo(logits.dtype).eps / 2, torch.finfo(torch.float32).eps)
    launch(
        _find_cutoffs, (len(rows),), logits, rows, settings, *deferral(rows, deferred), cutoffs,
        vocab, settings.stride(0), TOP_P=with_top_p, RESOLUTION=resolution,
        BLOCK=min(max(power_of_two(vocab), 8), 8192), num_warps=16,
    )
    return cutoffs
