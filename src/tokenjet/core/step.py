"""What the scheduler and the runner tell each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tokenjet.core.params import SamplingParams

Ints = NDArray[np.int32]

# In place of a token.
NON_FINITE = -1  # the logits held NaN, or overflowed
NO_TOKEN = -2  # no draft stood before it
REJECTED = -3  # a draft did, but fell


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that share a block table."""

    kind: str = "full"  # a file of scheduler/cache/
    window: int = 0  # in tokens, for "sliding"
    # Narrow pages lie several to a block, which then holds span · block_size tokens. The runner's
    # tables list pages, and block b is those from b · span on.
    span: int = 1
    state_blocks: int = 0  # that a request's state takes, for "recurrent"


@dataclass(frozen=True, slots=True)
class StepCosts:
    """How long steps take, with the time to read a byte as the unit."""

    sizes: tuple[int, ...]  # numbers of decoding sequences
    steps: dict[int, tuple[float, ...]]  # by number of drafts, for each size, without context
    context_token: float
    drafted_context_token: float  # more, for each draft
    # Before drafts start again, for a drafter that rests without them: once, and for each token.
    catch_up: float = 0
    missed_token: float = 0
    # Masks keep the host from working ahead. Its time then: for a step, and for each mask.
    mask_wait: float = 0
    draft_mask: float = 0
    overlaps: bool = False  # the device runs the step meanwhile


@dataclass(frozen=True, slots=True)
class DraftLimits:
    lengths: tuple[int, ...]  # the numbers of drafts that a step may have, rising
    most_tokens: int  # in such a step, if every entry has that many
    # A step with prompts has the longest drafts or none, and with them at most these sizes.
    most_mixed_sequences: int
    most_mixed_tokens: int
    costs: StepCosts
    probe_share: float = 0.01  # of the time: for longer drafts than pay, to notice when they do


@dataclass(frozen=True, slots=True)
class Limits:
    """The sizes that the runner settled on, once it had measured its memory."""

    max_model_len: int
    max_num_seqs: int  # rows are 0 to max_num_seqs - 1
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int  # one pool, for all groups; ids are 0 to num_blocks - 1
    cache_groups: tuple[CacheGroup, ...]
    vocab_size: int
    drafts: DraftLimits | None = None
    adapter_slots: int = 0
    adapter_pieces: int = 0  # the steps beside which an adapter is copied to its slot
    ridge_tokens: int = 0  # above 0: so many cost a step little more than reading the weights
    short_context: int = 0  # above 0: a longer sequence has other KV for all of its tokens


class Admission(Struct, frozen=True, gc=False):
    """A request takes over a row of the runner's state: when new, and again after preemption."""

    row: int
    token_ids: Ints  # the prompt, then whatever was generated before a preemption
    num_prompt_tokens: int
    params: SamplingParams
    seed: int  # 0 to 2**64 - 1
    end_token_ids: tuple[int, ...]  # banned until params.min_tokens are generated
    prompt_logprobs: int | None  # alternatives to report for each prompt token; None: no scoring
    masked: bool = False  # its steps may come with `TokenMasks`
    adapter: int = 0  # the id of its LoRA adapter, and the slot that is to hold it
    adapter_slot: int = -1


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One step. Entry i runs counts[i] tokens of row rows[i]. It is one of two kinds.

    A chunk has a start below the number of tokens that its row was admitted with. It runs those
    from starts[i] on, which sets the row's length on the device.

    A decode runs the token that its row sampled last, and counts[i] - 1 drafts, from the length
    that the device holds. That length grows by the number of tokens returned. The host may not
    have seen the last step's, so starts[i] is an upper bound, exact unless drafts are in flight.
    Blocks are reserved up to starts[i] + counts[i], which stays within max_tokens.

    Entries of one token come first, and then decodes with drafts, both by the longest context:
    attention starts them in this order, so that short ones fill the end of its last wave. An entry
    may read blocks that another one writes, so a layer caches the whole step before it attends.
    """

    rows: Ints
    starts: Ints
    counts: Ints
    samples: NDArray[np.bool_]  # the entry reaches the end of its sequence, and returns tokens
    admissions: tuple[Admission, ...]
    # [n, 4]: group, row, index in the row's table (position // block_size), page id.
    # A cell appears at most once. Cells behind a window are never read, so need no clearing.
    block_writes: Ints
    # By entry: those of one token that have the same blocks for their first `shared_tokens`, in
    # every group of full attention. That is a multiple of block_size, and less than their starts.
    shares: NDArray[np.bool_] | None = None
    shared_tokens: int = 0
    num_drafts: int = 0  # the most that a decode has
    num_chunks: int = 0  # with drafts: the entries at the end that run several tokens of a prompt
    # For recurrent layers. [n, 2]: blocks to copy before the step, each with its target.
    block_copies: Ints | None = None
    # [n, 3]: a row that runs several tokens, a length that it reaches on the way, and the index in
    # its table of the blocks that are to keep its state at that length.
    snapshots: Ints | None = None
    adapter_fill: Ints | None = None  # a slot, and the adapter of which it gets the next piece

    @property
    def spans(self) -> Ints:
        """The places that each entry takes in the batch. With drafts, all but chunks are alike."""
        if not self.num_drafts:
            return self.counts
        spans = self.counts.copy()
        spans[: len(spans) - self.num_chunks] = 1 + self.num_drafts
        return spans


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """The tokens that constrained entries may sample. A draft stands only if a mask follows it."""

    cells: Ints  # [n]: entry · (1 + num_drafts) + the drafts before that position
    bits: Ints  # [n, ceil(vocab_size / 32)]; bit t % 32 of word t // 32 allows token t


@dataclass(frozen=True, slots=True)
class Scores:
    """Log-probabilities of the raw logits at n positions.

    Column 0 is the token that was sampled or given. The rest are the likeliest tokens, best first,
    and may be more than a request asked for.
    """

    token_ids: Ints  # [n, 1 + k]
    logprobs: NDArray[np.float32]  # [n, 1 + k]
    ranks: Ints  # [n]: of column 0, where 1 is the likeliest


@dataclass(frozen=True, slots=True)
class StepResult:
    """What a step sampled. The arrays are the caller's to keep."""

    # [entries, width]. An entry that samples has one token, then one for each draft that stood,
    # then REJECTED and NO_TOKEN. The host drops what follows an end token. Other entries are
    # meaningless.
    token_ids: Ints
    scores: Scores | None = None  # for each cell of token_ids, if any row set params.logprobs
    # By entry, for rows admitted with prompt_logprobs: the prompt's tokens from position
    # starts[i] + 1 on, up to counts[i] of them.
    prompt_scores: dict[int, Scores] = field(default_factory=dict)
    pooled: NDArray[np.float32] | None = None  # [entries, hidden_size], if the model embeds
