"""What a drafter does, and what it sees of a step. All of it is on the device, inside a graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from tokenjet.core.spec import ModelSpec
from tokenjet.core.step import StepPlan
from tokenjet.kernels.drafts import place_tokens, take_column
from tokenjet.layers.mixer import Mixer
from tokenjet.layers.paged import AttentionWork, LayerCache, LayerState, PagedBatch
from tokenjet.model.decoder import Decoder
from tokenjet.sampling.sampler import Sampler

M = TypeVar("M", bound=Mixer)


class Sizes(NamedTuple):
    rows: int
    max_len: int
    max_tokens: int  # in a step
    block_size: int
    columns: int  # a token and the most drafts


class Placed(NamedTuple):
    """Tokens that are ready for a model."""

    found: Tensor  # their embeddings
    batch: PagedBatch


@dataclass(frozen=True, slots=True)
class StepView:
    target: Decoder  # without adapters
    caches: list[LayerCache | LayerState]  # the target's layers, and then the drafter's
    tables: Tensor
    row_lengths: Tensor  # with all of this step's tokens
    block_size: int
    sampler: Sampler
    work: Sequence[AttentionWork]

    def place(
        self, token_ids: Tensor, rows: Tensor, starts: Tensor, shift: int, embeddings: Tensor
    ) -> Placed:
        """`token_ids [sequences, columns]`, as `place_tokens` takes them."""
        found, positions, slots, rows, lengths = place_tokens(
            token_ids, rows, starts, shift, self.tables, embeddings, self.block_size
        )
        work = [
            replace(each, rows=rows, decode_lengths=lengths, tiles=None, columns=token_ids.shape[1])
            for each in self.work
        ]
        group_slots = slots[:, : len(rows)].unbind()
        return Placed(found, PagedBatch(work, self.caches, positions, group_slots))


class Tokens(NamedTuple):
    """Padding has the id -1 and the row -1."""

    ids: Tensor
    rows: Tensor
    positions: Tensor


class Drafts(NamedTuple):
    """By sequence: its last token, and room for its drafts. Those are `counts` in all.

    They begin as -1, which stands for the token that the row has sampled last. So a guess is in
    place once it is sampled, and need only be written down if another follows.
    """

    token_ids: Tensor  # [sequences, columns]
    rows: Tensor
    ends: Tensor  # its length with all columns
    counts: Tensor

    def take(self, view: StepView, column: int) -> tuple[Tokens, Tensor]:
        """The tokens of a column that a draft is to follow, and the positions of those drafts."""
        *tokens, nexts = take_column(*self, view.sampler.last_tokens, column)
        return Tokens(*tokens), nexts


class Drafter(ABC):
    """Every step calls `follow`, and one with drafts begins with `propose`.

    Neither may wait for the host, or index a tensor by a value that a kernel wrote: while kernels
    are only being compiled, those are garbage. A drafter with weights samples with the noise that
    the target will use, so that they agree more.
    """

    mixers: tuple[Mixer, ...] = ()  # its layers that need pages, each made by `beside`
    taps: tuple[int, ...] = ()  # the target's layers whose incoming residuals it reads
    reads_hidden = False
    rests = False  # its weights run only for drafts, so they must catch up when those start

    def weights(self, target: Decoder) -> object:
        """The layers that it runs for each draft."""
        return ()

    def warm_up(self, view: StepView, sizes: Sequence[int]) -> None:  # noqa: B027
        """Launch what only `prepare` does, for these numbers of tokens."""

    @abstractmethod
    def prepare(self, view: StepView, plan: StepPlan) -> None:
        """Before a step's upload, and in no graph. A cached prefix will not be followed."""

    @abstractmethod
    def propose(self, view: StepView, drafts: Drafts) -> None: ...

    @abstractmethod
    def follow(self, view: StepView, tokens: Tokens, states: Tensor) -> None:
        """The target has run these. `states` are the residuals at `taps`, or its hidden states."""


def beside(mixer: M, target: ModelSpec) -> M:
    """A drafter's layer has pages in the target's blocks, so it sees no further back than those."""
    layer: Any = mixer
    if 0 not in target.windows:
        reach = max(max(target.windows) - 1, 1)
        layer = replace(layer, window=min(layer.window or reach, reach))
    return cast(M, replace(layer, index=len(target.layers) + layer.index))
