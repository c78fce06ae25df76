"""The step loop: enqueue step N+1, then wait for the tokens of step N."""

from typing import Protocol

from tokenjet.core.messages import Request, StepUpdate
from tokenjet.core.step import Limits, StepPlan, StepResult, TokenMasks
from tokenjet.scheduler import Scheduler, Step


class PendingStep(Protocol):
    def wait(self) -> StepResult: ...


class Runner(Protocol):
    """What runs plans on a device. Neither `forward` nor `sample` waits for a GPU."""

    @property
    def limits(self) -> Limits: ...
    def forward(self, plan: StepPlan) -> None: ...
    def sample(self, masks: TokenMasks | None) -> PendingStep: ...
    def close(self) -> None: ...


class StepLoop:
    """Call `step` while it is `busy`, from one thread at a time."""

    def __init__(self, runner: Runner, enable_prefix_caching: bool) -> None:
        self.limits = runner.limits
        self._runner = runner
        self._caching = enable_prefix_caching
        self._scheduler = Scheduler(self.limits, enable_prefix_caching)
        self._in_flight: list[tuple[Step, PendingStep]] = []

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or len(self._scheduler))

    def step(self) -> StepUpdate:
        """Enqueues a step, and returns what came of the one before it."""
        landing = bool(self._in_flight)
        if step := self._scheduler.schedule():
            self._runner.forward(step.plan)
            self._in_flight.append((step, self._runner.sample(None)))
        return self._land() if landing else StepUpdate(stats=self._scheduler.stats())

    def _land(self) -> StepUpdate:
        step, pending = self._in_flight[0]
        result = pending.wait()  # the loop's only wait
        del self._in_flight[0]
        return self._scheduler.update(step, result)

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self._scheduler.abort(request_id)

    def reset(self) -> None:
        """Drops every request, and the prefix cache: an interrupted step may not have filled it."""
        self._scheduler = Scheduler(self.limits, self._caching)
        while self._in_flight:
            self._in_flight.pop(0)[1].wait()

    def close(self) -> None:
        self._in_flight.clear()
        self._runner.close()
