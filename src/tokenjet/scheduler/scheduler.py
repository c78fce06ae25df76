"""One rule: spend a step's token budget on the running requests, then on the waiting ones."""

import time
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenjet.core.messages import Finished, Request, Stats, StepUpdate
from tokenjet.core.step import Admission, Limits, StepPlan, StepResult
from tokenjet.scheduler.adapters import AdapterSlots
from tokenjet.scheduler.budget import fit_drafts, spend, spend_on_prompt
from tokenjet.scheduler.cache.manager import CacheManager, Hit
from tokenjet.scheduler.cache.pool import NONE, Indices
from tokenjet.scheduler.drafts import DraftPolicy
from tokenjet.scheduler.fairness import Fairness
from tokenjet.scheduler.results import Step, record
from tokenjet.scheduler.rows import Rows, Sequence
from tokenjet.scheduler.snapshots import Snapshots
from tokenjet.scheduler.waiting import Waiting

# A request is admitted only if it and all running ones can then sample this many more tokens.
# So a recomputed request gets somewhere before the cache can fill again.
HEADROOM_TOKENS = 64
FEWEST_CARRIERS = 4  # decodes beside which a prompt is spread over steps
FEWEST_SAVED_READS = 8192  # in tokens: what a shared prefix must save to be named in a plan

_NON_FINITE_ERROR = (
    "The model's logits for this request are not finite (NaN or infinity). In float16, a value "
    'has overflowed: set dtype="bfloat16". Otherwise a weight or scale of the checkpoint is '
    "damaged: download or export it again."
)

_Entry = tuple[int, int, int]  # row, start, count


