"""The key that a step's launches depend on, and the keys that get a CUDA graph."""

import bisect
from enum import IntEnum
from typing import NamedTuple

from tokenjet.core.step import DraftLimits
from tokenjet.runner.setup import Setup

# Past this many tokens, a step of a model this wide is long enough to hide its launches.
_GRAPH_TOKENS, _WIDE = 2048, 4096
_LONE_PROMPT_TOKENS = 1024  # past this, a prompt hardly notices the kernels that decodes need
_FEW_SEQUENCES = 64  # the head takes as long for these as for one
_FEW_DRAFTED = 16  # the same, where each has logits for three drafts too


class Decodes(IntEnum):
    """How attention divides the one-token sequences. Each form can run those before it."""

    NONE = 0
    WHOLE = 1
    SPLIT = 2
    SHARED = 3  # split, and a common prefix is read once


class GraphKey(NamedTuple):
    """All that a step's launches depend on. Everything else travels in its upload."""

    tokens: int
    sequences: int
    prompts: bool
    decodes: Decodes
    drafts: int = 0  # a decode has a place for each of these too, and every sequence has logits
    adapters: bool = False

    def covers(self, step: "GraphKey") -> bool:
        return self.drafts == step.drafts and all(map(int.__ge__, self, step))


def _ladder(largest: int, *rungs: range) -> list[int]:
    return [size for rung in rungs for size in rung if size < largest] + [largest]


def _prompt_sizes(largest: int) -> list[int]:
    return _ladder(
        largest,
        range(16, 64, 16),
        range(64, 256, 32),
        range(256, 448, 64),
        range(512, 1024, 64),
        range(1024, 2048, 128),
        range(2048, 4096, 256),
        range(4096, largest, 512),
    )


def most_graph_tokens(width: int) -> int:
    """A narrow model needs more tokens to hide launches, in no more memory than a wide one."""
    return _GRAPH_TOKENS * min(max(_WIDE // width, 1), 4)


def graph_keys(setup: Setup, width: int, drafts: DraftLimits | None = None) -> list[GraphKey]:
    """The steps to capture for a model of this hidden size, in order."""
    keys, most = set(draft_keys(setup, drafts)), setup.max_seqs
    # cuBLAS is slower at 448 rows than at 512, so no size lies between 384 and 512.
    small = range(1, 3), range(4, 16, 4), range(16, 64, 8)
    large = range(64, 256, 16), range(256, 384, 32), range(384, most, 128)
    for size in _ladder(most, *small, *large):
        keys.add(GraphKey(size, size, False, Decodes.SPLIT))
        if not 1 < size < 16:  # a few sequences are split unless all are very short
            keys.add(GraphKey(size, size, False, Decodes.WHOLE))
    for size in _ladder(most, range(8, 32, 8), range(32, 128, 32), range(128, most, 128)):
        keys.add(GraphKey(size, size, False, Decodes.SHARED))
    for tokens in _prompt_sizes(min(setup.max_tokens, most_graph_tokens(width))):
        for sequences in (_FEW_SEQUENCES, most):
            keys.add(GraphKey(tokens, min(sequences, most, tokens), True, Decodes.SHARED))
        if tokens <= _LONE_PROMPT_TOKENS:
            keys.add(GraphKey(tokens, 1, True, Decodes.NONE))
    return sorted(keys)


def draft_keys(setup: Setup, limits: DraftLimits | None) -> list[GraphKey]:
    """The steps with drafts to capture."""
    if limits is None:
        return []
    keys, few = [], (range(1, 3), range(4, 9, 4), range(16, 32, 8), range(32, 64, 16))
    for drafts in limits.lengths:
        most = min(setup.max_seqs, limits.most_tokens // (1 + drafts))
        for size in _ladder(most, *few, range(64, 128, 32), range(128, most, 64)) if most else ():
            keys.append(GraphKey(size * (1 + drafts), size, False, Decodes.SPLIT, drafts))
    most, drafts = limits.most_mixed_sequences, limits.lengths[-1]
    for sequences in sorted({min(_FEW_DRAFTED, most), most}):
        for tokens in _prompt_sizes(limits.most_mixed_tokens):
            if 1 < sequences <= tokens // (1 + drafts):
                keys.append(GraphKey(tokens, sequences, True, Decodes.SPLIT, drafts))
    return keys


def pad(step: GraphKey, keys: list[GraphKey]) -> GraphKey:
    """The smallest of `keys` that can run `step`, or else `step` itself."""
    larger = keys[bisect.bisect_left(keys, step) :]
    return next((key for key in larger if key.covers(step)), step)
