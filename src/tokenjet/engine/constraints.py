"""Grammars and token filters in the step loop. Each masks its request's logits."""

from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from tokenjet.core.errors import RequestError
from tokenjet.core.messages import Finished, Request, StepUpdate
from tokenjet.core.step import TokenMasks
from tokenjet.engine.grammar_budget import GrammarBudget
from tokenjet.engine.token_filter import TokenFilter
from tokenjet.text import GrammarCompiler, Matcher

_PARAM = "structured_outputs"
_COMPILE_THREADS = 4
_IDLE_WAIT_SECONDS = 0.005  # short, since a new request may arrive meanwhile


class Constraints:
    """A constrained request waits here for its grammar, while the others go on."""

    def __init__(self, compiler: GrammarCompiler | None) -> None:
        self.matchers: dict[int, Matcher] = {}  # by request id
        self.filters: dict[int, TokenFilter] = {}  # of other requests
        self.compiling: dict[int, tuple[Request, Future[Matcher]]] = {}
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
        compiler, matchers, budget = self._compiler, self.matchers, self._budget
        sampled: dict[int, list[int]] = {}
        for id_, token in zip(update.request_ids, update.token_ids, strict=True):
            if id_ in matchers:
                sampled.setdefault(id_, []).append(token)
            elif id_ in self.filters:
                self.filters[id_].advance([token])
        broken: list[int] = []
        for ids in budget.batches(list(sampled)):
            assert compiler is not None
            fine = compiler.advance([matchers[id_] for id_ in ids], [sampled[id_] for id_ in ids])
            broken += (id_ for id_, ok in zip(ids, fine, strict=True) if not ok)
        errors = budget.charge(list(sampled)) | {id_: str(matchers[id_].error) for id_ in broken}
        if errors:
            update.finished = [f for f in update.finished if f.id not in errors]
            update.finished += [
                Finished(id_, "error", [], text, _PARAM) for id_, text in errors.items()
            ]
        for finished in update.finished:
            self.drop(finished.id)
        return list(errors)

    def masks(self, entries: dict[int, int]) -> TokenMasks | None:
        """For entries of a plan, by request id. Requests that have ended since need none."""
        compiler, matchers = self._compiler, self.matchers
        filtered = [id_ for id_ in entries if id_ in self.filters]
        order = [entries[id_] for id_ in filtered]
        parts = [self.filters[id_].mask() for id_ in filtered]
        for ids in self._budget.batches([id_ for id_ in entries if id_ in matchers]):
            assert compiler is not None
            parts.append(compiler.masks([matchers[id_] for id_ in ids]))
            order += [entries[id_] for id_ in ids]
        if not parts:
            return None
        bits = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return TokenMasks(np.array(order, np.int32), bits)

    def clear(self) -> None:
        for request_id in [*self.compiling, *self.masked]:
            self.drop(request_id)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
