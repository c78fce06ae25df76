"""Where to keep a recurrent state for the prefix cache: at the places that prompts come back to.

A snapshot takes as much memory as the KV of a thousand tokens or more, so there are few: behind a
system prompt, near a prompt's end, where it parts from a prompt that was seen before, sparsely on
the way, and near the end of the answer.
"""

from dataclasses import dataclass, replace

import numpy as np

from tokenjet.scheduler.cache.manager import CacheManager, Hit
from tokenjet.scheduler.cache.pool import Indices
from tokenjet.scheduler.cache.recurrent import SNAPSHOTS_PER_CHUNK, RecurrentCache
from tokenjet.scheduler.results import Step
from tokenjet.scheduler.rows import Rows, Sequence

FEWEST_SAVED_TOKENS = 64  # a snapshot that would save fewer is not taken
# A chat's prompt ends by opening the answer, which the next turn's template may write otherwise.
OPENING_TOKENS = 8
PROMPT_INTERVAL = 4096
ANSWER_INTERVAL = 256  # each of these replaces the one before


@dataclass(slots=True)
class _Prompt:
    """What is left of a row's prompt."""

    ticket: int
    start: int  # of the chunk being planned
    marks: set[int]  # the lengths at which to take snapshots


class Snapshots:
    def __init__(
        self, rows: Rows, cache: CacheManager, states: RecurrentCache, block_size: int
    ) -> None:
        self._rows, self._cache, self._states, self._size = rows, cache, states, block_size
        self._prompts: dict[int, _Prompt] = {}  # by row
        self._answers: dict[int, tuple[int, bytes]] = {}  # by row: its ticket, and its latest's key
        self._answer_interval = self._round_up(ANSWER_INTERVAL)

    def is_coming(self, waiter: Sequence, hit: Hit) -> bool:
        """Whether a chunk of this step passes a prefix of the waiter's, and will leave it there."""
        if not (fork := self._fork(waiter, hit)):
            return False
        state, key = self._rows, self._key(waiter, fork)
        for row, prompt in self._prompts.items():
            passes = prompt.start < fork <= state.planned[row]
            current = passes and state.tickets[row] == prompt.ticket
            if current and self._key(state.sequences[row], fork) == key:
                prompt.marks.add(fork)
                return True
        return False

    def admit(self, row: int, sequence: Sequence, hit: Hit) -> None:
        if not sequence.uses_cache:
            return
        start, end = hit.length * self._size, self._last_mark(sequence)
        interval = self._round_up(PROMPT_INTERVAL)
        marks = {self._first_turn(sequence), self._fork(sequence, hit), *range(0, end, interval)}
        marks = {mark for mark in (*marks, end) if start + FEWEST_SAVED_TOKENS <= mark <= end}
        self._prompts[row] = _Prompt(int(self._rows.tickets[row]), start, marks)

    def most_tokens(self, starts: Indices, least: Indices) -> Indices:
        """For decodes with drafts, whose lengths lie between these.

        A snapshot needs the exact length, so drafts end a step short of an answer's next one.
        """
        following = (least // self._answer_interval + 1) * self._answer_interval
        return np.maximum(following - 1 - starts, 1)

    def add_to(self, step: Step) -> Step:
        """The step, with its snapshots in blocks that nothing else in it needs."""
        state, plan, within = self._rows, step.plan, []
        for entry in (plan.starts % self._answer_interval == 0).nonzero()[0].tolist():
            row, length = plan.rows.item(entry), plan.starts.item(entry)
            if state.admitted[row] <= length <= state.known[row]:
                self._snapshot_answer(row, length)
        for row, prompt in list(self._prompts.items()):
            current = state.tickets[row] == prompt.ticket
            if current and state.planned[row] > prompt.start:
                within += self._snapshot_chunk(row, prompt)
            if not current or prompt.start >= state.admitted[row]:
                del self._prompts[row]
        copies = self._states.finish_plan()
        if within:
            writes = np.concatenate((plan.block_writes, self._cache.pool.take_writes()))
            plan = replace(plan, block_writes=writes, snapshots=np.array(within, np.int32))
        if copies is not None:
            plan = replace(plan, block_copies=copies)
        return step if plan is step.plan else replace(step, plan=plan)

    def _snapshot_answer(self, row: int, length: int) -> None:
        sequence, ticket = self._rows.sequences[row], int(self._rows.tickets[row])
        if sequence.uses_cache:
            owner, latest = self._answers.get(row, (0, b""))
            self._answers[row] = ticket, (key := self._key(sequence, length))
            self._states.snapshot_now(row, key, latest if owner == ticket else None)

    def _snapshot_chunk(self, row: int, prompt: _Prompt) -> list[tuple[int, int, int]]:
        sequence, start, end = self._rows.sequences[row], prompt.start, int(self._rows.planned[row])
        prompt.start = end
        if start in prompt.marks:
            self._states.snapshot_now(row, self._key(sequence, start))
        if end - start == 1:  # it runs as a decode, so a mark behind it waits for the next chunk
            return []
        marks = sorted(mark for mark in prompt.marks if start < mark <= end)
        prompt.marks.difference_update(marks)
        return [
            (row, mark, cell)
            for nth, mark in enumerate(marks[-SNAPSHOTS_PER_CHUNK:])
            if (cell := self._states.snapshot_within(row, self._key(sequence, mark), nth))
        ]

    def _fork(self, sequence: Sequence, hit: Hit) -> int:
        """How far its prompt has been seen before, if that is well past its hit; or else 0."""
        length = min(hit.seen * self._size, self._last_mark(sequence))
        return length if length >= hit.length * self._size + FEWEST_SAVED_TOKENS else 0

    def _first_turn(self, sequence: Sequence) -> int:
        """The token that ends an answer also ends a chat's first message, with its tools."""
        ends = np.isin(sequence.token_ids, sequence.request.end_token_ids)
        return int(ends.argmax()) // self._size * self._size

    def _last_mark(self, sequence: Sequence) -> int:
        return (len(sequence.token_ids) - OPENING_TOKENS) // self._size * self._size

    def _key(self, sequence: Sequence, length: int) -> bytes:
        return sequence.keys.first(length // self._size)[-1]

    def _round_up(self, tokens: int) -> int:
        return -(-tokens // self._size) * self._size
