"""Rank 0: a runner that has every worker make the same calls as it does."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenjet.core.errors import RequestError
from tokenjet.core.settings import EngineSettings
from tokenjet.core.step import Ints, StepPlan, StepResult, TokenMasks
from tokenjet.core.training import NewWeights, Readiness
from tokenjet.engine.core import Adapters, PendingStep, Trainer
from tokenjet.engine.ranks.messages import Forward, Invoke, Sample, checksum
from tokenjet.engine.ranks.team import Team
from tokenjet.source import ModelSource

if TYPE_CHECKING:
    from tokenjet.runner.training import TrainerHooks
    from tokenjet.runner.tuning import TuningResult


class Leader:
    """Commands go out before rank 0 runs them, so steps overlap on every rank."""

    def __init__(
        self,
        source: ModelSource,
        settings: EngineSettings,
        on_failure: Callable[[str], None] | None = None,
    ) -> None:
        self.team = team = Team(on_failure)
        try:
            with team.step():
                settings, group = team.start(source, settings)
                from tokenjet.runner import start_runner

                self._own = start_runner(source, settings, group)
        except BaseException:
            team.close()
            raise
        team.started()
        self.limits = self._own.limits
        self._steps = itertools.count()
        self._checksums: dict[int, int] = {}  # by step, until they are compared
        self._close = weakref.finalize(self, _close, team, self._own.close, os.getpid())

    def forward(self, plan: StepPlan) -> None:
        with self.team.step():
            self.team.send(Forward.of(plan))
            self._own.forward(plan)
            self._plan = plan
            self.team.commands_done += 1

    def wait_for_drafts(self) -> Ints:
        with self.team.step(harmless=(KeyboardInterrupt,)):  # as in `_Pending.wait`
            return self._own.wait_for_drafts()

    def sample(self, masks: TokenMasks | None) -> PendingStep:
        with self.team.step():
            self.team.send(Sample.of(masks))
            pending = self._own.sample(masks)
            self.team.commands_done += 1
        return _Pending(self.team, pending, partial(self._check, next(self._steps), self._plan))

    def invoke(self, method: str, *args: Any) -> Any:
        """Calls a method of every rank's runner, and returns or refuses as rank 0's does."""
        with self.team.step(harmless=(RequestError,)):
            self.team.send(Invoke(method, args))
            try:
                return attrgetter(method)(self._own)(*args)
            finally:
                self.team.commands_done += 1

    @property
    def adapters(self) -> Adapters | None:
        return self._own.adapters and _EveryRanks(self.invoke, self._own.adapters)

    @property
    def trainer(self) -> Trainer:
        return _EveryTrainer(self.invoke, self._own.trainer)

    def _check(self, step: int, plan: StepPlan, result: StepResult) -> None:
        """A result stands if all ranks fed it the same tokens, which are the last step's.

        A worker sends their checksum once it has enqueued this step, so it is here by now.
        """
        self._own.check()
        self._checksums[step] = checksum(plan, result)
        if (last := self._checksums.pop(step - 1, None)) is not None:
            self.team.compare(step - 1, last)

    def close(self) -> None:
        """Also runs when the engine is dropped, and when the interpreter exits."""
        self._close()


@dataclass(frozen=True, slots=True)
class _EveryRanks:
    invoke: Callable[..., Any]
    own: Adapters

    def read(self, adapter: int, path: str) -> None:
        self.invoke("adapters.read", adapter, path)

    def is_read(self, adapter: int) -> bool:
        return self.own.is_read(adapter)  # the others take about as long

    def accept(self, adapter: int) -> bytes:
        return bytes(self.invoke("adapters.accept", adapter))

    def drop(self, adapter: int) -> None:
        self.invoke("adapters.drop", adapter)


@dataclass(frozen=True, slots=True)
class _EveryTrainer:
    invoke: Callable[..., Any]
    own: TrainerHooks

    @property
    def readiness(self) -> Readiness:
        return self.own.readiness

    def sleep(self, level: int) -> None:
        self.invoke("trainer.sleep", level)

    def wake_up(self, tags: Sequence[str]) -> None:
        self.invoke("trainer.wake_up", tags)

    def update_weights(self, weights: NewWeights) -> None:
        with self.own.shared(weights) as path:
            self.invoke("trainer.update_weights", path)


@dataclass(frozen=True, slots=True)
class _Pending:
    team: Team
    own: PendingStep
    check: Callable[[StepResult], None]

    def wait(self) -> StepResult:
        if self.team.reported:
            # The loop is dropping its steps after an error, which another one would only hide.
            return StepResult(np.zeros((0, 1), np.int32))
        # Ctrl-C while rank 0 only waits leaves the ranks in step, so the engine goes on.
        with self.team.step(harmless=(KeyboardInterrupt,)):
            result = self.own.wait()
            self.check(result)
        return result


def _close(team: Team, close_own: Callable[[], None], owner: int) -> None:
    if os.getpid() == owner:  # a forked child has the sockets too, but not the workers
        team.close(close_own)


def tune_on_ranks(
    source: ModelSource,
    settings: EngineSettings,
    progress: Callable[[int, int, TuningResult | None], None],
    retune: bool,
) -> list[TuningResult]:
    """`runner.tuning.tune_model`, with every rank timing each tactic in lockstep."""
    with closing(Team()) as team, team.step():
        settings, group = team.start(source, settings, retune)
        from tokenjet.runner.tuning import tune_model

        return tune_model(source, settings, progress, retune, group)
