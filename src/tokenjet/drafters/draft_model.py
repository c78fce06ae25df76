"""Drafts from a smaller model with the same tokenizer.

It runs only for drafts. Before a sequence gets some, it caches the tokens that it has missed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from tokenjet.checkpoint import Loader, build_decoder
from tokenjet.core.spec import ModelSpec
from tokenjet.core.step import Ints, StepPlan
from tokenjet.drafters.base import Drafts, Sizes, StepView, beside
from tokenjet.drafters.history import History
from tokenjet.kernels.attention.prefill import list_tiles, tile_tokens
from tokenjet.layers.attention import Attention
from tokenjet.layers.paged import AttentionWork, LayerCache
from tokenjet.model.decoder import Decoder
from tokenjet.sampling.transfer import to_device


class Backlog:
    """The host's record of the tokens that the draft model has not cached."""

    def __init__(self, sizes: Sizes, reach: int) -> None:
        self._sizes, self._reach = sizes, reach or sizes.max_len
        self._pages = np.zeros((sizes.rows, sizes.max_len // sizes.block_size + 1), np.int32)
        self._complete: set[int] = set()  # pages, which a later request may hit
        self._borrowed = np.zeros(sizes.rows, np.int32)  # the pages of each row's hit
        self._cached = np.zeros(sizes.rows, np.int32)  # tokens, at the least
        self._drafted = np.zeros(sizes.rows, bool)  # in the row's last step

    def take(self, plan: StepPlan, group: int) -> Iterator[tuple[int, int, int]]:
        """The row, start and end of each run of tokens that this step's drafts need cached."""
        size = self._sizes.block_size
        for admission in plan.admissions:
            self._borrowed[admission.row] = plan.starts[plan.rows == admission.row].item() // size
            self._cached[admission.row] = self._drafted[admission.row] = 0
        if len(writes := plan.block_writes):
            # A block of several pages may reach past the context.
            own = (writes[:, 0] == group) & (writes[:, 2] < self._pages.shape[1])
            _, rows, indices, pages = writes[own].T
            self._pages[rows, indices] = pages
            self._complete.difference_update(pages[indices >= self._borrowed[rows]].tolist())
        if not plan.num_drafts:
            self._drafted[plan.rows] = False
            return
        drafting = plan.counts > 1
        drafting[len(drafting) - plan.num_chunks :] = False
        for entry in (drafting & ~self._drafted[plan.rows]).nonzero()[0].tolist():
            # No drafts of it are in flight, so its start is exact. Drafting runs the token before.
            row, end = plan.rows.item(entry), plan.starts.item(entry) - 1
            start = max(self._cached.item(row), end + 1 - self._reach)
            while start < end and self._pages[row, start // size] in self._complete:
                start += size - start % size
            self._complete.update(self._pages[row, start // size : end // size].tolist())
            if start < end:
                yield row, start, end
        self._drafted[plan.rows] = drafting
        self._cached[plan.rows[drafting]] = (plan.starts[drafting] - self._sizes.columns).clip(0)


class DraftModel(History):
    rests = True

    def __init__(self, loader: Loader, target: ModelSpec, sizes: Sizes) -> None:
        super().__init__(sizes, loader.device)
        model = build_decoder(loader, sizes.max_len)
        layers = tuple(replace(layer, mixer=beside(layer.mixer, target)) for layer in model.layers)
        self._model, self.mixers = replace(model, layers=layers), tuple(x.mixer for x in layers)
        self._max_tokens, mixers = sizes.max_tokens, cast(Sequence[Attention], self.mixers)
        self._tile_tokens = min(
            tile_tokens(model.embeddings, x.num_heads // x.num_kv_heads, x.head_size)
            for x in mixers
        )
        reach = 0 if 0 in target.windows else max(x.window for x in mixers)
        self._backlog = Backlog(sizes, reach)

    def weights(self, target: Decoder) -> object:
        return self._model.layers, self._model.lm_head

    def warm_up(self, view: StepView, sizes: Sequence[int]) -> None:
        for size in sizes:
            self._cache(view, *np.zeros((2, size), np.int32))

    def prepare(self, view: StepView, plan: StepPlan) -> None:
        super().prepare(view, plan)
        group = cast(LayerCache, view.caches[-1]).group
        if runs := list(self._backlog.take(plan, group)):
            rows = np.concatenate([np.full(end - start, row) for row, start, end in runs])
            positions = np.concatenate([np.arange(start, end) for _, start, end in runs])
            for first in range(0, len(rows), self._max_tokens):
                chunk = slice(first, first + self._max_tokens)
                self._cache(view, rows[chunk].astype(np.int32), positions[chunk].astype(np.int32))

    def propose(self, view: StepView, drafts: Drafts) -> None:
        model, (most_rows, max_len) = self._model, self.history.shape
        for column in range(drafts.token_ids.shape[1] - 1):
            (ids, rows, positions), nexts = drafts.take(view, column)
            token_ids = ids[:, None]
            if not column:  # the token before has not run if it was a step's last draft
                before = self.history[rows % most_rows, (positions - 1) % max_len]
                token_ids = torch.stack((before.where(ids >= 0, -1), ids), 1)
            width = token_ids.shape[1]
            found, batch = view.place(token_ids, rows, positions, 1 - width, model.embeddings)
            residual = model.embed(found)
            hidden = model.finish(residual, model.trunk(residual, batch), batch.slots)
            logits = model.head(hidden[width - 1 :: width].clone() if width > 1 else hidden)
            view.sampler.guess(logits, rows, nexts, None)

    def _cache(self, view: StepView, rows: Ints, positions: Ints) -> None:
        """Run tokens of the history. Those of a row come together, and in order."""
        firsts = np.flatnonzero(np.diff(rows, prepend=-1)).astype(np.int32)
        counts = np.diff(firsts, append=len(rows))
        listed = list_tiles(firsts, counts, positions[firsts], rows[firsts], self._tile_tokens)
        own, at, tiles = (to_device(x, self.history.device) for x in (rows, positions, listed))
        found, batch = view.place(self.history[own, at, None], own, at, 0, self._model.embeddings)
        work = [AttentionWork(own, None, None, None, None, tiles)] * len(view.caches)
        self._model.trunk(self._model.embed(found), replace(batch, work=work))
