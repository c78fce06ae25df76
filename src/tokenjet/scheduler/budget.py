"""The arithmetic of a step's token budget: what chunks cost, and how many drafts fit."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenjet.core.step import Limits
from tokenjet.scheduler.cache.pool import Indices

# While others decode, a chunk that starts this deep in its prompt costs twice its tokens of the
# budget, for its attention. So it keeps them waiting about as long as a first chunk does.
DOUBLE_COST_POSITION = 16384
# Attention's tiles for so many tokens fill an H100 once for each 16 heads. Deep in a prompt they
# all take as long, so a part of such a wave costs as much as a whole one.
WAVE_TOKENS = 1024


def spend(budget: int, starts: Indices, unread: Indices) -> tuple[Indices, int, int]:
    """Gives each row the rest of its prompt, or else one token, in order.

    Returns their counts, how many rows get any, and the budget left, which is negative if short.
    """
    counts, reading = np.maximum(unread, 1), unread > 0
    if not (chunks := np.count_nonzero(reading)):
        return counts, min(len(counts), budget), budget - len(counts)
    prices = 1 + starts * reading * ((chunks < len(counts)) / DOUBLE_COST_POSITION)
    costs = np.ceil(counts * prices)
    if (left := budget - int(costs.sum())) < 0:
        affordable = np.ceil((budget - costs.cumsum() + costs) / prices)
        counts = np.minimum(counts, affordable.astype(np.intp))
        cut = int(np.count_nonzero(counts > 0)) - 1
        if WAVE_TOKENS <= counts[cut] < unread[cut] and counts[cut] <= starts[cut]:
            tokens = int(counts[: cut + 1].sum())
            waves = min(round(tokens / WAVE_TOKENS), budget // WAVE_TOKENS)
            counts[cut] = min(counts[cut] + waves * WAVE_TOKENS - tokens, unread[cut])
    return counts, int(np.count_nonzero(counts > 0)), left


def spend_on_prompt(budget: int, start: int, unread: int, decoding: bool) -> tuple[int, int]:
    """The same for a request that joins: its count, and the budget left."""
    price = 1 + start * decoding / DOUBLE_COST_POSITION
    count = min(unread, math.ceil(budget / price))
    return count, max(budget - math.ceil(count * price), 0)


def fit_drafts(limits: Limits, wanted: int, counts: Indices, decodes: NDArray[np.bool_]) -> int:
    """The `num_drafts` of a step whose decodes have been given these counts."""
    decoding = counts[decodes]
    if not np.count_nonzero(decoding > 1):
        return 0
    if len(decoding) == len(counts):
        return min(wanted, limits.max_num_batched_tokens // len(counts) - 1)
    if (drafts := limits.drafts) is None or wanted != drafts.lengths[-1]:
        return 0
    tokens = np.maximum(counts, 1 + wanted).sum()
    fits = len(counts) <= drafts.most_mixed_sequences and tokens <= drafts.most_mixed_tokens
    return wanted if fits else 0
