"""A step with drafts: propose, sample every position with its own noise, and keep what agrees."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tokenjet.core.speculative import SpeculativeConfig
from tokenjet.core.step import Ints, StepPlan, TokenMasks
from tokenjet.drafters.base import Drafter, Drafts, StepView, Tokens
from tokenjet.kernels.delta.verify import delta_commit, update_width
from tokenjet.kernels.drafts import accept_drafts
from tokenjet.kernels.launch import cdiv
from tokenjet.layers.delta import DeltaNet
from tokenjet.layers.linear import Linear
from tokenjet.layers.norm import Norm
from tokenjet.layers.paged import LayerState, PagedBatch
from tokenjet.model.decoder import Decoder
from tokenjet.quant.format import Activation
from tokenjet.runner.graphs import GraphKey
from tokenjet.runner.setup import Setup
from tokenjet.runner.state import StepOutput, Upload, Verified
from tokenjet.runner.step import PlainStep
from tokenjet.sampling.transfer import to_device

logger = logging.getLogger("tokenjet")

_MOST_TOKENS = 512  # a longer step is bound by arithmetic, where a draft costs what it saves


class Speculator:
    def __init__(
        self, drafter: Drafter, config: SpeculativeConfig, model: Decoder, setup: Setup
    ) -> None:
        self.drafter, self._rates = drafter, None
        most = config.num_speculative_tokens
        self.lengths = tuple(sorted({max(most // 2, 1), most}))
        self._recurrent = [x.mixer for x in model.layers if isinstance(x.mixer, DeltaNet)]
        self._update_width = max(
            (update_width(x.key_heads, x.heads, x.head_size) for x in self._recurrent), default=0
        )
        self.most_tokens = min(setup.max_tokens, _MOST_TOKENS // (2 if self._recurrent else 1))
        logits = model.spec.vocab_size * (setup.dtype.itemsize + 4)  # with a copy in float32
        updates = 4 * len(self._recurrent) * self._update_width
        self.step_bytes = self.most_tokens * (logits + updates)  # beyond what a plain step takes
        on_gpu = setup.device.type == "cuda"
        self._proposed = torch.zeros(self.most_tokens, dtype=torch.int32, pin_memory=on_gpu)
        self._arrived = torch.cuda.Event(external=True) if on_gpu else None  # a graph records it
        if config.synthetic_acceptance_rates is not None:
            self._rates = torch.tensor(config.synthetic_acceptance_rates, device=setup.device)
            logger.warning(
                'THE ANSWERS WILL BE MEANINGLESS: rejection_sample_method="synthetic" accepts '
                "drafts whatever the model says. It is only for benchmarks."
            )

    def begin(
        self, view: StepView, key: GraphKey, sent: Upload[Tensor], lengths: Tensor
    ) -> PlainStep:
        return (_DraftStep if key.drafts else _FollowedStep)(view, key, sent, lengths, self)

    def announce(self, token_ids: Tensor) -> None:
        """Send a step's drafts to the host, which can then make masks while the target runs."""
        self._proposed[: token_ids.numel()].copy_(token_ids.flatten(), non_blocking=True)
        if self._arrived is not None:
            self._arrived.record()

    def wait_for_drafts(self, plan: StepPlan) -> Ints:
        if self._arrived is not None:
            self._arrived.synchronize()
        shape = len(plan.rows), 1 + plan.num_drafts
        return self._proposed.numpy()[: shape[0] * shape[1]].reshape(shape)[:, 1:]

    def new_updates(self, tokens: Tensor) -> Tensor | None:
        """Room for what each of these tokens would do to the recurrent layers' states."""
        shape = len(self._recurrent), tokens.numel(), self._update_width
        return tokens.new_empty(shape, dtype=torch.float32) if self._recurrent else None

    def accept(
        self, view: StepView, step: StepOutput, rows: Tensor, deferred: Tensor | None
    ) -> None:
        assert step.verified is not None
        token_ids, verified, updates = step.verified
        sampled, lengths = step.tokens.view_as(token_ids), step.lengths.view_as(token_ids)
        state = view.row_lengths, view.sampler.last_tokens
        accept_drafts(sampled, token_ids, lengths, rows, deferred, *state, self._rates)
        if updates is not None:
            x = self._recurrent[0]
            sizes = x.state_lines, x.key_heads, x.heads, x.head_size, x.conv.shape[1]
            where = next((c.pool, c.tables) for c in view.caches if isinstance(c, LayerState))
            delta_commit(updates, *where, rows, deferred, verified, view.row_lengths, *sizes)

    def verify_deferred(
        self, view: StepView, plan: StepPlan, step: StepOutput, masks: TokenMasks | None
    ) -> None:
        """Sample and accept the rows that the graph has left out."""
        sampler = view.sampler
        if (adjustments := sampler.defer(plan, masks)) is not None:
            assert step.verified is not None
            rows = adjustments.rows.view(len(plan.rows), -1)
            tokens, lengths = (x[: rows.numel()].view_as(rows) for x in (step.tokens, step.lengths))
            if masks is not None:  # a draft without a mask behind it counts as none
                lengths[:, 1:].masked_fill_(rows[:, 1:] < 0, 0)
            rows = rows.where(lengths > 0, -1)
            turns: Iterable[Tensor] = (rows.flatten(),)
            if sampler.penalizes(plan) and self._rates is None:  # forced drafts need every cell
                turns = _by_column(rows, step.verified.token_ids[: len(rows)], tokens)
            sampler.sample_adjusted(adjustments, step.logits, step.lengths, step.tokens, turns)
        if (deferred := sampler.defers(plan)).any():  # with chunks that stop short of their end
            rows = to_device(np.where(deferred, plan.rows, -1), step.tokens.device)
            self.accept(view, step, rows, None)

    def warm_up(self, view: StepView, step: StepOutput) -> None:
        """Launch `verify_deferred`'s own forms of kernels, on no row."""
        self.accept(view, step, step.tokens.new_full((1,), -1), None)


