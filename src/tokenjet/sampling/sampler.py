"""Sample each row's token, once: inside the step's graph, or after it if the host has a say."""

import math
import struct
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.core.step import Admission, Ints, StepPlan, TokenMasks
from tokenjet.kernels.sampling.adjust import adjust_logits
from tokenjet.kernels.sampling.cutoff import find_cutoffs
from tokenjet.kernels.sampling.gumbel import sample_tokens
from tokenjet.ops.invariance import is_invariant
from tokenjet.sampling.scores import PendingScores, score, send
from tokenjet.sampling.transfer import Uploader, to_device

# A row's cells: its last token; temperature, min_p, top_k and top_p as float32; its seed; whether
# it is deferred; its repetition, frequency and presence penalties as float32; a spare.
CELLS = 12
_ROW = struct.Struct("=4x4fQi3f4x")
_NO_PENALTIES = (1.0, 0.0, 0.0)
_NO_BIASES = np.zeros((0, 3), np.int32)


class Adjustments(NamedTuple):
    """By entry and column of a step, on the device, as `adjust_logits` takes them."""

    rows: Tensor  # -1 for those that are not to be sampled
    places: Tensor
    masks: Tensor
    biases: Tensor | None = None


class Sampler:
    """`state` is int32 `[rows, CELLS]`, which the runner fills with what `admit` returns.

    A row with penalties, biases, min_tokens or a mask is deferred: `sample` skips it, and
    `sample_deferred` takes it. `rows` and `lengths` are by entry of the step, on the device.
    """

    def __init__(self, state: Tensor, vocab_size: int, logprobs_mode: str = "raw_logprobs") -> None:
        self._processes = logprobs_mode.startswith("processed")
        self._normalizes = logprobs_mode.endswith("logprobs")
        self._adjusted: Tensor | None = None  # this step's logits, if it processes
        self.last_tokens, self._seeds, self.deferred = state[:, 0], state[:, 5:7], state[:, 7]
        self._settings = state[:, 1:5].view(torch.float32)
        self._penalties = state[:, 8:11].view(torch.float32)
        self._vocab_size, self._uploader = vocab_size, Uploader(state.device)
        self._no_masks = np.zeros((0, -(-vocab_size // 32)), np.int32)
        self._biases = [_NO_BIASES] * len(state)
        self._is_deferred, self._is_penalized = np.zeros((2, len(state)), bool)
        self._bias_counts = np.zeros(len(state), np.int32)
        self._alternatives = np.full(len(state), -1, np.int32)
        self._unusual: set[int] = set()  # the rows for which those hold anything

    @cached_property
    def _seen(self) -> Tensor:
        """For penalties: twice the times that a token was generated, and 1 if the prompt has it."""
        shape = len(self.last_tokens), self._vocab_size
        return self.last_tokens.new_empty(shape, dtype=torch.int16)

    def admit(self, admission: Admission) -> bytes:
        """Take on a request, and return its row's cells."""
        row, params = admission.row, admission.params
        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        if penalized := penalties != _NO_PENALTIES:
            prompt, output = np.split(admission.token_ids, [admission.num_prompt_tokens])
            seen = 2 * np.bincount(output, minlength=self._vocab_size).clip(max=16000)
            seen[prompt] |= 1
            self._seen[row] = to_device(seen.astype(np.int16), self.last_tokens.device)
        biases = _pack_biases(admission, self._vocab_size)
        deferred = penalized or len(biases) > 0 or admission.masked
        unusual = deferred or params.logprobs is not None
        if unusual or row in self._unusual:
            self._unusual.discard(row)
            self._biases[row], self._bias_counts[row] = biases, len(biases)
            self._is_deferred[row], self._is_penalized[row] = deferred, penalized
            self._alternatives[row] = -1 if params.logprobs is None else params.logprobs
        if unusual:
            self._unusual.add(row)
        top_k = params.top_k if params.top_k < self._vocab_size else 0
        settings = params.temperature, params.min_p, top_k, params.top_p
        return _ROW.pack(*settings, admission.seed, deferred, *penalties)

    def sample(self, logits: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
        """Each entry's token, or 0 if it is deferred. It reads only device state."""
        tokens = torch.empty_like(rows)
        self._sample(logits, rows, lengths, tokens, self.deferred, None)
        return tokens

    def guess(
        self, logits: Tensor, rows: Tensor, lengths: Tensor, token_ids: Tensor | None
    ) -> None:
        """For a drafter: what these logits give unadjusted becomes each row's last token."""
        self._sample(logits, rows, lengths, torch.empty_like(rows), None, None, token_ids)

    def sample_deferred(
        self,
        plan: StepPlan,
        logits: Tensor,
        lengths: Tensor,
        tokens: Tensor,
        masks: TokenMasks | None,
    ) -> None:
        """Fill in the deferred entries of `tokens`."""
        if (adjustments := self.defer(plan, masks)) is not None:
            self.sample_adjusted(adjustments, logits, lengths, tokens, (adjustments.rows,))

    def defers(self, plan: StepPlan) -> NDArray[np.bool_]:
        return self._is_deferred.take(plan.rows)

    def penalizes(self, plan: StepPlan) -> bool:
        return bool(self._is_penalized.take(plan.rows).any())

    def defer(self, plan: StepPlan, masks: TokenMasks | None) -> Adjustments | None:
        """Upload what the deferred entries need, if any sample. Call it once a step."""
        self._adjusted = None
        if not self._unusual or not np.count_nonzero(wanted := self.defers(plan) & plan.samples):
            return None
        columns, own = 1 + plan.num_drafts, plan.rows[wanted]
        places, biases = np.full((len(wanted), columns, 3), -1, np.int32), None
        rows = np.where(wanted, plan.rows, -1)[:, None].repeat(columns, 1)
        if masks is not None:
            places.reshape(-1, 3)[masks.cells, 0] = np.arange(len(masks.cells))
            if plan.num_drafts:
                rows[:, 1:][(places[:, :1, 0] >= 0) & (places[:, 1:, 0] < 0)] = -1
        if (counts := self._bias_counts[own]).any() or self._is_penalized[own].any():
            places[wanted, :, 2] = ends = counts.cumsum()[:, None]
            places[wanted, :, 1] = ends - counts[:, None]
            biases = np.concatenate([_NO_BIASES, *(self._biases[row] for row in own[counts > 0])])
        bits = self._no_masks if masks is None else masks.bits
        return self._send(rows.ravel(), places.reshape(-1, 3), bits, biases)

    def sample_adjusted(
        self,
        adjustments: Adjustments,
        logits: Tensor,
        lengths: Tensor,
        tokens: Tensor,
        turns: Iterable[Tensor],
    ) -> None:
        """Each of `turns` is `adjustments.rows` for the cells to sample next, and else -1."""
        count, (_, places, masks, biases) = len(adjustments.rows), adjustments
        if self._processes:
            out = self._adjusted = logits[:count].to(torch.float32, copy=True)
        else:  # a mask alone rounds nothing, so it needs no float32, which is twice the bytes
            dtype = logits.dtype if biases is None and not is_invariant() else torch.float32
            out = logits.new_empty((count, self._vocab_size), dtype=dtype)
        seen = None if biases is None else self._seen
        for rows in turns:
            adjust_logits(logits, out, rows, lengths, places, masks, biases, self._penalties, seen)
            self._sample(out, rows, lengths, tokens, None, seen)

    def warm_up(self, logits: Tensor, lengths: Tensor, tokens: Tensor) -> None:
        """Launch the kernels that run outside graphs, in all their forms, on no row."""
        places = np.full((1, 3), -1, np.int32)
        for biases in (None, _NO_BIASES):
            nobody = self._send(places[:, 0], places, self._no_masks, biases)
            self.sample_adjusted(nobody, logits, lengths, tokens, (nobody.rows,))
        if self._processes:
            find_cutoffs(logits[:1].float(), nobody.rows, self._settings, None, True)
        del self._seen  # until a request needs it

    def score(self, plan: StepPlan, logits: Tensor, tokens: Tensor) -> PendingScores | None:
        if not self._unusual or (most := int(self._alternatives.take(plan.rows).max())) < 0:
            return None
        count = len(plan.rows) * (1 + plan.num_drafts)
        logits, tokens = logits[:count], tokens[:count]
        if self._processes:
            logits = self._processed(plan, logits, tokens)
        return send(score(logits, tokens, most, self._normalizes))

    def _processed(self, plan: StepPlan, logits: Tensor, tokens: Tensor) -> Tensor:
        """The logits as `tokens` were sampled from them: adjusted, filtered and scaled."""
        adjusted, self._adjusted = self._adjusted, None
        logits = logits.to(torch.float32, copy=True) if adjusted is None else adjusted
        live = np.arange(1 + plan.num_drafts) < plan.counts[:, None]
        rows = to_device(np.where(live, plan.rows[:, None], -1).ravel(), logits.device)
        cutoffs = find_cutoffs(logits, rows, self._settings, None, True)[:, None]
        # In float32 a top_p's sum may round otherwise, which must not rule the token out.
        cutoffs = cutoffs.minimum(logits.gather(1, tokens[:, None].long().clamp(min=0)))
        temperatures = self._settings[:, :1].index_select(0, rows.clamp(min=0))
        logits.masked_fill_(logits < cutoffs, -math.inf)
        return logits.div_(temperatures.masked_fill(temperatures == 0, 1))

    def _send(self, rows: Ints, places: Ints, bits: Ints, biases: Ints | None) -> Adjustments:
        added = () if biases is None else (biases,)
        return Adjustments(*self._uploader.send(rows, places, bits, *added))

    def _sample(
        self,
        logits: Tensor,
        rows: Tensor,
        lengths: Tensor,
        tokens: Tensor,
        deferred: Tensor | None,
        seen: Tensor | None,
        token_ids: Tensor | None = None,
    ) -> None:
        cutoffs = find_cutoffs(logits, rows, self._settings, deferred, False)
        state = self._settings, self._seeds, deferred, self.last_tokens, seen
        sample_tokens(logits, cutoffs, rows, lengths, tokens, *state, token_ids)


def _pack_biases(admission: Admission, vocab_size: int) -> Ints:
    """`logit_bias`, and the ban on the end tokens, as `adjust_logits` takes them."""
    params = admission.params
    bias, ends = params.logit_bias or {}, admission.end_token_ids if params.min_tokens else ()
    if not (bias or ends):
        return _NO_BIASES
    tokens = sorted(token for token in {*bias, *ends} if token < vocab_size)
    amounts = np.array([bias.get(token, 0) for token in tokens], np.float32).view(np.int32)
    until = np.isin(tokens, ends) * (admission.num_prompt_tokens + params.min_tokens)
    return np.stack((tokens, amounts, until), 1).astype(np.int32)
