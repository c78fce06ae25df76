"""Min-p, top-k and top-p, as one cutoff per row: the smallest logit that may be drawn."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tokenjet.kernels.launch import jit, launch, let_next_start, power_of_two, tl, wait_for_inputs
from tokenjet.ops import custom_op


@custom_op("tokenjet::find_cutoffs")
def find_cutoffs(logits: Tensor, rows: Tensor, settings: Tensor) -> Tensor:
    """A float32 cutoff for each row of contiguous `logits [n, vocab]`; -inf if it has no filter.

    `settings[rows[i]]` is temperature, min_p, top_k (0 is off) and top_p, in float32. The filters
    apply in that order, each to what the last one left. Ties with the last token kept are kept.
    """
    cutoffs = logits.new_full((len(rows),), -math.inf, dtype=torch.float32)
    for i, (temperature, min_p, top_k, top_p) in enumerate(settings[rows].tolist()):
        if temperature > 0 and (min_p > 0 or top_k > 0 or top_p < 1):
            kept = logits[i].float()
            if min_p > 0:
                kept = kept[~(kept < kept.max() + temperature * math.log(min_p))]
            if top_k > 0:
                kept = kept[~(kept < kept.topk(min(int(top_k), len(kept))).values[-1])]
            if top_p < 1:
                kept = kept.sort(descending=True).values
                mass = (kept.double() / temperature).softmax(0).cumsum(0)
                kept = kept[: int((mass < top_p).sum()) + 1]
            cutoffs[i] = kept.min()
    return cutoffs


@find_cutoffs.register_fake
def _(logits: Tensor, rows: Tensor, settings: Tensor) -> Tensor:
    return logits.new_empty(rows.shape, dtype=torch.float32)


@jit()
def _weigh(
    row: tl.tensor, vocab: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, top: tl.tensor,
    sharpness: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:
    """The mass of the logits at or above a, b and c; or, without sharpness, their count."""
    # Each thread adds up its own 8 neighbours first, which keeps the sums in few registers.
    column = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    over_a = tl.zeros((BLOCK // 8,), tl.float32)
    over_b, over_c = over_a, over_a
    for start in range(0, vocab, BLOCK):
        x = tl.load(row + start + column, column < vocab - start, float("-inf")).to(tl.float32)
        weight = 1.0
        if sharpness is not None:
            weight = tl.exp2((x - top) * sharpness)
        over_a += tl.sum(tl.where(x >= a, weight, 0.0), 1)
        over_b += tl.sum(tl.where(x >= b, weight, 0.0), 1)
        over_c += tl.sum(tl.where(x >= c, weight, 0.0), 1)
    return tl.sum(over_a), tl.sum(over_b), tl.sum(over_c)


@jit()
def _search(
    row: tl.tensor, vocab: tl.tensor, low: tl.tensor, top: tl.tensor, sharpness: tl.tensor,
    target: tl.tensor, RESOLUTION: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:
    """Raise `low` while the weight at or above it reaches `target`, until one value is left."""
    high = top + tl.maximum(tl.abs(top), 1.0) * 0.001
    passes = 0
    while (high - low > tl.maximum(tl.abs(low), 1e-3) * RESOLUTION) & (passes < 80):
        step = high * 0.25 - low * 0.25
        a, b, c = low + step, low + 2 * step, high - step
        over_a, over_b, over_c = _weigh(row, vocab, a, b, c, top, sharpness, BLOCK)
        enough_a, enough_b, enough_c = over_a >= target, over_b >= target, over_c >= target
        low = tl.where(enough_c, c, tl.where(enough_b, b, tl.where(enough_a, a, low)))
        high = tl.where(enough_c, high, tl.where(enough_b, c, tl.where(enough_a, b, a)))
        passes += 1
    return tl.minimum(low, top)


@jit("stride")
def _find_cutoffs(
    logits: tl.tensor, rows: tl.tensor, settings: tl.tensor, cutoffs: tl.tensor, vocab: int,
    stride: int, RESOLUTION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    at = settings + tl.load(rows + tl.program_id(0)) * stride
    temperature, min_p = tl.load(at), tl.load(at + 1)
    top_k, top_p = tl.load(at + 2), tl.load(at + 3)
    wait_for_inputs(PDL)
    low = float("-inf")
    if (temperature > 0) & ((min_p > 0) | (top_k > 0) | (top_p < 1)):
        row, column = logits + tl.program_id(0).to(tl.int64) * vocab, tl.arange(0, BLOCK)
        tops, lows = tl.full((BLOCK,), -3e38, tl.float32), tl.full((BLOCK,), 3e38, tl.float32)
        for start in range(0, vocab, BLOCK):
            x = tl.load(row + start + column, column < vocab - start, float("-inf")).to(tl.float32)
            tops, lows = tl.maximum(tops, x), tl.minimum(lows, tl.where(x > -3e38, x, 3e38))
        top = tl.max(tops)
        low = tl.maximum(tl.min(lows), top + temperature * tl.log(tl.maximum(min_p, 1e-37)))
        if top_k > 0:
            low = _search(row, vocab, low, top, None, top_k, RESOLUTION, BLOCK)
        if top_p < 1:
            sharpness = 1.4426950408889634 / tl.maximum(temperature, 1e-30)
            mass, _, _ = _weigh(row, vocab, low, low, low, top, sharpness, BLOCK)
            low = _search(row, vocab, low, top, sharpness, mass * top_p, RESOLUTION, BLOCK)
    tl.store(cutoffs + tl.program_id(0), low)


@find_cutoffs.register_kernel("cuda")
def find_cutoffs_triton(logits: Tensor, rows: Tensor, settings: Tensor) -> Tensor:
    cutoffs, vocab = logits.new_empty(rows.shape, dtype=torch.float32), logits.shape[1]
    # The search ends on a span narrower than the gap between two logits.
    resolution = max(torch.finfo(logits.dtype).eps / 2, torch.finfo(torch.float32).eps)
    launch(
        _find_cutoffs, (len(rows),), logits, rows, settings, cutoffs, vocab, settings.stride(0),
        RESOLUTION=resolution, BLOCK=min(max(power_of_two(vocab), 8), 8192), num_warps=16,
    )
    return cutoffs
