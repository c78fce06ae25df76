"""A step with drafts: propose, sample every position with its own noise, and keep what agrees."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace

import torch
from torch import Tensor

from tokenjet.core.speculative import SpeculativeConfig
from tokenjet.core.step import DraftLimits, StepCosts, StepPlan, TokenMasks
from tokenjet.drafters.base import Drafter, Drafts, StepView, Tokens
from tokenjet.kernels.delta.verify import delta_commit, update_width
from tokenjet.kernels.drafts import accept_drafts
from tokenjet.layers.delta import DeltaNet
from tokenjet.layers.linear import Linear
from tokenjet.layers.moe import Experts, MoE
from tokenjet.layers.norm import Norm
from tokenjet.layers.paged import LayerState, PagedBatch
from tokenjet.model.decoder import Decoder
from tokenjet.quant.format import Activation, WeightFormat
from tokenjet.runner.adapters import Adapters
from tokenjet.runner.longrope import ShortRows
from tokenjet.runner.memory import CacheLayout
from tokenjet.runner.setup import Setup
from tokenjet.runner.state import StepOutput, Upload, rows_by_token

logger = logging.getLogger("tokenjet")

_MOST_TOKENS = 512  # a longer step is bound by arithmetic, where a draft costs what it saves


@dataclass(frozen=True, slots=True)
class _Tap(Norm):
    """Stands in for the norm that opens a layer, and copies the residual that it has summed."""

    norm: Norm
    copy: Tensor

    def __call__(self, residual: Tensor, delta: Tensor | None, into: Linear | None) -> Activation:
        normed = self.norm(residual, delta, into)
        self.copy.copy_(residual)
        return normed


class Speculator:
    def __init__(
        self, drafter: Drafter, config: SpeculativeConfig, model: Decoder, setup: Setup
    ) -> None:
        self.drafter, self._setup, self._rates = drafter, setup, None
        most = config.num_speculative_tokens
        self._lengths = tuple(sorted({max(most // 2, 1), most}))
        self._recurrent = [x.mixer for x in model.layers if isinstance(x.mixer, DeltaNet)]
        self._update_width = max(
            (update_width(x.key_heads, x.heads, x.head_size) for x in self._recurrent), default=0
        )
        self._most_tokens = min(setup.max_tokens, _MOST_TOKENS // (2 if self._recurrent else 1))
        logits = 2 * model.spec.vocab_size * setup.dtype.itemsize  # with a copy
        updates = 4 * len(self._recurrent) * self._update_width
        self.step_bytes = self._most_tokens * (logits + updates)  # beyond what a plain step takes
        if config.synthetic_acceptance_rates is not None:
            self._rates = torch.tensor(config.synthetic_acceptance_rates, device=setup.device)
            logger.warning(
                'THE ANSWERS WILL BE MEANINGLESS: rejection_sample_method="synthetic" accepts '
                "drafts whatever the model says. It is only for benchmarks."
            )

    def limits(self, model: Decoder, layout: CacheLayout) -> DraftLimits:
        setup, on_gpu = self._setup, self._setup.device.type == "cuda"
        dense_bytes, expert_bytes, share = _weigh((model.layers, model.lm_head))
        own_dense, own_experts, own_share = _weigh(self.drafter.weights(model))
        layer_bytes = 32 << 20 if on_gpu else 4 << 20  # what could be read while a layer launches
        drafter_layers = len(self.drafter.mixers) + 1 if self.drafter.mixers else 0
        full = sum(1 / group.span for group in layout.groups if group.kind == "full")
        costs = StepCosts(
            dense_bytes=dense_bytes,
            expert_bytes=expert_bytes,
            expert_share=share,
            launch_bytes=len(model.layers) * layer_bytes,
            drafter_bytes=own_dense + int(own_experts * own_share) + drafter_layers * layer_bytes,
            kv_bytes_per_token=math.ceil(layout.block_bytes * full / setup.block_size),
            # Narrow weights are read sooner, and most are widened before they are multiplied.
            ridge_tokens=(100 if model.spec.quantization else 200) if on_gpu else 8,
            state_bytes=layout.state_blocks * layout.block_bytes,
        )
        return DraftLimits(self._lengths, self._most_tokens, costs)

    def tap(self, model: Decoder, residual: Tensor) -> tuple[Decoder, Tensor | None]:
        """A model whose trunk also fills this tensor with the residuals that the drafter reads."""
        if not (wanted := self.drafter.taps):
            return model, None
        taps = residual.new_empty((len(residual), len(wanted) * model.spec.hidden_size))
        layers = list(model.layers)
        for tap, copy in zip(wanted, taps.chunk(len(wanted), 1), strict=True):
            layer = layers[tap := min(tap, len(layers) - 1)]  # the warm-up's model is abridged
            norm = layer.mixer_norm
            layers[tap] = replace(layer, mixer_norm=_Tap(norm.weight, norm.eps, norm, copy))
        return replace(model, layers=tuple(layers)), taps

    def follow(
        self, view: StepView, sent: Upload[Tensor], batch: PagedBatch, states: Tensor | None
    ) -> None:
        """Show the drafter a step without drafts, before its tokens are sampled."""
        rows = rows_by_token(sent)
        ids = sent.token_ids.where(sent.token_ids >= 0, view.sampler.last_tokens[rows])
        self._follow(view, ids, rows, batch, states)

    def verify(
        self,
        view: StepView,
        sent: Upload[Tensor],
        ends: Tensor,
        columns: int,
        adapters: Adapters | None,
        short_rows: ShortRows | None,
    ) -> StepOutput:
        """Each sequence has room for tokens up to the length in `ends`."""
        model = view.target if adapters is None else adapters.models.by_token
        sampler, rows, counts = view.sampler, sent.rows, sent.offsets.diff()
        token_ids = rows.new_full((len(rows), columns), -1)
        token_ids[:, 0] = sampler.last_tokens[rows].where(counts > 0, -1)
        drafts = Drafts(token_ids, rows, ends - counts, counts)
        self.drafter.propose(view, drafts)
        found, batch, by_token, lengths = view.place(
            token_ids, rows, drafts.starts, 0, model.embeddings
        )
        residual, repeated = model.embed(found), rows[:, None].expand(-1, columns).flatten()
        if adapters is not None:
            adapters.add_embeddings(residual, token_ids.flatten(), sampler.last_tokens)
        if self._recurrent:
            shape = len(self._recurrent), len(residual), self._update_width
            batch = replace(batch, updates=residual.new_empty(shape, dtype=torch.float32))
        tapped, taps = self.tap(model, residual)
        seen = short_rows.shift(batch, repeated) if short_rows else batch
        hidden = model.finish(residual, tapped.trunk(residual, seen), batch.slots)
        self._follow(view, token_ids.flatten(), repeated, batch, hidden if taps is None else taps)
        logits = model.head(hidden)
        tokens = sampler.sample(logits, by_token, lengths)
        verified = StepOutput(logits, tokens, lengths, token_ids=token_ids, updates=batch.updates)
        self._accept(view, verified, rows, sampler.deferred)
        return verified

    def verify_deferred(
        self, view: StepView, plan: StepPlan, step: StepOutput, masks: TokenMasks | None
    ) -> None:
        """Sample the deferred rows a column at a time, as each token changes the penalties."""
        sampler, count, token_ids = view.sampler, len(plan.rows), step.token_ids
        if (adjustments := sampler.defer(plan, masks)) is None:
            return
        assert token_ids is not None
        by_token = step.logits, step.tokens, step.lengths
        logits, tokens, lengths = (x.unflatten(0, token_ids.shape)[:count] for x in by_token)
        rows = adjustments.rows
        for column in range(plan.counts[sampler.defers(plan)].max()):
            if column:
                draft = token_ids[:count, column]
                rows = rows.where((draft == tokens[:, column - 1]) & (draft >= 0), -1)
            # Copies, each on a 16-byte boundary, or kernels would be compiled twice.
            own = [torch.cat([x[:, column]]) for x in (logits, lengths, tokens)]
            sampler.sample_adjusted(adjustments._replace(rows=rows), *own)
            tokens[:, column] = own[-1]
        self._accept(view, step, adjustments.rows, None)

    def warm_up(self, view: StepView, step: StepOutput) -> None:
        """Launch `verify_deferred`'s own forms of kernels, on no row."""
        self._accept(view, step, step.tokens.new_full((1,), -1), None)

    def _accept(
        self, view: StepView, step: StepOutput, rows: Tensor, deferred: Tensor | None
    ) -> None:
        assert step.token_ids is not None
        sampled, lengths = step.tokens.view_as(step.token_ids), step.lengths.view_as(step.token_ids)
        state = view.row_lengths, view.sampler.last_tokens
        accept_drafts(sampled, step.token_ids, lengths, rows, deferred, *state, self._rates)
        if step.updates is not None:
            x = self._recurrent[0]
            sizes = x.state_lines, x.key_heads, x.heads, x.head_size, x.conv.shape[1]
            where = next((c.pool, c.tables) for c in view.caches if isinstance(c, LayerState))
            delta_commit(step.updates, *where, rows, deferred, lengths, view.row_lengths, *sizes)

    def _follow(
        self, view: StepView, ids: Tensor, rows: Tensor, batch: PagedBatch, states: Tensor | None
    ) -> None:
        live = batch.group_slots[0] >= 0
        ids, rows = ids.where(live, -1), rows.where(live, self._setup.max_seqs)
        self.drafter.follow(view, Tokens(ids, rows, batch, states))


def _parts(whole: object) -> Iterator[object]:
    yield whole
    if is_dataclass(whole):
        whole = [getattr(whole, field.name) for field in fields(whole)]
    for part in whole if isinstance(whole, (list, tuple)) else ():
        yield from _parts(part)


def _weigh(layers: object) -> tuple[int, int, float]:
    """The bytes that every token reads, those of experts, and the share of these that it reads."""
    parts = list(_parts(layers))
    experts = _weight_bytes([part for part in parts if isinstance(part, Experts)])
    shares = [part.spec.per_token / part.spec.count for part in parts if isinstance(part, MoE)]
    return _weight_bytes(layers) - experts, experts, max(shares, default=0.0)


def _weight_bytes(whole: object) -> int:
    return sum(part.values.nbytes for part in _parts(whole) if isinstance(part, WeightFormat))
