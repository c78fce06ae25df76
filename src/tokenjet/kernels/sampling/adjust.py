"""Apply a request's biases, penalties and mask to its logits, in one pass."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from tokenjet.kernels.launch import (
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.ops import custom_op


@custom_op("tokenjet::adjust_logits", mutates_args=("out",))
def adjust_logits(
    logits: Tensor, out: Tensor, rows: Tensor, lengths: Tensor, places: Tensor, masks: Tensor,
    biases: Tensor | None, penalties: Tensor, seen: Tensor | None,
) -> None:
    """Write each entry's adjusted logits to `out`. NaN and +inf become NaN, even under a mask.

    `places[i]` is the entry's row of `masks` or -1, and the start and end of its `biases`. Those
    are int32 `[m, 3]`, by ascending token: the token, the bits of a float32 to add, and the length
    below which it is banned. `penalties`, by row, are repetition, frequency and presence. `seen`
    is twice the times that a row generated a token, plus 1 if its prompt has it. Without `biases`
    and `seen` only masks apply, and `out` may be as narrow as `logits`.
    """
    for i, (row, (mask, start, end)) in enumerate(zip(rows.tolist(), places.tolist(), strict=True)):
        if row < 0:
            continue
        x = logits[i].to(torch.float32, copy=True)
        if biases is not None and seen is not None:
            tokens, amounts, until = biases[start:end].unbind(1)
            # Finite, so that a grammar which allows nothing but the end overrules min_tokens.
            x[tokens] += amounts.view(torch.float32).where(lengths[i] >= until, -1e30)
            repetition, frequency, presence = penalties[row].tolist()
            if (repetition, frequency, presence) != (1, 0, 0):
                x = torch.where(x > 0, x / repetition, x * repetition).where(seen[row] > 0, x)
                generated = seen[row] >> 1
                x = (x - generated * frequency - (generated > 0) * presence).clamp(-1e38, 1e38)
        if mask >= 0:
            bits = np.unpackbits(masks[mask].cpu().numpy().view(np.uint8), bitorder="little")
            x.masked_fill_(torch.from_numpy(bits[: len(x)] == 0).to(x.device), -math.inf)
        out[i] = x.where(logits[i] < math.inf, math.nan)


@jit()
def _add_biases(
    x: tl.tensor, token: tl.tensor, first: tl.tensor, biases: tl.tensor, start: tl.tensor,
    end: tl.tensor, length: tl.tensor,
) -> tl.tensor:
    """`x` holds the tokens from `first` on. Only the biases among them are visited."""
    before, within = 0, 0
    for at in range(start, end, 256):
        index = at + tl.arange(0, 256)
        biased = tl.load(biases + 3 * index, index < end, 2147483647)
        before += tl.sum((biased < first).to(tl.int32))
        within += tl.sum((biased < first + x.shape[0]).to(tl.int32))
    for at in range(start + before, start + within):
        amount = tl.load(biases + 3 * at + 1).to(tl.float32, bitcast=True)
        amount = tl.where(length < tl.load(biases + 3 * at + 2), -1e30, amount)
        x = tl.where(token == tl.load(biases + 3 * at), x + amount, x)
    return x


@jit("stride", "mask_stride")
def _adjust(
    logits: tl.tensor, out: tl.tensor, rows: tl.tensor, lengths: tl.tensor, places: tl.tensor,
    masks: tl.tensor, biases: tl.tensor, penalties: tl.tensor, seen: tl.tensor, vocab: int,
    stride: int, mask_stride: int, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:
    i, first = tl.program_id(0), tl.program_id(1) * BLOCK
    token = first + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)  # the kernel ahead may have made `rows`, which those behind read at once
    let_next_start(PDL)
    row, mask = tl.load(rows + i), tl.load(places + 3 * i)
    if row >= 0:
        raw = tl.load(logits + i.to(tl.int64) * vocab + token, token < vocab, 0.0).to(tl.float32)
        x = raw
        if seen is not None:
            start, end = tl.load(places + 3 * i + 1), tl.load(places + 3 * i + 2)
            x = _add_biases(x, token, first, biases, start, end, tl.load(lengths + i))
            at = penalties + row * stride
            repetition, frequency, presence = tl.load(at), tl.load(at + 1), tl.load(at + 2)
            if (repetition != 1) | (frequency != 0) | (presence != 0):
                marks = tl.load(seen + row.to(tl.int64) * vocab + token, token < vocab, 0)
                repeated = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
                x = tl.where(marks > 0, repeated, x)
                generated = (marks >> 1).to(tl.float32)
                x = x - generated * frequency - tl.where(generated > 0, presence, 0.0)
                x = tl.clamp(x, -1e38, 1e38)
        if mask >= 0:
            words = tl.load(masks + mask * mask_stride + (token >> 5), token < vocab, 0)
            x = tl.where(((words >> (token & 31)) & 1) != 0, x, float("-inf"))
        x = tl.where(raw < float("inf"), x, float("nan"))
        tl.store(out + i.to(tl.int64) * vocab + token, x.to(out.dtype.element_ty), token < vocab)


@adjust_logits.register_kernel("cuda")
def adjust_logits_triton(
    logits: Tensor, out: Tensor, rows: Tensor, lengths: Tensor, places: Tensor, masks: Tensor,
    biases: Tensor | None, penalties: Tensor, seen: Tensor | None,
) -> None:
    vocab = logits.shape[1]
    block = min(power_of_two(vocab), 4096)
    launch(
        _adjust, (len(rows), cdiv(vocab, block)), logits, out, rows, lengths, places, masks, biases,
        penalties, seen, vocab, penalties.stride(0), masks.stride(0), BLOCK=block, num_warps=8,
    )
