"""Whether a token is within top_p: it is if the larger logits have under top_p of the mass.

One SM takes 10 us to weigh a row. So all blocks of it are weighed at once, against three probes:
the logits of the winner of the draw, and of those likely to follow it if it is ruled out. The
first probe is the unit of mass. It won a draw, so no logit is far above it.
"""

from __future__ import annotations

from tokenjet.kernels.approx import exp2
from tokenjet.kernels.launch import jit, let_next_start, tl, wait_for_inputs
from tokenjet.kernels.sampling.cutoff import is_live


@jit()
def _mass(x: tl.tensor, unit: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return exp2((x - unit) * (1.4426950408889634 / tl.maximum(temperature, 1e-30)))


@jit()
def _better(score: tl.tensor, logit: tl.tensor, rival: tl.tensor, its: tl.tensor) -> tl.tensor:
    wins = (score > rival) | ((score == rival) & (logit < its))
    return tl.where(wins, score, rival), tl.where(wins, logit, its)


@jit()
def _best_above(bound: tl.tensor, score: tl.tensor, logit: tl.tensor) -> tl.tensor:
    return tl.reduce((tl.where(logit > bound, score, float("-inf")), logit), 0, _better)[1]


@jit()
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """As columns, so that their sums cross the warps together."""
    return tl.join(tl.join(a, c), tl.join(b, d)).reshape(a.shape[0], 4)


@jit("deferred", "defers", "blocks", "stride")
def weigh_blocks(
    scores: tl.tensor, winners: tl.tensor, logits: tl.tensor, cutoffs: tl.tensor, rows: tl.tensor,
    settings: tl.tensor, deferred: tl.tensor, defers: int, probes: tl.tensor, masses: tl.tensor,
    blocks: int, vocab: int, stride: int, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write `probes [n, 4]`, -inf and the three, and the `masses [n, blocks, 4]` above them."""
    i, peer, four = tl.program_id(0), tl.arange(0, BLOCKS), tl.arange(0, 4)
    let_next_start(PDL)
    row = tl.load(rows + i)
    live = is_live(row, deferred, defers, stride)
    temperature = tl.load(settings + row * stride, row >= 0, 0.0)
    top_p = tl.load(settings + row * stride + 3, row >= 0, 1.0)
    wait_for_inputs(PDL)
    if live & (temperature > 0) & (top_p < 1):
        logits += i.to(tl.int64) * vocab
        score = tl.load(scores + i * blocks + peer, peer < blocks, float("-inf"))
        winner = tl.load(winners + i * blocks + peer, peer < blocks, 0)
        token, cutoff = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.load(cutoffs + i)
        ahead = tl.load(logits + token, token < vocab, float("-inf"))
        logit = tl.load(logits + winner).to(tl.float32)
        a = _best_above(float("-inf"), score, logit)
        b = _best_above(a, score, logit)
        c = _best_above(b, score, logit)
        found = tl.where(four < 2, tl.where(four == 0, float("-inf"), a), tl.where(four == 2, b, c))
        tl.store(probes + i * 4 + four, found, tl.program_id(1) == 0)
        for block in range(tl.program_id(1), blocks, tl.num_programs(1)):
            x = ahead.to(tl.float32)
            token = (block + tl.num_programs(1)) * BLOCK + tl.arange(0, BLOCK)
            ahead = tl.load(logits + token, token < vocab, float("-inf"))
            mass = tl.where(x < cutoff, 0.0, _mass(x, a, temperature))
            above = _four(mass, mass * (x > a), mass * (x > b), mass * (x > c))
            tl.store(masses + (i * blocks + block) * 4 + four, tl.sum(above, 0))


@jit()
def _within(above: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    return (above == 0) | (above < allowed)


@jit()
def bracket(probes: tl.tensor, masses: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """The largest probe outside the nucleus, the smallest inside, and top_p of the row's mass."""
    above = tl.sum(masses, 0)
    allowed = top_p * tl.max(above)
    inside = _within(above, allowed)
    outer = tl.max(tl.where(inside, float("-inf"), probes))
    return outer, tl.min(tl.where(inside, probes, float("inf"))), allowed


@jit()
def in_nucleus(
    logit: tl.tensor, logits: tl.tensor, vocab: tl.tensor, unit: tl.tensor, totals: tl.tensor,
    allowed: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:
    """For a logit that the probes leave open. Blocks with less mass than it hold none larger."""
    block, heavy = tl.arange(0, totals.shape[0]), 2 * totals >= _mass(logit, unit, temperature)
    first = tl.min(tl.where(heavy, block, totals.shape[0])) * BLOCK
    end = tl.minimum(tl.max(tl.where(heavy, block + 1, 0)) * BLOCK, vocab)
    LANES: tl.constexpr = (BLOCK + 3) // 4
    column = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    above = tl.zeros((LANES,), tl.float32)
    ahead = tl.load(logits + first + column, column < end - first, float("-inf"))
    for start in range(first + 8 * LANES, end + 8 * LANES, 8 * LANES):
        x = ahead.to(tl.float32)
        ahead = tl.load(logits + start + column, column < end - start, float("-inf"))
        above += tl.sum(tl.where(x > logit, _mass(x, unit, temperature), 0.0), 1)
    return _within(tl.sum(above), allowed)
