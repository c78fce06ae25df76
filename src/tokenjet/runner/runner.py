"""Run one step on a device, from its plan to the copy that brings its tokens back."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from tokenjet.core.errors import EngineError
from tokenjet.core.step import Admission, Ints, Limits, StepPlan, StepResult, TokenMasks
from tokenjet.drafters.base import StepView
from tokenjet.graphs import Graph, GraphPool
from tokenjet.kernels.delta.state import copy_blocks
from tokenjet.kernels.host_copy import host_copy
from tokenjet.layers.paged import AttentionWork, LayerState
from tokenjet.model.decoder import Decoder
from tokenjet.ops.invariance import invariance
from tokenjet.runner.adapters import Adapters
from tokenjet.runner.draft_costs import draft_limits
from tokenjet.runner.drafts import Speculator
from tokenjet.runner.graphs import GraphKey, pad
from tokenjet.runner.longrope import ShortRows
from tokenjet.runner.memory import CacheLayout
from tokenjet.runner.pooling import Pooler
from tokenjet.runner.ring import ring
from tokenjet.runner.setup import Setup
from tokenjet.runner.state import DeviceState, StepOutput, rows_by_token
from tokenjet.runner.step import PlainStep
from tokenjet.runner.training import TrainerHooks
from tokenjet.sampling.scores import PendingScores, score, send
from tokenjet.sampling.transfer import to_device

if TYPE_CHECKING:  # a single rank does not pay for importing this
    from tokenjet.parallel.all_reduce import AllReduce

SCORED_ROWS = 256  # prompt positions whose logits are held at once


@dataclass(frozen=True, slots=True)
class PendingStep:
    tokens: Ints  # [entries, columns], in a buffer that the third step from this one takes again
    scores: PendingScores | None
    prompt_scores: dict[int, PendingScores]
    done: torch.Event | None
    pooled: Tensor | None = None

    def wait(self) -> StepResult:
        """Block until the step has run."""
        if self.done is not None:
            self.done.synchronize()
        return StepResult(
            self.tokens.copy(),
            None if self.scores is None else self.scores.arrived(),
            {entry: scores.arrived() for entry, scores in self.prompt_scores.items()},
            pooled=None if self.pooled is None else self.pooled.numpy().copy(),
        )


class ModelRunner:
    """Call `forward`, then `sample`, for each step. Neither waits for a GPU.

    `start_runner` makes one and sizes its cache, which has one block until then. With `reduce` it
    is one rank, and every rank's runner must get the same calls.
    """

    limits: Limits
    trainer: TrainerHooks

    def __init__(
        self,
        model: Decoder,
        setup: Setup,
        reduce: AllReduce | None,
        speculator: Speculator | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.model, self.setup, self.reduce, self.speculator = model, setup, reduce, speculator
        self.adapters = adapters
        self.layout = CacheLayout.of(model, setup)
        if speculator is not None:
            self.layout = self.layout.with_drafter(speculator.drafter.mixers)
        self.drafts = draft_limits(speculator, model, self.layout) if speculator else None
        self.state = DeviceState(self.layout, model.spec.vocab_size)
        self.caches = self.layout.allocate(1, self.state.tables)
        short_context = model.spec.short_context(setup.max_len)
        self._short_rows = ShortRows(short_context, setup) if short_context else None
        pooling = model.spec.pooling
        self._pooler = Pooler(pooling, setup, model.spec.hidden_size) if pooling else None
        self._pool: GraphPool | None = None
        self._graphs: dict[GraphKey, Graph[StepOutput]] = {}
        self._keys: list[GraphKey] = []
        self._windows: AbstractContextManager[None] = nullcontext()
        self._scoring: dict[int, Admission] = {}  # by row: those with prompt_logprobs
        self._scored_until = np.zeros(setup.max_seqs, np.int32)  # the last prompt position, or 0
        self._forwarded: tuple[StepPlan, StepOutput, dict[int, PendingScores]] | None = None
        self._downloads = ring(
            max(setup.max_seqs, self.drafts.most_tokens if self.drafts else 0), setup.device
        )
        self._on_device, self._closed = setup.on_device(), False
        self._invariance = invariance if setup.invariant else nullcontext

    def forward(self, plan: StepPlan) -> None:
        """Enqueue a step: one upload, and one graph if any is large enough."""
        scored = self._scored_entries(plan)
        if self._closed:
            raise EngineError("The engine is closed. Start a new one.")
        # Made afresh: a Ctrl-C in the exit of an inference_mode that is kept would leave it on.
        with torch.inference_mode(), self._on_device, self._invariance():
            if plan.block_copies is not None:
                self.copy_blocks(plan.block_copies)
            if self.speculator is not None:
                self.speculator.drafter.prepare(self.view(), plan)
            if self._short_rows is not None:
                self._short_rows.admit(plan.admissions)
            division = self.state.divide(plan)
            key = division.key
            if self.adapters is not None:
                key = key._replace(adapters=self.adapters.admit(plan))
            key = key if scored or key in self._graphs else pad(key, self._keys)
            if self.adapters is not None and key.adapters:
                self.adapters.upload(plan, key)
            self.state.upload(plan, division, key)
            if self.adapters is not None and plan.adapter_fill is not None:
                self.adapters.fill_piece(*plan.adapter_fill.tolist())
            if not scored and (graph := self._graphs.get(key)):
                graph.replay()
                output = graph.output
            else:
                output = self.run(key, keep_hidden=bool(scored))
            scores = {entry: self._score_prompt(plan, entry, output.hidden) for entry in scored}
        self._forwarded = plan, output, scores

    def wait_for_drafts(self) -> Ints:
        """Those of the step that was forwarded, by decode; -1 for none. It awaits the drafter."""
        assert self._forwarded and self.speculator, "it follows forward(), of a plan with drafts"
        return self.speculator.wait_for_drafts(self._forwarded[0])

    def sample(self, masks: TokenMasks | None) -> PendingStep:
        """Sample the rows that the step left out, and start to copy all tokens to the host."""
        assert self._forwarded is not None, "sample() follows forward()"
        (plan, output, prompt_scores), self._forwarded = self._forwarded, None
        sampler, slot = self.state.sampler, next(self._downloads)
        with torch.inference_mode(), self._on_device, self._invariance():
            if self.speculator and plan.num_drafts:
                self.speculator.verify_deferred(self.view(), plan, output, masks)
            else:
                sampler.sample_deferred(plan, output.logits, output.lengths, output.tokens, masks)
            pooled = self._pooler.pool(plan, output.hidden, output.tokens) if self._pooler else None
            scores = sampler.score(plan, output.logits, output.tokens)
            host_copy(slot.first(output.tokens.numel()), output.tokens)
            if slot.copied is not None:
                slot.copied.record()
        tokens = slot.array[: len(plan.rows) * (1 + plan.num_drafts)].reshape(len(plan.rows), -1)
        return PendingStep(tokens, scores, prompt_scores, slot.copied, pooled)

    def run(self, key: GraphKey, keep_hidden: bool = False) -> StepOutput:
        """Launch the step that was uploaded. A graph is a recording of this."""
        model, tail, state, adapters = self.model, self.model, self.state, None
        if key.adapters and (adapters := self.adapters):
            model = tail = adapters.models.by_token
            if key.prompts:  # what follows the trunk then takes a row for each sequence
                tail = adapters.models.by_sequence
        sent, lengths, work = state.begin(key)
        begin = self.speculator.begin if self.speculator else PlainStep
        step = begin(self.view(work), key, sent, lengths)
        found, batch = step.prepare(model.embeddings)
        residual = model.embed(found)
        if adapters is not None:
            adapters.add_embeddings(residual, sent.token_ids, state.sampler.last_tokens)
        seen = self._short_rows.shift(batch, rows_by_token(sent)) if self._short_rows else batch
        attended, hidden = step.trunk(model, residual, seen), None
        if keep_hidden or step.reads_hidden or (self._pooler and self._pooler.needs_all_tokens):
            hidden = model.finish(residual, attended, batch.slots)
            last = hidden.index_select(0, sent.lasts) if key.prompts else hidden.clone()
        elif key.prompts:
            last = tail.finish(residual, attended, step.live, sent.lasts)
        else:
            last = model.finish(residual, attended, batch.slots)
        step.follow(batch, last if hidden is None else hidden)
        if self._pooler and hidden is None:
            hidden = last.clone()
        return step.sample(tail.head(last))._replace(hidden=hidden)

    def view(self, work: Sequence[AttentionWork] = ()) -> StepView:
        paging = self.caches, self.state.tables, self.state.lengths, self.setup.block_size
        return StepView(self.model, *paging, self.state.sampler, work)

    def copy_blocks(self, pairs: Ints) -> None:
        """Take and restore snapshots of recurrent states. Few steps do, so it is in no graph."""
        pool = next(cache.pool for cache in self.caches if isinstance(cache, LayerState))
        copy_blocks(pool, to_device(pairs, pool.device))

    def reserve_windows(self, keys: list[GraphKey]) -> None:
        """Before the memory is measured: register the all-reduce windows that graphs will use."""
        if self.reduce is not None:
            self._windows = self.reduce.reserve(keys[-1].tokens)

    def capture(self, keys: list[GraphKey]) -> None:
        """Record a graph for each key, the largest first, so that the rest reuse its memory."""
        self._pool = GraphPool(self.setup.device)
        full = self.reduce is None or self.reduce.group.capturable  # else it steps around gloo
        self.state.upload_nothing()
        for key in reversed(keys):
            with self._windows:
                self._graphs[key] = self._pool.capture(partial(self.run, key), full=full)
        self._keys = keys

    def check(self) -> None:
        """Raises if a step that has ended gave up waiting for another rank."""
        if self.reduce is not None:
            self.reduce.check()

    def close(self) -> None:
        if self._closed:
            return
        self._closed, on_gpu = True, self.setup.device.type == "cuda"
        if on_gpu:
            torch.cuda.synchronize(self.setup.device)
        self._graphs.clear()
        if self._pool is not None:
            self._pool.close()
        if self.reduce is not None:
            self.reduce.close()
        if self.adapters is not None:
            self.adapters.close()
        del self.model, self.state, self.caches, self.trainer
        self.reduce = self.speculator = self.adapters = self._forwarded = None
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()

    def _scored_entries(self, plan: StepPlan) -> list[int]:
        """Those that run a part of a prompt whose logprobs are wanted."""
        for admission in plan.admissions:
            if admission.prompt_logprobs is not None:
                self._scoring[admission.row] = admission
                self._scored_until[admission.row] = admission.num_prompt_tokens - 1
            elif self._scoring.pop(admission.row, None):
                self._scored_until[admission.row] = 0
        if not self._scoring:
            return []
        return [*map(int, (plan.starts < self._scored_until.take(plan.rows)).nonzero()[0])]

    def _score_prompt(self, plan: StepPlan, entry: int, hidden: Tensor | None) -> PendingScores:
        assert hidden is not None
        admission, first = self._scoring[int(plan.rows[entry])], int(plan.starts[entry]) + 1
        prompt = admission.token_ids[: admission.num_prompt_tokens]
        targets = to_device(prompt[first : first + plan.counts[entry]], hidden.device)
        hidden = hidden[plan.spans[:entry].sum() :]
        model, pieces = self.model, []
        if self.adapters is not None and admission.adapter:
            model = self.adapters.scorer(admission.row)
        for start in range(0, len(targets), SCORED_ROWS):
            chunk = targets[start : start + SCORED_ROWS]
            logits = model.head(hidden[start : start + len(chunk)].clone())
            pieces += score(logits, chunk, admission.prompt_logprobs or 0)
        return send(pieces)
