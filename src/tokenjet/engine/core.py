"""The step loop: enqueue step N+1, then wait for the tokens of step N."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tokenjet.core.messages import Finished, Request, StepUpdate
from tokenjet.core.step import Ints, Limits, StepPlan, StepResult, TokenMasks
from tokenjet.core.training import NewWeights, Readiness
from tokenjet.engine.constraints import Constraints
from tokenjet.engine.token_filter import TokenFilter
from tokenjet.scheduler import Scheduler, Step
from tokenjet.text import GrammarCompiler


class PendingStep(Protocol):
    def wait(self) -> StepResult: ...


class Adapters(Protocol):
    """`runner.adapters.Adapters` describes these."""

    def read(self, adapter: int, path: str) -> None: ...
    def is_read(self, adapter: int) -> bool: ...
    def accept(self, adapter: int) -> bytes: ...
    def drop(self, adapter: int) -> None: ...


class Trainer(Protocol):
    """`runner.training.TrainerHooks` describes these."""

    @property
    def readiness(self) -> Readiness: ...
    def sleep(self, level: int) -> None: ...
    def wake_up(self, tags: Sequence[str]) -> None: ...
    def update_weights(self, weights: NewWeights) -> None: ...


class Runner(Protocol):
    """What runs plans on a device. Neither `forward` nor `sample` waits for a GPU."""

    @property
    def limits(self) -> Limits: ...
    @property
    def adapters(self) -> Adapters | None: ...
    @property
    def trainer(self) -> Trainer: ...
    def forward(self, plan: StepPlan) -> None: ...
    def wait_for_drafts(self) -> Ints: ...
    def sample(self, masks: TokenMasks | None) -> PendingStep: ...
    def close(self) -> None: ...


class EngineCore:
    """Call `step` while it is `busy`, from one thread at a time."""

    def __init__(
        self, runner: Runner, enable_prefix_caching: bool, grammars: GrammarCompiler | None
    ) -> None:
        self.limits = runner.limits
        self._runner = runner
        self._caching = enable_prefix_caching
        self._scheduler = Scheduler(self.limits, enable_prefix_caching)
        self._constraints = Constraints(grammars)
        self._in_flight: list[tuple[Step, PendingStep]] = []
        self._unsampled: tuple[Step, dict[int, int]] | None = None  # and its masked entries
        self.readiness = Readiness()
        self._pause: str | None = None  # its mode
        self._frozen = False  # no step is planned
        self._held: dict[int, Request] = {}  # by id: those that came during the pause
        self._aborted: list[Finished] = []

    def step(self) -> StepUpdate:
        """Enqueues a step, and returns what came of the one before it."""
        self._sample()
        refused = self._add_compiled() if self._constraints.compiling else []
        update = None if self._in_flight else StepUpdate()
        constrained = self._constraints.matchers or self._constraints.filters
        paused = self._constraints.paused(self._scheduler.num_running) if constrained else ()
        drafts = self._scheduler.choose_drafts()
        if not self._frozen and (step := self._scheduler.schedule(drafts, paused)):
            self._runner.forward(step.plan)
            entries = self._scheduler.sampling_entries(step, self._constraints.masked)
            self._unsampled = step, entries
            if entries:  # a mask depends on the last token, so wait for it behind the forward pass
                update = update or self._land()
            # Masks for drafts wait for the drafter too, so the tokens that have come go out first.
            if not (entries and step.plan.num_drafts):
                self._sample()
        update = update or self._land()
        update.finished += refused + self._aborted
        self._aborted.clear()
        update.stats = self._scheduler.stats(len(self._constraints.compiling) + len(self._held))
        return update

    def _sample(self) -> None:
        if self._unsampled is not None:
            (step, entries), self._unsampled, masks = self._unsampled, None, None
            if entries:
                masks = self._constraints.masks(entries, step.plan, self._runner.wait_for_drafts)
            self._in_flight.append((step, self._runner.sample(masks)))

    def _land(self) -> StepUpdate:
        step, pending = self._in_flight[0]
        result = pending.wait()
        del self._in_flight[0]
        update = self._scheduler.update(step, result)
        if self._constraints.masked:
            for failed in self._constraints.advance(update):
                self._scheduler.abort(failed)
        return update

    def _add_compiled(self) -> list[Finished]:
        idle = not (self._in_flight or len(self._scheduler))
        ready, refused = self._constraints.take_compiled(idle)
        for request in ready:
            self._scheduler.add(request)
        return refused

    @property
    def busy(self) -> bool:
        can_run = not self._frozen and (len(self._scheduler) or self._constraints.compiling)
        return bool(self._in_flight or self._unsampled or can_run or self._aborted)

    def warm_up(self) -> Limits:
        """Does now what the first constrained request would make all the others wait for."""
        self._constraints.warm_up()
        return self.limits

    def add(self, request: Request) -> None:
        if self._pause:
            self._held[request.id] = request
            return
        if request.params.filters_tokens:
            self._constraints.filters[request.id] = TokenFilter(request, self.limits.vocab_size)
        if request.params.structured_outputs is None:
            self._scheduler.add(request)
        else:
            self._constraints.add(request)

    def abort(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        self._constraints.drop(request_id)
        self._scheduler.abort(request_id)

    def read_adapter(self, adapter: int, path: str) -> None:
        """Starts to load it, beside the steps."""
        self._adapters.read(adapter, path)

    def accept_adapter(self, adapter: int) -> bytes | None:
        """Its digest once it is loaded, or None until then. Refuses one that is not usable."""
        return self._adapters.accept(adapter) if self._adapters.is_read(adapter) else None

    def drop_adapter(self, adapter: int) -> None:
        """Frees its host memory. No request may have it any more."""
        self._adapters.drop(adapter)

    @property
    def _adapters(self) -> Adapters:
        assert self._runner.adapters is not None, "the engine was started without enable_lora"
        return self._runner.adapters

    def pause(self, mode: str) -> None:
        """Holds new requests back. By `mode`, the open ones are aborted, waited for or kept."""
        self._pause = mode
        if mode == "abort":
            compiling = [Finished(id_, "abort", []) for id_ in self._constraints.compiling]
            self._aborted += self._scheduler.abort_all() + compiling
            self._constraints.clear()
        self._freeze()

    def resume(self) -> None:
        self._pause, held, self._held = None, self._held, {}
        for request in held.values():
            self.add(request)
        self._freeze()

    def is_paused(self) -> bool:
        return self._pause is not None

    def is_sleeping(self) -> bool:
        return bool(self.readiness.asleep)

    def is_busy(self) -> bool:
        return self.busy

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_cache()

    def sleep(self, level: int) -> None:
        self.reset_prefix_cache()
        self._change(self._runner.trainer.sleep, level)

    def wake_up(self, tags: Sequence[str]) -> None:
        self._change(self._runner.trainer.wake_up, tags)

    def update_weights(self, weights: NewWeights) -> None:
        self.reset_prefix_cache()
        self._change(self._runner.trainer.update_weights, weights)

    def _change(self, change: Callable[[Any], None], argument: Any) -> None:
        self._sample()  # it may write to the cache, which is about to be gone
        try:
            change(argument)
        finally:
            self.readiness = self._runner.trainer.readiness
            self._freeze()

    def _freeze(self) -> None:
        self._frozen = self._pause == "keep" or self.readiness.obstacle is not None

    def reset(self) -> None:
        """Drops every request, and the prefix cache: an interrupted step may not have filled it."""
        self._scheduler = Scheduler(self.limits, self._caching)
        self._constraints.clear()
        self._unsampled = None
        while self._in_flight:
            self._in_flight.pop(0)[1].wait()

    def close(self) -> None:
        self._in_flight.clear()
        self._constraints.close()
        self._runner.close()