def _by_column(rows: Tensor, token_ids: Tensor, sampled: Tensor) -> Iterator[Tensor]:
    """The rows of one column at a time, as far as drafts stand: each token moves the penalties."""
    stands = rows[:, 0] >= 0
    for column in range(rows.shape[1]):
        if column:
            stands &= token_ids[:, column] == sampled[:, column - 1]
        turn = torch.full_like(rows, -1)
        turn[:, column] = rows[:, column].where(stands, -1)
        yield turn.flatten()


@dataclass(frozen=True, slots=True)
class _Tap(Norm):
    """Stands in for the norm that opens a layer, and copies the residual that it has summed."""

    norm: Norm
    copy: Tensor

    def __call__(self, residual: Tensor, delta: Tensor | None, into: Linear | None) -> Activation:
        normed = self.norm(residual, delta, into)
        self.copy.copy_(residual)
        return normed


@dataclass
class _FollowedStep(PlainStep):
    """It has no drafts, but the drafter sees what it runs."""

    speculator: Speculator

    def __post_init__(self) -> None:
        super().__post_init__()
        self._drafter, count = self.speculator.drafter, self.key.tokens
        self.reads_hidden = self._drafter.reads_hidden and self.key.prompts
        # Each list starts on a 16-byte boundary, or kernels would be compiled twice.
        self._listed = self.lengths.new_empty((3, cdiv(count, 4) * 4))[:, :count]
        self._token_ids, self._token_rows, self._token_lengths = self._listed
        self._taps: Tensor | None = None

    def trunk(self, model: Decoder, residual: Tensor, batch: PagedBatch) -> Tensor:
        if wanted := self._drafter.taps:
            self._taps = residual.new_empty((len(residual), len(wanted) * model.spec.hidden_size))
            layers = list(model.layers)
            for tap, copy in zip(wanted, self._taps.chunk(len(wanted), 1), strict=True):
                layer = layers[tap := min(tap, len(layers) - 1)]  # the warm-up's model is abridged
                norm = layer.mixer_norm
                layers[tap] = replace(layer, mixer_norm=_Tap(norm.weight, norm.eps, norm, copy))
            model = replace(model, layers=tuple(layers))
        return model.trunk(residual, batch)

    def follow(self, batch: PagedBatch, hidden: Tensor) -> None:
        tokens = Tokens(self._token_ids, self._token_rows, batch.positions)
        self._drafter.follow(self.view, tokens, hidden if self._taps is None else self._taps)


class _DraftStep(_FollowedStep):
    """Its decodes come first, each with the same number of columns, and then its chunks.

    All have logits by column. Those of a chunk's last token are in its first.
    """

    def prepare(self, embeddings: Tensor) -> tuple[Tensor, PagedBatch]:
        sent, columns = self.sent, 1 + self.key.drafts

        def by_column(tokens: Tensor) -> Tensor:
            return tokens[: len(sent.rows) * columns].view(-1, columns)

        drafts = Drafts(by_column(sent.token_ids), sent.rows, self.lengths, sent.counts)
        self._drafter.propose(self.view, drafts)
        found, batch = super().prepare(embeddings)
        self.speculator.announce(by_column(self._token_ids))
        rows, lengths = by_column(self._token_rows), by_column(self._token_lengths)
        self.live, self._logit_lengths = self._token_rows, self._token_lengths
        if self.key.prompts:
            self.live = self._token_rows.index_select(0, sent.lasts).where(sent.live >= 0, -1)
            self._logit_lengths = self._token_lengths.index_select(0, sent.lasts) * (self.live >= 0)
            lengths = lengths * (sent.counts[:, None] > 0)
        updates = self.speculator.new_updates(lengths)
        self._verified = Verified(by_column(self._token_ids), lengths, updates)
        work = [
            replace(each, rows=rows.flatten(), decode_lengths=lengths.flatten(), columns=columns)
            for each in batch.work
        ]
        return found, replace(batch, work=work, updates=updates)

    def sample(self, logits: Tensor) -> StepOutput:
        sampler = self.view.sampler
        tokens = sampler.sample(logits, self.live, self._logit_lengths)
        output = StepOutput(logits, tokens, self._logit_lengths, verified=self._verified)
        self.speculator.accept(self.view, output, self.sent.rows, sampler.deferred)
        return output
