"""Sample tokens by Gumbel-max: add noise to the logits and take the largest.

The noise is a hash of (seed, position, token id), so a seed holds in any batch, on any device.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.kernels.approx import log
from tokenjet.kernels.launch import (
    card,
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.kernels.sampling.cutoff import deferral, is_live, live_entries, nucleus
from tokenjet.kernels.sampling.nucleus import bracket, in_nucleus, weigh_blocks
from tokenjet.ops import custom_op


def _scramble(h: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finalizer."""
    mixed = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> 13)) * np.uint32(0xC2B2AE35)
    return (mixed ^ (mixed >> 16)).astype(np.uint32, copy=False)


def _noise(seed: Tensor, position: int, token_ids: NDArray[np.uint32]) -> Tensor:
    low, high = seed.cpu().numpy().view(np.uint32)[:, None]
    key = _scramble(_scramble(low + np.uint32(0x9E3779B9)) + np.uint32(position))
    second_key = _scramble(_scramble(key) ^ high)
    bits = _scramble(_scramble(token_ids + key) ^ second_key)
    uniform = (torch.from_numpy((bits >> 1).astype(np.float32)) + 0.5) * 2.0**-31
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))


@custom_op("tokenjet::sample_tokens", mutates_args=("tokens", "last_tokens", "seen"))
def sample_tokens(
    logits: Tensor, cutoffs: Tensor, rows: Tensor, positions: Tensor, tokens: Tensor,
    settings: Tensor, seeds: Tensor, deferred: Tensor | None, last_tokens: Tensor,
    seen: Tensor | None, token_ids: Tensor | None = None,
) -> None:
    """Write a token for each entry, from the top_p of those at or above its cutoff; 0 if deferred.

    `settings` (as `find_cutoffs` takes them), `seeds` (two int32 each) and `last_tokens` are by
    row. Temperature 0 takes the first of the largest. The token also goes to `last_tokens`, and is
    counted in `seen`. Logits for only some of the vocabulary come with their `token_ids`.
    An entry with NaN, +inf or nothing but -inf gives -1, and 0 in `last_tokens`: the next step,
    which looks that token up, is already enqueued.
    """
    ids = np.arange(logits.shape[1]) if token_ids is None else token_ids.cpu().numpy()
    tokens[: len(rows)].masked_fill_(rows >= 0, 0)
    for i, row in live_entries(rows, deferred):
        x, cutoff = logits[i].float().cpu(), float(cutoffs[i])
        temperature, _, _, top_p = settings[row].tolist()
        if temperature > 0:
            if top_p < 1:
                cutoff = float(nucleus(x[~(x < cutoff)], temperature, top_p).min())
            noise = _noise(seeds[row], int(positions[i]), ids.astype(np.uint32))
            x = (x + temperature * noise).masked_fill(x < cutoff, -math.inf)
        best = int(x.numpy().argmax())  # NaN counts as the largest
        tokens[i] = token = int(ids[best]) if math.isfinite(x[best]) else -1
        last_tokens[row] = token = max(token, 0)
        if seen is not None:
            seen[row, token] = seen[row, token].clamp(max=32000) + 2


@jit()
def _fold(h: tl.tensor) -> tl.tensor:
    return h ^ (h >> 16)


@jit()
def _stir(h: tl.tensor) -> tl.tensor:
    h *= 0x85EBCA6B
    return (h ^ (h >> 13)) * 0xC2B2AE35


@jit()
def _scramble_triton(h: tl.tensor) -> tl.tensor:
    return _fold(_stir(_fold(h)))


@jit()
def _load_seed(at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(at, live, 0).to(tl.uint32), tl.load(at + 1, live, 0).to(tl.uint32)


@jit()
def _winner(scores: tl.tensor, tokens: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, vocab - 1))