class Scheduler:
    """Plans steps ahead of their results, which must come back in the same order."""

    def __init__(self, limits: Limits, enable_prefix_caching: bool = True) -> None:
        self._limits = limits
        self._caching = enable_prefix_caching
        self._waiting = Waiting()
        self._adapters = AdapterSlots(limits.adapter_slots, limits.adapter_pieces)
        self._rows = Rows(limits)
        self._empty_cache()
        self._drafts = DraftPolicy(limits.drafts) if limits.drafts else None
        self._last: Step | None = None
        self._repeats = 0  # the steps for which the last one's rows can go on decoding
        self._prompt_tokens = self._preemptions = self._queried_tokens = self._hit_tokens = 0

    def _empty_cache(self) -> None:
        self._cache = cache = CacheManager(self._limits)
        self._pool, states = cache.pool, cache.states
        self._snapshots = states and Snapshots(self._rows, cache, states, self._limits.block_size)
        self._fairness = Fairness(self._limits, self._rows, self._waiting, cache)
        self._unpublished: list[int] = []  # rows

    def __len__(self) -> int:
        return len(self._adapters) + len(self._waiting) + len(self._rows.sequences)

    @property
    def num_running(self) -> int:
        return len(self._rows.sequences)

    def add(self, request: Request) -> None:
        self._queue(self._adapters.add(Sequence(request, self._limits, self._caching)))

    def abort(self, request_id: int) -> None:
        """Forgets a request and whatever it has in flight. One that has ended is ignored."""
        self._waiting.remove(request_id)
        if (row := self._rows.by_id.get(request_id)) is not None:
            self._release(row)
        self._queue(self._adapters.remove(request_id))

    def choose_drafts(self) -> int:
        """The `num_drafts` that should give the next step the most tokens for its time."""
        state = self._rows
        if self._drafts is None or not state.sequences:
            return 0
        rows = state.running()
        tokens_run = self._prompt_tokens - self._hit_tokens + state.num_generated
        context_tokens = int(state.known[rows].sum())
        return self._drafts.choose(len(rows), context_tokens, tokens_run, state.num_masked)

    def reset_cache(self) -> None:
        """Forgets all KV. The running requests will compute theirs again."""
        for row in reversed(self._rows.running().tolist()):
            self._preempt(row)
        self._empty_cache()
        if self._drafts:  # the weights may be about to change
            self._drafts.forget()

    def abort_all(self) -> list[Finished]:
        """Ends every request, with the tokens that it has not reported."""
        for row in self._rows.running().tolist():
            self._preempt(row)
        ended = []
        while len(self):
            self._queue(self._adapters.fill_at_once())
            sequence = self._waiting.first()
            request, sampled = sequence.request, sequence.token_ids[sequence.num_prompt_tokens :]
            ended.append(Finished(request.id, "abort", [] if request.stream else sampled.tolist()))
            self.abort(request.id)
        return ended

    def schedule(self, num_drafts: int = 0, paused: Collection[int] = ()) -> Step | None:
        """Plans the next step, or returns None if nothing can run until a result comes back.

        Each decode gets room to verify `num_drafts` tokens, as far as the budget, the step's
        prompts and its `max_tokens` allow. Requests whose ids are in `paused` keep their rows, and
        sit it out.
        """
        self._pool.forget_evicted()
        self._publish_prefills()
        if not (self._rows.sequences or self._waiting):  # the copies can hold nobody up
            self._queue(self._adapters.fill_at_once())
        repeated = None if num_drafts or paused else self._repeat()
        step = self._last = repeated or self._plan_anew(num_drafts, paused)
        if step and self._snapshots:
            step = self._snapshots.add_to(step)
        if step and (slot := self._adapters.filling):
            fill = np.array((slot.index, slot.adapter), np.int32)
            step = replace(step, plan=replace(step.plan, adapter_fill=fill))
            self._queue(self._adapters.fill_piece(slot))
        return step

    def update(self, step: Step, result: StepResult) -> StepUpdate:
        """Takes a step's tokens, and frees the rows of the requests that they end."""
        update, non_finite = record(self._rows, step, result)
        if self._drafts and step.drafts is not None:
            current = self._rows.tickets[step.rows] == step.tickets
            self._drafts.record(result.token_ids.compress(current & (step.drafts > 0), 0))
        if update.finished:
            self._release(*(self._rows.by_id[finished.id] for finished in update.finished))
        for row in non_finite:
            self._quarantine(row, update)
        if self._limits.short_context:  # a row that has outgrown it computes all its KV again
            rows = self._rows.running()
            for row in rows[self._rows.known[rows] > self._rows.last[rows]].tolist():
                self._preempt(row)
        if self._limits.adapter_slots:
            for finished in update.finished:
                self._queue(self._adapters.remove(finished.id))
        return update

    def sampling_entries(self, step: Step, request_ids: Collection[int]) -> dict[int, int]:
        """For those of these requests that sample in this step, their entry of its plan."""
        if not request_ids:
            return {}
        state = self._rows
        entries = (step.plan.samples & (state.tickets[step.rows] == step.tickets)).nonzero()[0]
        ids = state.request_ids[step.rows[entries]]
        sampling = zip(ids.tolist(), entries.tolist(), strict=True)
        return {id_: entry for id_, entry in sampling if id_ in request_ids}

    def stats(self, also_waiting: int = 0) -> Stats:
        drafts = self._drafts
        return Stats(
            running=len(self._rows.sequences),
            waiting=len(self._adapters) + len(self._waiting) + also_waiting,
            kv_cache_usage=1 - self._pool.num_free / self._limits.num_blocks,
            prompt_tokens=self._prompt_tokens,
            generation_tokens=self._rows.num_generated,
            preemptions=self._preemptions,
            prefix_cache_queries=self._queried_tokens,
            prefix_cache_hits=self._hit_tokens,
            num_drafts=drafts.num_drafts if drafts else 0,
            num_draft_tokens=drafts.num_draft_tokens if drafts else 0,
            accepted_by_position=tuple(drafts.accepted) if drafts else (),
        )

    def _queue(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._waiting.add(sequence)
            if self._rows.by_group:  # one of them may have to make way
                self._repeats = 0

    def _repeat(self) -> Step | None:
        """The last step again, one token on, if no request can join it or has to leave."""
        last, cache = self._last, self._cache
        if last is None or not self._repeats or (self._waiting and self._rows.free):
            return None
        rows, plan = last.rows, last.plan
        starts = plan.starts + plan.counts
        if len(full := rows[starts % self._limits.block_size == 0]):
            if len(full) * cache.blocks_per_token > self._pool.num_free:
                return None
            cache.release_behind(full, positions := self._rows.planned[full])
            cache.extend(full, positions + 1)
        self._rows.planned += 1  # every running row is in the plan, and free ones do not matter
        self._repeats -= 1
        writes, shared = self._pool.take_writes(), (plan.shares, plan.shared_tokens)
        plan = StepPlan(plan.rows, starts, plan.counts, plan.samples, (), writes, *shared)
        return Step(plan, rows, last.tickets)

    def _plan_anew(self, wanted_drafts: int, paused: Collection[int]) -> Step | None:
        state = self._rows
        if self._waiting and state.by_group:
            self._fairness.make_way(self._blocks_lacking, self._preempt)
        rows, starts, counts, budget = self._continue_running(wanted_drafts, paused)
        decoding = len(rows) > 0 and starts.item(0) >= state.admitted.item(rows[0])  # the oldest
        admissions, entries = self._admit_waiting(budget, decoding)
        if admissions:
            table = np.array(entries, np.intp).T
            if len(rows):
                table = np.concatenate(((rows, starts, counts), table), 1)
            rows, starts, counts = table[0], table[1], table[2]
        if not len(rows):
            return None
        decodes = starts >= state.admitted[rows]
        num_drafts = wanted_drafts and fit_drafts(self._limits, wanted_drafts, counts, decodes)
        may_spread = self._limits.ridge_tokens and len(rows) > FEWEST_CARRIERS
        if num_drafts == 0 < wanted_drafts:  # their blocks stay, for later steps
            state.planned[rows] -= (withdrawn := (counts - 1) * decodes)
            counts = counts - withdrawn
        elif may_spread and np.count_nonzero(decodes) >= FEWEST_CARRIERS:
            self._spread(rows.item(-1), counts, int(np.maximum(counts, 1 + num_drafts).sum()))
        shares, shared_tokens, num_chunks = None, 0, 0
        if len(rows) > 1:
            # One token, then decodes with drafts, each by context. Then the chunks, as they were.
            key = np.where(counts == 1, -starts, np.where(decodes, 2**31 - starts, 2**32))
            order = key.argsort(kind="stable")
            rows, starts, counts = rows[order], starts[order], counts[order]
            decodes = decodes[order]
            if num_drafts:
                num_chunks = int(np.count_nonzero(counts[~decodes] > 1))
            else:
                shares, shared_tokens = self._find_shared_prefix(rows, starts, counts)
        plan = StepPlan(
            rows=rows.astype(np.int32),
            starts=starts.astype(np.int32),
            counts=counts.astype(np.int32),
            samples=state.planned[rows] >= state.admitted[rows],
            admissions=admissions,
            block_writes=self._pool.take_writes(),
            shares=shares,
            shared_tokens=shared_tokens,
            num_drafts=num_drafts,
            num_chunks=num_chunks,
        )
        drafts = None
        if num_drafts:
            state.unverified[rows] += (drafts := (counts - 1) * decodes)
            if self._drafts:
                self._drafts.begin()
        same_rows = not admissions and len(rows) == len(state.sequences)
        steady = same_rows and not num_drafts and decodes.all() and not state.unverified.any()
        self._repeats = int((state.last[rows] - starts).min()) - 1 if steady else 0
        return Step(plan, rows, state.tickets[rows], drafts)

    def _spread(self, row: int, counts: Indices, tokens: int) -> None:
        """Leaves the end of the last entry, if it is a chunk, to the next two steps or so.

        Those read the weights for their decodes anyway, which hides some arithmetic. This step
        ends on a multiple of the ridge, which the GEMMs' tiles fit.
        """
        scored = self._rows.sequences[row].prompt_logprobs is not None  # its steps have no graph
        if self._unpublished[-1:] == [row] and not scored:  # else another may count on its KV
            ridge = self._limits.ridge_tokens
            most = min(counts[-1] - max(ridge // 2, 2), 2 * ridge)  # or it may crawl
            put_off = max(most - (most - tokens) % ridge, 0)
            counts[-1] -= put_off
            self._rows.planned[row] -= put_off

    def _find_shared_prefix(
        self, rows: Indices, starts: Indices, counts: Indices
    ) -> tuple[NDArray[np.bool_] | None, int]:
        rows = rows[: np.count_nonzero(counts == 1)]
        if len(rows) > 1 and starts[0] * len(rows) > FEWEST_SAVED_READS:
            least = starts[: len(rows)] - self._rows.unverified[rows]
            sharers, tokens = self._cache.shared_prefix(rows, least)
            if (len(sharers) - 1) * tokens >= FEWEST_SAVED_READS:
                return np.bincount(sharers, minlength=len(counts)) > 0, tokens
        return None, 0

    def _continue_running(
        self, num_drafts: int, paused: Collection[int]
    ) -> tuple[Indices, Indices, Indices, int]:
        """The running rows' entries as rows, starts and counts, and the budget left to admit."""
        state, cache, budget = self._rows, self._cache, self._limits.max_num_batched_tokens
        if not state.sequences:
            return NONE, NONE, NONE, budget
        rows = state.running()
        at_last = state.planned[rows] == state.last[rows]
        if len(spent := rows[at_last]):
            # A row with drafts in flight may turn out to have more to run. It sits this step out.
            self._free_blocks(spent[state.unverified[spent] == 0].tolist())
            rows = rows[~at_last]
        active = rows
        if paused:
            out = np.isin(state.request_ids[rows], list(paused))
            rows = rows[~out]
            active = np.concatenate((rows, active[out]))  # the paused are preempted first
        if not len(rows):
            return NONE, NONE, NONE, budget
        starts, size = state.planned[rows], self._limits.block_size
        unread, least = state.admitted[rows] - starts, starts - state.unverified[rows]
        if not cache.keeps_prefix:
            # A decoding row keeps what its last block's start reads, where a later hit will end.
            cache.release_behind(rows, least - least % size * (unread <= 0))
        counts, fit, left = spend(budget, starts, unread)
        if num_drafts and left >= 0:  # free of charge: prompts that need the room take them back
            most = min(1 + num_drafts, budget // len(rows))
            drafted = np.minimum(state.last[rows] - starts, most)
            if self._snapshots:
                drafted = np.minimum(drafted, self._snapshots.most_tokens(starts, least))
            if self._drafts and not self._drafts.with_masks:
                drafted[state.masked[rows]] = 1
            counts = np.where(unread > 0, counts, drafted)
        if not cache.has_room(fit, 2 * budget):  # for the step's tokens, and as many drafts
            for wanted in (counts, np.where(unread > 0, counts, 1)):  # drafts preempt nobody
                counts, missing = wanted, cache.missing(rows[:fit], (starts + wanted)[:fit])
                if missing.sum() <= self._pool.num_free:
                    break
            else:
                fit, left = min(fit, self._make_room(active, missing)), 0
        rows, starts, ends = rows[:fit], starts[:fit], (starts + counts)[:fit]
        state.planned[rows] = ends
        self._unpublished += rows[unread[:fit] > 0].tolist()
        cache.extend(rows, ends)
        return rows, starts, counts[:fit], max(left, 0)

    def _make_room(self, active: Indices, needs: Indices) -> int:
        """Preempts the last rows until the others get their blocks. Returns how many stay."""
        totals, kept = needs.cumsum(), len(active)
        while kept and totals[min(kept, len(totals)) - 1] > self._pool.num_free:
            kept -= 1
            self._preempt(int(active[kept]))
        return kept

    def _admit_waiting(
        self, budget: int, decoding: bool
    ) -> tuple[tuple[Admission, ...], list[_Entry]]:
        """Returns the admissions and their entries."""
        state, admissions, entries = self._rows, [], []
        if not (budget and self._waiting and state.free):
            return (), []
        spare = self._pool.num_free - self._headroom_blocks()
        postponed: list[Sequence] = []  # by a step, for a snapshot that this one takes
        while budget and self._waiting and len(state.free) > len(postponed):
            sequence = self._waiting.first()
            hit, cost = self._look_up(sequence)
            if self._snapshots and self._snapshots.is_coming(sequence, hit):
                self._waiting.remove(sequence.request.id)
                postponed.append(sequence)
                continue
            length, start = len(sequence.token_ids), hit.length * self._limits.block_size
            spare -= cost
            if spare < 0 and state.sequences:  # alone, any request fits
                break
            if sequence.queue_seconds is None:
                sequence.queue_seconds = time.monotonic() - sequence.arrival
                sequence.num_cached_tokens = start
                self._prompt_tokens += length
                self._queried_tokens += length * sequence.may_hit
                self._hit_tokens += start
            self._waiting.remove(sequence.request.id)
            admissions.append(admission := state.occupy(sequence))
            row = admission.row
            count, budget = spend_on_prompt(budget, start, length - start, decoding)
            state.planned[row] = start + count
            self._cache.open(row, hit)
            if self._snapshots:
                self._snapshots.admit(row, sequence, hit)
            self._unpublished.append(row)
            entries.append((row, start, count))
            if state.by_group and self._waiting:
                self._fairness.pass_turn(sequence)
        if admissions:
            self._extend_prefills()
        for sequence in reversed(postponed):
            self._waiting.add(sequence, front=True)
        return tuple(admissions), entries

    def _look_up(self, sequence: Sequence) -> tuple[Hit, int]:
        """A waiting sequence's cached prefix, and the free blocks that admitting it takes."""
        size, length = self._limits.block_size, len(sequence.token_ids)
        most = (length - 1) // size if sequence.may_hit else 0  # the last token runs in any case
        hit = self._cache.find(sequence.keys, most)
        if hit.length < most and self._unpublished:
            # Only a chunk that has the block after the hit can add to it. A token rules most out.
            place = (hit.length + 1) * size - 1
            others = self._rows.token_ids[self._unpublished, place]
            if sequence.token_ids.item(place) in others.tolist():
                self._extend_prefills()
                self._publish_prefills()
                hit = self._cache.find(sequence.keys, most)
        chunk = min(length - hit.length * size, self._limits.max_num_batched_tokens)
        end = min(length + HEADROOM_TOKENS, sequence.max_len - 1)
        return hit, self._cache.cost(hit, end, chunk)

    def _blocks_lacking(self, waiter: Sequence) -> int:
        return self._look_up(waiter)[1] + self._headroom_blocks() - self._pool.num_free

    def _headroom_blocks(self) -> int:
        """The free blocks that are spoken for by the running rows."""
        state = self._rows
        if not state.sequences:
            return 0
        rows = state.running()
        rows = rows[state.planned[rows] < state.last[rows]]
        planned, admitted = state.planned[rows], state.admitted[rows]
        ends = np.minimum(np.maximum(planned, admitted) + HEADROOM_TOKENS, state.last[rows])
        chunks = np.minimum(np.maximum(admitted - planned, 1), self._limits.max_num_batched_tokens)
        return self._cache.growth(rows, ends, chunks)

    def _extend_prefills(self) -> None:
        """Gives the step's chunks their blocks, which is far cheaper for all at once."""
        rows = np.array(self._unpublished, np.intp)
        self._cache.extend(rows, self._rows.planned[rows])

    def _publish_prefills(self) -> None:
        """Put off until a look-up needs it, or the next plan, when the GPU is already at work.

        Each layer writes a step's KV before it attends, so entries of one step may share blocks.
        """
        if self._unpublished:
            self._publish(self._unpublished)
            self._unpublished.clear()

    def _publish(self, rows: list[int]) -> None:
        state, prefixes = self._rows, []
        for row in rows:
            if (sequence := state.sequences.get(row)) and sequence.uses_cache:
                least = state.planned.item(row) - state.unverified.item(row)
                prefixes.append((row, sequence.keys, min(least, state.known.item(row))))
        self._cache.publish(prefixes)

    def _quarantine(self, row: int, update: StepUpdate) -> None:
        """Takes a row's KV out of the prefix cache, and fails its request if the fault is its own.

        NaN reaches earlier tokens of a chunk too, since attention weighs it by 0. So a sound
        prompt can hit a spoiled block, and a request with a hit gets a second run by itself.
        """
        sequence = self._rows.sequences[row]
        sequence.uses_cache = False
        self._pool.unpublish(sequence.keys.first(self._rows.known[row] // self._limits.block_size))
        if self._cache.borrowed[row]:
            self._preempt(row)
        else:
            update.finished.append(Finished(sequence.request.id, "error", [], _NON_FINITE_ERROR))
            self._release(row)

    def _preempt(self, row: int) -> None:
        sequence = self._rows.sequences[row]
        self._release(row)
        sequence.start_from(self._rows.token_ids[row, : self._rows.known[row]].copy(), self._limits)
        self._waiting.add(sequence, front=True)
        self._preemptions += 1

    def _free_blocks(self, rows: Iterable[int]) -> None:
        """Steps run in order, so a block is free once the last step that uses it is enqueued."""
        if rows := [row for row in rows if self._cache.is_open(row)]:
            self._publish(rows)  # sampled tokens are hashed only here, never in a decode step
            self._cache.close(rows)

    def _release(self, *rows: int) -> None:
        self._free_blocks(rows)
        for row in rows:
            self._rows.vacate(row)
        self._repeats = 0
