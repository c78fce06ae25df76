"""Grammars and token filters in the step loop. Each masks its request's logits."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import compress
from typing import NamedTuple

import numpy as np

from tokenjet.core.errors import RequestError
from tokenjet.core.messages import Finished, Request, StepUpdate
from tokenjet.core.step import Ints, StepPlan, TokenMasks
from tokenjet.engine.grammar_budget import GrammarBudget
from tokenjet.engine.token_filter import TokenFilter
from tokenjet.text import GrammarCompiler, Matcher

_PARAM = "structured_outputs"
_COMPILE_THREADS = 4
_IDLE_WAIT_SECONDS = 0.005  # short, since a new request may arrive meanwhile


class _Followers(NamedTuple):
    """What follows each constrained answer, by request id."""

    matchers: dict[int, Matcher]
    filters: dict[int, TokenFilter]


class _Masks(NamedTuple):
    ids: list[int]  # of requests
    bits: Ints  # a row for each


def _joined(parts: list[Ints]) -> Ints:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Constraints:
    """A constrained request waits here for its grammar, while the others go on."""

    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self.matchers: dict[int, Matcher] = {}  # by request id
        self.filters: dict[int, TokenFilter] = {}  # of other requests
        self.compiling: dict[int, tuple[Request, Future[Matcher]]] = {}
        self._own = _Followers(self.matchers, self.filters)
        self._compiler = compiler
        self._budget = GrammarBudget()
        self._threads = ThreadPoolExecutor(_COMPILE_THREADS, "tokenjet-grammar")

    @property
    def masked(self) -> Collection[int]:
        """The ids of the requests whose logits need a mask."""
        return self.matchers.keys() | self.filters.keys() if self.filters else self.matchers

    def warm_up(self) -> None:
        if self._compiler is not None:
            self._compiler.warm_up()

    def add(self, request: Request) -> None:
        structured = request.params.structured_outputs
        assert self._compiler is not None and structured is not None
        try:
            future = self._threads.submit(self._compiler.compile, structured)
        except RuntimeError as error:  # the host has no thread to give: this request alone fails
            (future := Future()).set_exception(error)
        self.compiling[request.id] = request, future

    def drop(self, request_id: int) -> None:
        self.matchers.pop(request_id, None)
        self.filters.pop(request_id, None)
        self._budget.forget(request_id)
        if dropped := self.compiling.pop(request_id, None):
            dropped[1].cancel()

    def take_compiled(self, idle: bool) -> tuple[list[Request], list[Finished]]:
        """The requests that can now run, and those whose grammar was refused."""
        ready, refused, busy = [], [], []
        # Threads take the grammars in order, so behind the busy ones none can be done.
        for request, future in self.compiling.values():
            if not future.done():
                busy.append(future)
                if len(busy) == _COMPILE_THREADS:
                    break
            elif (error := future.exception()) is None:
                self.matchers[request.id] = future.result()
                ready.append(request)
            else:
                known = isinstance(error, RequestError)
                message = str(error) if known else f"The grammar did not compile: {error!r}."
                refused.append(Finished(request.id, "error", [], message, _PARAM))
        for id_ in [request.id for request in ready] + [finished.id for finished in refused]:
            del self.compiling[id_]
        if idle and not ready and not refused:
            wait(busy, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        return ready, refused

    def paused(self, num_running: int) -> list[int]:
        """The requests that sit the next step out, of the scheduler's `num_running`."""
        return self._budget.paused(num_running)

    def advance(self, update: StepUpdate) -> list[int]:
        """Follows an update's tokens. Fails, in it, the requests whose ids it returns."""
        sampled: dict[int, list[int]] = {}
        for id_, token in zip(update.request_ids, update.token_ids, strict=True):
            if id_ in self.matchers or id_ in self.filters:
                sampled.setdefault(id_, []).append(token)
        broken = self._follow(self._own, sampled)
        errors = self._budget.charge(list(sampled))
        errors |= {id_: str(self.matchers[id_].error) for id_ in broken}
        if errors:
            update.finished = [f for f in update.finished if f.id not in errors]
            update.finished += [
                Finished(id_, "error", [], text, _PARAM) for id_, text in errors.items()
            ]
        for finished in update.finished:
            self.drop(finished.id)
        return list(errors)

    def masks(
        self, entries: dict[int, int], plan: StepPlan, wait_for_drafts: Callable[[], Ints]
    ) -> TokenMasks | None:
        """For entries of a plan, by request id. Requests that have ended since need none."""
        first = self._fill(self._own, entries)
        if not first.ids:
            return None
        by_column = [first, *self._after_drafts(first, entries, plan, wait_for_drafts)]
        cells = [
            entries[id_] * (1 + plan.num_drafts) + column
            for column, masks in enumerate(by_column)
            for id_ in masks.ids
        ]
        return TokenMasks(np.array(cells, np.int32), _joined([masks.bits for masks in by_column]))

    def _after_drafts(
        self, masks: _Masks, entries: dict[int, int], plan: StepPlan, drafts: Callable[[], Ints]
    ) -> Iterator[_Masks]:
        """A draft at a time, the masks for the position after each one that its own mask allows."""
        if not plan.num_drafts or not any(ahead := self._copy_drafted(entries, plan)):
            return
        for tokens in drafts().T:
            allowed = {
                id_: [token]
                for id_, mask in zip(*masks, strict=True)
                if (id_ in ahead.matchers or id_ in ahead.filters)
                and (token := tokens.item(entries[id_])) >= 0
                and mask.item(token >> 5) >> (token & 31) & 1
            }
            self._follow(ahead, allowed)
            ids, bits = self._fill(ahead, allowed)
            # A copy that has failed allows the end, which its original might then accept.
            sound = [id_ in ahead.filters or not ahead.matchers[id_].error for id_ in ids]
            if not any(sound):
                return
            yield (masks := _Masks(list(compress(ids, sound)), bits[sound]))

    def _copy_drafted(self, entries: dict[int, int], plan: StepPlan) -> _Followers:
        """Of the requests that have drafts. A slow grammar gets no more masks than it must have."""
        decoding = len(plan.rows) - plan.num_chunks
        drafted = [id_ for id_, i in entries.items() if i < decoding and plan.counts.item(i) > 1]
        copies = _Followers({}, {i: self.filters[i].copy() for i in drafted if i in self.filters})
        quick = [id_ for id_ in drafted if id_ in self.matchers and not self._budget.is_slow(id_)]
        for ids in self._budget.batches(quick):
            copies.matchers.update((id_, self.matchers[id_].copy()) for id_ in ids)
        return copies

    def _follow(self, followers: _Followers, tokens: dict[int, list[int]]) -> list[int]:
        """Gives requests their tokens. Returns those whose grammar has failed."""
        (matchers, filters), broken = followers, list[int]()
        for id_ in filters.keys() & tokens:
            filters[id_].advance(tokens[id_])
        for ids in self._budget.batches([id_ for id_ in tokens if id_ in matchers]):
            assert self._compiler is not None
            fine = self._compiler.advance([matchers[i] for i in ids], [tokens[i] for i in ids])
            broken += (id_ for id_, ok in zip(ids, fine, strict=True) if not ok)
        return broken

    def _fill(self, followers: _Followers, wanted: Collection[int]) -> _Masks:
        """For those of the `wanted` requests that are constrained."""
        matchers, filters = followers
        order = [id_ for id_ in wanted if id_ in filters]
        parts = [filters[id_].mask() for id_ in order]
        for ids in self._budget.batches([id_ for id_ in wanted if id_ in matchers]):
            assert self._compiler is not None
            parts.append(self._compiler.masks([matchers[id_] for id_ in ids]))
            order += ids
        return _Masks(order, _joined(parts or [np.zeros((0, 0), np.int32)]))

    def clear(self) -> None:
        for request_id in [*self.compiling, *self.masked]:
            self.drop(request_id)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
