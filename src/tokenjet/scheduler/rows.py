"""The running requests' counters and tokens, in arrays by row, so no step loops over them."""

import time

import numpy as np

from tokenjet.core.messages import Request, TokenScores
from tokenjet.core.step import NON_FINITE, Admission, Ints, Limits
from tokenjet.scheduler.cache.keys import BlockKeys
from tokenjet.scheduler.cache.pool import Indices


class Sequence:
    """What the scheduler keeps of a request, whether it waits or runs."""

    __slots__ = (
        "adapter_slot",
        "arrival",
        "group",
        "is_long",
        "keys",
        "max_len",
        "may_hit",
        "num_cached_tokens",
        "num_prompt_tokens",
        "prompt_logprobs",
        "prompt_scores",
        "queue_seconds",
        "request",
        "token_ids",
        "uses_cache",
    )

    def __init__(self, request: Request, limits: Limits, uses_cache: bool) -> None:
        self.request = request
        self.group = request.id if request.group is None else request.group
        self.uses_cache = uses_cache  # the prefix cache
        prompt = np.frombuffer(request.prompt, np.int32)
        self.num_prompt_tokens = len(prompt)
        self.start_from(prompt, limits)
        self.max_len = self.num_prompt_tokens + request.max_tokens
        self.adapter_slot = -1
        self.arrival = time.monotonic()
        self.queue_seconds: float | None = None  # set at the first admission
        self.num_cached_tokens = 0
        self.prompt_scores: list[TokenScores] | None = None

    def start_from(self, token_ids: Ints, limits: Limits) -> None:
        """Take the tokens to be admitted with: the prompt, and more after a preemption."""
        request, self.token_ids = self.request, token_ids
        self.is_long = 0 < limits.short_context < len(token_ids)
        variant = (request.adapter.digest if request.adapter else b"") + b"long" * self.is_long
        self.keys = BlockKeys(token_ids, limits.block_size, request.cache_salt, variant)
        # What is still to be scored: the prompt's scores leave with the first token.
        fresh = len(token_ids) == self.num_prompt_tokens
        self.prompt_logprobs = request.prompt_logprobs if fresh else None
        # Scoring a prompt needs the logits of all its tokens, which the cache does not keep.
        self.may_hit = self.uses_cache and self.prompt_logprobs is None


class Rows:
    """Lengths count the prompt too. `planned` runs ahead of `known` while steps are in flight.

    The device has each row's true length. Once those steps have run, it is at most `planned`, and
    at least `planned - unverified`.
    """

    def __init__(self, limits: Limits) -> None:
        count, self._short_context = limits.max_num_seqs, limits.short_context
        self.sequences: dict[int, Sequence] = {}  # by row, oldest first
        self.by_id: dict[int, int] = {}
        self.by_group: dict[int, list[int]] = {}  # oldest first
        self.free = list(reversed(range(count)))
        # A prompt to embed may fill the context, and ends with a token all the same.
        self.token_ids = np.zeros((count, limits.max_model_len + 1), np.int32)
        self.request_ids = np.zeros(count, np.int64)
        self.priorities = np.zeros(count, np.int64)
        # A number for each admission, and 0 in a free row: a result with another one is stale.
        self.tickets = np.zeros(count, np.int64)
        self.admitted = np.zeros(count, np.intp)  # tokens that the row was admitted with
        self.planned = np.zeros(count, np.intp)  # tokens whose KV is cached or reserved in a plan
        self.unverified = np.zeros(count, np.intp)  # the drafts among those
        self.known = np.zeros(count, np.intp)  # tokens that the host has seen
        self.last = np.zeros(count, np.intp)  # the most to plan: the final token is never run
        self.alarms = np.zeros(count, np.intp)  # the next `known` to report: first token, or final
        self.masked = np.zeros(count, np.bool_)  # the host has a say in each token
        self.streamed = np.zeros(count, np.bool_)
        self.num_masked = self.num_streamed = self.num_generated = 0
        self.enders = np.zeros(limits.vocab_size + 1, np.int32)  # by token: the rows it would end
        self.enders[NON_FINITE] = 1
        self._admissions = 0
        self._running: Indices | None = None

    def running(self) -> Indices:
        """The rows in use: by priority, then oldest first."""
        if self._running is None:
            rows = np.fromiter(self.sequences, np.intp, len(self.sequences))
            self._running = rows[self.priorities[rows].argsort(kind="stable")]
        return self._running

    def occupy(self, sequence: Sequence) -> Admission:
        row, request, length = self.free.pop(), sequence.request, len(sequence.token_ids)
        self.sequences[row] = sequence
        self.by_id[request.id] = row
        if request.group is not None:
            self.by_group.setdefault(request.group, []).append(row)
        self._admissions += 1
        self._running = None
        self.token_ids[row, :length] = sequence.token_ids
        sequence.keys.token_ids = self.token_ids[row]
        self.request_ids[row], self.priorities[row] = request.id, request.priority
        self.tickets[row] = self._admissions
        self.admitted[row] = self.known[row] = length
        self.last[row] = sequence.max_len - 1
        if self._short_context and not sequence.is_long:
            self.last[row] = min(self.last[row], self._short_context)
        self.alarms[row] = length + 1 if length == sequence.num_prompt_tokens else sequence.max_len
        self.streamed[row] = request.stream
        params, prompt_logprobs = request.params, sequence.prompt_logprobs
        self.masked[row] = masked = params.structured_outputs is not None or params.filters_tokens
        self.num_masked += masked
        self._count(request, 1)
        sequence.prompt_scores = None if prompt_logprobs is None else []
        return Admission(
            row=row,
            token_ids=sequence.token_ids,
            num_prompt_tokens=sequence.num_prompt_tokens,
            params=params,
            seed=request.seed,
            end_token_ids=request.end_token_ids,
            prompt_logprobs=prompt_logprobs,
            masked=masked,
            adapter=request.adapter.id if request.adapter else 0,
            adapter_slot=sequence.adapter_slot,
        )

    def vacate(self, row: int) -> None:
        request = self.sequences.pop(row).request
        del self.by_id[request.id]
        if request.group is not None:
            self.by_group[request.group].remove(row)
            if not self.by_group[request.group]:
                del self.by_group[request.group]
        self.free.append(row)
        self._running = None
        self.tickets[row] = self.unverified[row] = 0
        self.num_masked -= self.masked.item(row)
        self._count(request, -1)

    def _count(self, request: Request, change: int) -> None:
        self.num_streamed += change * request.stream
        for token in request.end_token_ids:
            self.enders[token] += change
