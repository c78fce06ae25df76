"""What EAGLE-3 and MTP share: one layer that drafts from the target's own hidden states.

Its input at position p joins the features of p to the token at p + 1. Features come from the
target where that has run, and beyond that are the head's own output.
"""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from tokenjet.checkpoint import Loader
from tokenjet.core.step import StepPlan
from tokenjet.drafters.base import Drafter, Drafts, Placed, Sizes, StepView, Tokens
from tokenjet.kernels.heads import shift_features


class Head(Drafter):
    embeddings: Tensor | None = None  # None: it shares the target's
    token_ids: Tensor | None = None  # of its logits. None: all of the target's

    def __init__(self, loader: Loader, sizes: Sizes) -> None:
        # Each row's last features, at their position modulo the columns: a step's last token may
        # turn out to be any of its columns. They wait here for the token that follows them.
        self._recent = loader.empty(sizes.rows, sizes.columns, loader.spec.hidden_size).zero_()
        self._has_recent = torch.zeros(sizes.rows, dtype=torch.int32, device=loader.device)

    @abstractmethod
    def read(self, states: Tensor) -> Tensor:
        """The features of the states that `follow` gets."""

    @abstractmethod
    def mix(self, pairs: Placed, features: Tensor) -> tuple[Tensor, Tensor]:
        """Run the layer up to its mixer's output. Returns the residual, and that."""

    @abstractmethod
    def finish(
        self, view: StepView, pairs: Placed, residual: Tensor, mixed: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The next features, and the logits."""

    def prepare(self, view: StepView, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._has_recent[admission.row].zero_()

    def propose(self, view: StepView, drafts: Drafts) -> None:
        for column in range(drafts.token_ids.shape[1] - 1):
            tokens, nexts = drafts.take(view, column)
            if not column:
                features, _ = self._shift(view, tokens, None)
            pairs = self._place(view, tokens)
            features, logits = self.finish(view, pairs, *self.mix(pairs, features))
            view.sampler.guess(logits, tokens.rows, nexts, self.token_ids)

    def follow(self, view: StepView, tokens: Tokens, states: Tensor) -> None:
        """One layer's keys and values depend only on its input, so nothing attends here."""
        # Behind a cached prefix, the last pair stays as the request that cached it left it.
        before, ids = self._shift(view, tokens, self.read(states))
        found, batch = self._place(view, tokens._replace(ids=ids))
        idle = [replace(work, decode_lengths=None) for work in batch.work]
        self.mix(Placed(found, replace(batch, work=idle)), before)

    def _shift(
        self, view: StepView, tokens: Tokens, features: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return shift_features(*tokens, features, self._recent, self._has_recent, view.row_lengths)

    def _place(self, view: StepView, tokens: Tokens) -> Placed:
        where = tokens.ids[:, None], tokens.rows, tokens.positions, -1
        if self.embeddings is not None:
            return view.place(*where, self.embeddings)
        found, batch = view.place(*where, view.target.embeddings)
        embedded = view.target.embed(found)  # some targets put more inputs beside the residual
        return Placed(embedded[:, : self._recent.shape[2]].contiguous(), batch)
