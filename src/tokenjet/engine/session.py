"""An engine that runs in its caller's thread, one batch of jobs at a time."""

import itertools
import math
import threading
from collections.abc import Generator, Iterable

from tokenjet.core.errors import EngineError
from tokenjet.core.settings import EngineSettings
from tokenjet.engine.answers import Answer, Answers
from tokenjet.engine.intake import Job
from tokenjet.engine.loop import StepLoop
from tokenjet.engine.start import start


class Session:
    def __init__(self, settings: EngineSettings) -> None:
        self.intake, loop = start(settings)
        self._loop: StepLoop | None = loop
        self._names = map(str, itertools.count())
        self._lock = threading.RLock()

    def run(self, jobs: Iterable[Job]) -> Generator[tuple[int, Answer], None, None]:
        """Yields a job's index and answer whenever it changes: once, unless the job streams.

        The first step starts as soon as it is full, and `jobs` is read to its end while that
        runs. If `jobs` raises, or the generator is closed, nothing is left running.
        """
        with self._lock:
            if (loop := self._loop) is None:
                raise EngineError("This LLM is closed. Make a new one.")
            answers = Answers(self.intake.tokenizer, loop.abort)
            indices: dict[Answer, int] = {}
            inside_loop = False  # an exception there, Ctrl-C included, leaves it in any state
            try:
                unfilled: float = loop.limits.max_num_batched_tokens
                changed: list[Answer] = []
                for job in jobs:
                    inside_loop = True
                    if unfilled <= 0:
                        changed, unfilled = answers.apply(loop.step()), math.inf
                    indices[answers.open(next(self._names), job)] = len(indices)
                    for request in job.requests:
                        loop.add(request)
                    unfilled -= len(job.prompt_token_ids)
                    inside_loop = False
                while True:
                    for answer in changed:
                        yield indices[answer] if answer.unfinished else indices.pop(answer), answer
                    if not answers:
                        return
                    inside_loop = True
                    changed = answers.apply(loop.step())
                    inside_loop = False
            finally:
                if inside_loop:
                    loop.reset()
                elif answers:
                    for answer in indices:
                        answers.cancel(answer)

    def close(self) -> None:
        with self._lock:
            loop, self._loop = self._loop, None
            if loop is not None:
                loop.close()
