"""`EngineClient`: the one way to reach the step loop, wherever it runs."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from tokenjet.core.errors import EngineError, RequestError
from tokenjet.core.messages import Request, StepUpdate
from tokenjet.engine.core import EngineCore
from tokenjet.engine.wire import Call, Command, Returned, Stepped

# Gets several steps at once when its thread has fallen behind.
Subscriber = Callable[[list[Stepped]], None]


class EngineClient(ABC):
    """Commands take effect in their order, between steps. Use it from one thread at a time.

    `failure` gets a result once the engine has stopped, even by being closed.
    """

    def __init__(self) -> None:
        self.failure: Future[EngineError] = Future()
        self._stopped = False  # as `failure.done()`, which takes a lock
        self._subscribers: list[Subscriber] = []
        self._calls: deque[Future[Any]] = deque()

    def submit(self, requests: Sequence[Request]) -> None:
        self.check()
        self._send(requests)

    def abort(self, request_id: int) -> None:
        """A step that is under way may still report the request."""
        self._send([request_id])

    def call(self, method: str, *args: Any) -> Future[Any]:
        """Runs a method of `EngineCore`.

        A `RequestError` refuses just this call. Any other error counts as a step that raised.
        """
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()  # what was sent cannot be taken back
        self._calls.append(result)
        self._send([Call(method, args)])
        if self.failure.done():
            self._fail_calls()
        return result

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.append(subscriber)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.remove(subscriber)

    def check(self) -> None:
        """Raises if the engine has stopped."""
        if self._stopped:
            raise self.failure.result().copy()

    @abstractmethod
    def _send(self, commands: Sequence[Command]) -> None: ...

    def _publish(self, steps: list[Stepped]) -> None:
        for subscriber in self._subscribers:
            subscriber(steps)

    def _returned(self, report: Returned) -> None:
        if report.refusal is None:
            self._calls.popleft().set_result(report.value)
        else:
            self._calls.popleft().set_exception(RequestError(*report.refusal))

    def _fail(self, error: EngineError) -> None:
        if not self.failure.done():
            self._stopped = True
            self.failure.set_result(error)
            self._fail_calls()

    def _fail_calls(self) -> None:
        with suppress(IndexError):  # two threads may be here at once
            while True:
                self._calls.popleft().set_exception(self.failure.result().copy())


class InprocClient(EngineClient):
    """Steps in its caller's thread, when asked to, and raises there what the step loop raises."""

    def __init__(self, core: EngineCore) -> None:
        super().__init__()
        self.core = core
        self._interrupted = False  # an exception, Ctrl-C included, leaves the core in any state

    def step(self) -> StepUpdate:
        self._interrupted = True
        update = self.core.step()
        self._publish([Stepped(update, time.monotonic())])
        self._interrupted = False
        return update

    def recover(self) -> None:
        """Drops every request, if a step or a command was cut short."""
        if self._interrupted:
            self._calls.clear()
            self.call("reset")
            self._interrupted = False

    def close(self) -> None:
        if not self.failure.done():
            self._fail(EngineError("This LLM is closed. Make a new one."))
            self.core.close()
            del self.core

    def _send(self, commands: Sequence[Command]) -> None:
        if not self._stopped:
            before, self._interrupted = self._interrupted, True  # a subscriber sends inside a step
            for command in commands:
                _execute(self.core, command, self._returned)
            self._interrupted = before


class ThreadClient(EngineClient):
    """Steps on a thread of its own. Subscribers hear of the steps on `event_loop`."""

    def __init__(self, core: EngineCore) -> None:
        super().__init__()
        self.event_loop: asyncio.AbstractEventLoop | None = None
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(core,), name="tokenjet-steps", daemon=True
        )
        self._thread.start()

    def call_soon(self, callback: Callable[..., None], *args: object) -> None:
        if self.event_loop is not None:
            with suppress(RuntimeError):  # the event loop is closed, and its readers are gone
                self.event_loop.call_soon_threadsafe(callback, *args)

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread is not threading.current_thread():  # the collector may run on any thread
            self._thread.join()

    def _send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self._inbox.put(command)

    def _post(self, report: Stepped | Returned) -> None:
        if isinstance(report, Returned):
            self._returned(report)
        else:
            self.call_soon(self._publish, [report])

    def _run(self, core: EngineCore) -> None:
        failure = EngineError("This AsyncLLM is closed. Make a new one.")
        try:
            serve(core, self._inbox, self._post)
        except Exception as error:
            failure = EngineError(f"The engine stopped on {error!r}. Make a new AsyncLLM.")
            failure.__cause__ = error
        finally:
            self._fail(failure)
            core.close()


def serve(
    core: EngineCore, inbox: SimpleQueue[Command], post: Callable[[Stepped | Returned], None]
) -> None:
    """Reports each step, sleeps while there is no work, and returns when told to."""
    commands_done = 0
    while True:
        # Only those that are here already, or a flood of requests would starve the steps.
        for _ in range(max(inbox.qsize(), not core.busy)):
            if (command := inbox.get()) is None:
                return
            _execute(core, command, post)
            commands_done += 1
        post(Stepped(core.step(), time.monotonic(), commands_done, core.busy))


def _execute(core: EngineCore, command: Command, reply: Callable[[Returned], None]) -> None:
    if isinstance(command, Request):
        core.add(command)
    elif isinstance(command, int):
        core.abort(command)
    elif command is not None:
        try:
            returned = Returned(getattr(core, command.method)(*command.args))
        except RequestError as error:
            returned = Returned(None, (str(error).encode(errors="replace").decode(), error.param))
        reply(returned)