@jit()
def _ids(token_ids: tl.tensor, token: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    if token_ids is not None:
        token = tl.load(token_ids + token, token < vocab, 0)
    return token


@jit()
def _perturb(
    x: tl.tensor, token: tl.tensor, temperature: tl.tensor, seed: tl.tensor, position: tl.tensor
) -> tl.tensor:
    key = _scramble_triton(_scramble_triton(seed[0] + 0x9E3779B9) + position.to(tl.uint32))
    second_key = _scramble_triton(_scramble_triton(key) ^ seed[1])
    # Two scrambles. The fold that ends one undoes that which begins the next, but for the key's.
    bits = _fold(_stir(_stir(_fold(token.to(tl.uint32) + key)) ^ _fold(second_key)))
    u = tl.minimum((bits >> 1).to(tl.float32) * 2.0**-31 + 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u). The winners have the smallest u, where 1 - u would lose their digits.
    wait = tl.where(u < 0.01, u * (1.0 + u * (0.5 + u * (1 / 3))), -log(1.0 - u))
    return x - temperature * log(wait)


@jit("deferred", "defers", "stride")
def _sample_blocks(
    logits: tl.tensor, cutoffs: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    settings: tl.tensor, seeds: tl.tensor, deferred: tl.tensor, defers: int, token_ids: tl.tensor,
    scores: tl.tensor, winners: tl.tensor, vocab: int, stride: int, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    i, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    let_next_start(PDL)
    row = tl.load(rows + i)
    live = is_live(row, deferred, defers, stride)
    temperature = tl.load(settings + row * stride, row >= 0, 0.0)
    seed = _load_seed(seeds + row * stride, row >= 0)
    wait_for_inputs(PDL)
    if live:
        # Volatile, or ptxas would start these two only once the logits have come.
        position = tl.load(positions + i, volatile=True)
        cutoff = tl.load(cutoffs + i, volatile=True)
        x = tl.load(logits + i.to(tl.int64) * vocab + token, token < vocab, float("-inf"))
        x = x.to(tl.float32)
        x = tl.where(x == x, x, float("inf"))  # so that NaN wins
        if temperature > 0:
            x = tl.where(x < cutoff, float("-inf"), x)
            x = _perturb(x, _ids(token_ids, token, vocab), temperature, seed, position)
        best, winner = _winner(x, token, vocab)
        at = i * tl.num_programs(1) + tl.program_id(1)
        tl.store(scores + at, best)
        tl.store(winners + at, winner)


# The best of all tokens is also the best of the nucleus, if it is in it. That holds with a
# chance of top_p. Otherwise no smaller logit is in it either, and the blocks whose winners are
# ruled out draw again, as their turn comes.
@jit("deferred", "defers", "stride")
def _pick_block(
    scores: tl.tensor, winners: tl.tensor, logits: tl.tensor, cutoffs: tl.tensor, rows: tl.tensor,
    positions: tl.tensor, tokens: tl.tensor, settings: tl.tensor, seeds: tl.tensor,
    deferred: tl.tensor, defers: int, last_tokens: tl.tensor, seen: tl.tensor, token_ids: tl.tensor,
    probes: tl.tensor, masses: tl.tensor, blocks: int, vocab: int, stride: int,
    BLOCKS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    i, block, four = tl.program_id(0), tl.arange(0, BLOCKS), tl.arange(0, 4)
    row = tl.load(rows + i)
    live = is_live(row, deferred, defers, stride)
    temperature = tl.load(settings + row * stride, live, 0.0)
    top_p = tl.load(settings + row * stride + 3, live, 1.0)
    seed, real = _load_seed(seeds + row * stride, live), block < blocks
    wait_for_inputs(PDL)
    position = tl.load(positions + i)
    score = tl.load(scores + i * blocks + block, live & real, float("-inf"))
    winner = tl.load(winners + i * blocks + block, live & real, vocab - 1)
    probes, masses = probes + i * 4, masses + (i * blocks + block) * 4
    probe = tl.load(probes + four)
    above = tl.load(masses[:, None] + four[None, :], real[:, None], 0.0)
    best, token = _winner(score, winner, vocab)
    finite = tl.abs(best) < float("inf")

    if finite & (temperature > 0) & (top_p < 1):
        logits += i.to(tl.int64) * vocab
        ruled_out, safe, allowed = bracket(probe, above, top_p)
        doubtful = ruled_out > float("-inf")
        while doubtful:
            logit = tl.load(logits + token).to(tl.float32)
            doubtful = logit < safe
            if doubtful & (logit > ruled_out):
                ruled_out, unit, totals = logit, tl.load(probes + 1), tl.load(masses, real, 0.0)
                doubtful = ~in_nucleus(
                    logit, logits, vocab, unit, totals, allowed, temperature, BLOCK
                )
            if doubtful:
                peers = token // BLOCK * BLOCK + tl.arange(0, BLOCK)
                x = tl.load(logits + peers, peers < vocab, float("-inf")).to(tl.float32)
                noisy = _perturb(x, _ids(token_ids, peers, vocab), temperature, seed, position)
                best, peer = _winner(tl.where(x > ruled_out, noisy, float("-inf")), peers, vocab)
                again = block == token // BLOCK
                score, winner = tl.where(again, best, score), tl.where(again, peer, winner)
                best, token = _winner(score, winner, vocab)

    token = tl.where(finite, _ids(token_ids, token, vocab), -1)
    tl.store(tokens + i, tl.where(live, token, 0), row >= 0)
    tl.store(last_tokens + row * stride, tl.maximum(token, 0), live)
    if seen is not None:
        at = seen + row.to(tl.int64) * vocab + tl.maximum(token, 0)
        tl.store(at, (tl.minimum(tl.load(at, live, 0).to(tl.int32), 32000) + 2).to(tl.int16), live)


@sample_tokens.register_kernel("cuda")
def sample_tokens_triton(
    logits: Tensor, cutoffs: Tensor, rows: Tensor, positions: Tensor, tokens: Tensor,
    settings: Tensor, seeds: Tensor, deferred: Tensor | None, last_tokens: Tensor,
    seen: Tensor | None, token_ids: Tensor | None = None,
) -> None:
    (count, vocab), stride = logits.shape, last_tokens.stride(0)
    block = min(max(power_of_two(vocab), 2), 4096)
    blocks, state = cdiv(vocab, block), (settings, seeds, *deferral(rows, deferred))
    scores, winners = cutoffs.new_empty((count, blocks)), rows.new_empty((count, blocks))
    launch(
        _sample_blocks, (count, blocks), logits, cutoffs, rows, positions, *state, token_ids,
        scores, winners, vocab, stride, BLOCK=block, num_warps=8,
    )
    weights = cutoffs.new_empty((count, 4)), cutoffs.new_empty((count, blocks, 4))
    sizes = dict(BLOCKS=power_of_two(blocks), BLOCK=block)
    programs = min(blocks, max(8 * card(logits).multiprocessors // max(count, 1), 1))  # one wave
    launch(
        weigh_blocks, (count, programs), scores, winners, logits, cutoffs, rows, settings,
        *state[2:], *weights, blocks, vocab, stride, **sizes, num_warps=4,
    )
    launch(
        _pick_block, (count,), scores, winners, logits, cutoffs, rows, positions, tokens, *state,
        last_tokens, seen, token_ids, *weights, blocks, vocab, stride, **sizes, num_warps=16,
        maxnreg=64,  # so that it fits beside the kernel ahead
    )
