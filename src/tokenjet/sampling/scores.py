"""Log-probabilities of chosen tokens and of the likeliest ones."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenjet.core.step import Scores
from tokenjet.ops.invariance import is_invariant
from tokenjet.sampling.transfer import to_host

# Rows of float32 logits held at once. It bounds the memory that a step needs.
CHUNK_ROWS = 64


class PendingScores(NamedTuple):
    """`Scores` on their way to the host."""

    token_ids: Tensor
    logprobs: Tensor
    ranks: Tensor

    def arrived(self) -> Scores:
        return Scores(*(tensor.numpy().copy() for tensor in self))


def score(
    logits: Tensor, tokens: Tensor, alternatives: int, normalize: bool = True
) -> list[PendingScores]:
    """Score `tokens [n]` under `logits [n, vocab]`, in pieces that `send` joins."""
    pieces = []
    for rows, chosen in zip(logits.split(CHUNK_ROWS), tokens.split(CHUNK_ROWS), strict=True):
        logprobs = _normalize(rows) if normalize else rows.float()
        ids = chosen[:, None].long().clamp(min=0)  # NON_FINITE
        ranks = (logprobs > logprobs.gather(1, ids)).sum(1, dtype=torch.int32) + 1
        if alternatives:
            ids = torch.cat((ids, _likeliest(logprobs, alternatives)), dim=1)
        pieces.append(PendingScores(ids.int(), logprobs.gather(1, ids), ranks))
    return pieces


def _normalize(logits: Tensor) -> Tensor:
    vocab = logits.shape[1]
    if vocab % 8 and is_invariant():  # PyTorch sums a row in an order that follows its alignment
        logits = F.pad(logits, (0, -vocab % 8), value=-math.inf)
    return logits.log_softmax(1, dtype=torch.float32)[:, :vocab]


def _likeliest(logprobs: Tensor, count: int) -> Tensor:
    if is_invariant():  # how topk orders ties depends on the count, which is the batch's largest
        return logprobs.argsort(dim=1, descending=True, stable=True)[:, :count]
    return logprobs.topk(min(count, logprobs.shape[1])).indices


def send(pieces: list[PendingScores]) -> PendingScores:
    return PendingScores(*(to_host(torch.cat(parts)) for parts in zip(*pieces, strict=True)))
