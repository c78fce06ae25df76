"""Runs a step loop on messages, for a caller in another thread or process."""

from collections.abc import Callable, Iterable
from queue import SimpleQueue

from tokenjet.core.messages import Request, StepUpdate
from tokenjet.engine.loop import StepLoop

# A request to add, the id of one to abort, or None to stop.
Command = Request | int | None


def serve(loop: StepLoop, inbox: SimpleQueue[Command], post: Callable[[StepUpdate], None]) -> None:
    """Posts one update for each step, sleeps while there is no work, and returns when told to."""
    while True:
        for command in _arrivals(inbox, wait=not loop.busy):
            if command is None:
                return
            if isinstance(command, int):
                loop.abort(command)
            else:
                loop.add(command)
        post(loop.step())


def _arrivals(inbox: SimpleQueue[Command], wait: bool) -> Iterable[Command]:
    if wait:
        yield inbox.get()
    for _ in range(inbox.qsize()):  # no more, or a flood of requests would starve the steps
        yield inbox.get()
