"""Bounds the time that a step spends on grammars, so that a slow one slows only its own requests.

A mask takes from ten microseconds to many milliseconds, and only measuring tells which. Requests
whose last token was slow take turns: in each step, only as many run as the budget pays for.
"""

import time
from collections import deque
from collections.abc import Iterator

_SLOW_SECONDS = 0.0005  # for one token
_LIMIT_SECONDS = 0.1  # two tokens in a row that take longer fail their request
_SLOW_BATCH_SECONDS = 0.003
_WATCHED_STEPS = 3  # after a slow batch, requests are timed one by one for this long
_SHARE = 0.5  # slow grammars earn this much time for each second spent on anything else
_LEAST_EARNED_SECONDS = 0.002
_ALONE_SECONDS = 0.05  # a step's budget when only a newcomer could be held up


class GrammarBudget:
    """Call `paused` once a step. Fill masks and take tokens in `batches`, then `charge` tokens."""

    def __init__(self) -> None:
        self._slow: dict[int, float] = {}  # seconds a token by request id, next in turn first
        self._spent: dict[int, float] = {}  # on the current token, by those that are timed
        self._credit_seconds = 0.0
        self._clock = time.perf_counter()  # the step's start, plus the time of timed requests
        self._watched_steps = 0
        self._tolerated_seconds = 0.0  # for a batch that had no slow request when last watched

    def paused(self, num_running: int) -> list[int]:
        """Begins a step. Returns the requests that must sit it out, of `num_running` that run."""
        now = time.perf_counter()
        earned, self._clock = max(_SHARE * (now - self._clock), _LEAST_EARNED_SECONDS), now
        self._watched_steps = max(self._watched_steps - 1, 0)
        self._tolerated_seconds *= 0.99
        if not self._slow or num_running <= len(self._slow):
            self._credit_seconds = max(earned, _ALONE_SECONDS)
        else:  # a debt is carried over, but savings are not
            self._credit_seconds = min(self._credit_seconds, 0.0) + earned
        queue = deque(self._slow)
        while queue and self._credit_seconds > 0:
            id_ = queue.popleft()
            self._slow[id_] = seconds = self._slow.pop(id_)
            self._credit_seconds -= seconds
        return list(queue)

    def batches(self, request_ids: list[int]) -> Iterator[list[int]]:
        """Groups requests, and times what the caller does with each group."""
        alone = request_ids if self._watched_steps else [i for i in request_ids if i in self._slow]
        if len(alone) < len(request_ids):
            start = time.perf_counter()
            yield [i for i in request_ids if i not in self._slow] if alone else request_ids
            seconds = time.perf_counter() - start
            if seconds > max(_SLOW_BATCH_SECONDS, self._tolerated_seconds):
                self._watched_steps, self._tolerated_seconds = _WATCHED_STEPS, 2 * seconds
        for id_ in alone:
            start = time.thread_time()  # a busy machine must not fail a request
            yield [id_]
            seconds = time.thread_time() - start
            self._spent[id_] = self._spent.get(id_, 0.0) + seconds
            self._clock += seconds

    def charge(self, request_ids: list[int]) -> dict[int, str]:
        """These requests have each taken a token. Returns the errors of those past the limit."""
        errors = {}
        for id_ in self._spent.keys() & request_ids if self._spent else ():
            seconds = self._spent.pop(id_)
            # The first time may be a cold lexer, which then stays warm.
            if min(seconds, self._slow.get(id_, 0.0)) > _LIMIT_SECONDS:
                errors[id_] = (
                    f"structured_outputs took {seconds * 1000:.0f} ms for one token, and the limit "
                    f"is {_LIMIT_SECONDS * 1000:.0f}. Rewrite the grammar so that a text can be "
                    "read in only one way, with terminals for whole words."
                )
            if seconds > _SLOW_SECONDS:
                self._slow[id_], self._tolerated_seconds = seconds, 0.0
            else:
                self._slow.pop(id_, None)
        return errors

    def is_slow(self, request_id: int) -> bool:
        return request_id in self._slow

    def forget(self, request_id: int) -> None:
        self._slow.pop(request_id, None)
        self._spent.pop(request_id, None)
