"""Processes that fill Triton's cache, since its front end is Python and holds the GIL.

They return nothing and report nothing. What they fail to compile, the caller compiles again.
"""

import gc
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

from tokenjet.core.host import count_cores, spawn_module

_FEWEST_CORES = 4  # with fewer, Triton's back end keeps them all busy from threads
_ahead: ContextVar["Compilers | None"] = ContextVar("compilers", default=None)


def count_threads() -> int:
    """How many kernels compile at once."""
    return min(16, count_cores())


class Compilers:
    """A worker for each of `count` threads. They import `module` before they take any call."""

    def __init__(self, count: int, module: str = "tokenjet.kernels") -> None:
        self._count, self._module = count, module
        self._to_start = count >= _FEWEST_CORES
        self._process: subprocess.Popen[bytes] | None = None
        self._ends: list[Connection] = []  # the first is closed from afar once they have started
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self.closed = False

    def start(self) -> None:
        """Does nothing a second time, or where workers would not pay."""
        if self.closed or not self._to_start:
            return
        self._to_start = False
        with suppress(OSError), ExitStack() as stack:
            descriptors = []
            for _ in range(1 + self._count):
                ours, theirs = Pipe()
                self._ends.append(ours)
                descriptors.append(stack.enter_context(theirs).fileno())
            for end in self._ends[1:]:
                self._idle.put(end)
            self._process = spawn_module(
                __name__,
                (self._module, *descriptors),
                descriptors,
                {"CUDA_VISIBLE_DEVICES": ""},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def are_ready(self) -> bool:
        """Whether `run` need not wait for their start, which may have failed. It begins that start.

        One thread at a time may ask.
        """
        self.start()
        return self._process is not None and not self.closed and self._ends[0].poll()

    def run(self, function: Callable[..., object], *args: object) -> None:
        """Returns when a worker has made this call, or has failed to."""
        worker, call = self._idle.get(), io.BytesIO()
        with suppress(Exception):
            _Pickler(call).dump((function, args))
            worker.send_bytes(call.getvalue())
            worker.recv_bytes()
        self._idle.put(worker)

    def close(self) -> None:
        """Waits for the calls that are under way."""
        if self.closed:
            return
        self.closed = True
        if self._process is not None:
            if not self._ends[0].poll():
                self._process.kill()
            for end in self._ends[1:]:  # to close it is not enough: a user's fork may hold a copy
                with suppress(OSError):
                    end.send_bytes(b"")
            self._process.wait()
        for end in self._ends:
            end.close()


@contextmanager
def compilers_ahead(module: str) -> Iterator[Compilers]:
    """What `find_compilers` gives inside, so that they can start before the caller has PyTorch."""
    with closing(Compilers(count_threads(), module)) as compilers:
        token = _ahead.set(compilers)
        try:
            yield compilers
        finally:
            _ahead.reset(token)


def find_compilers() -> Compilers:
    ahead = _ahead.get()
    return Compilers(count_threads()) if ahead is None or ahead.closed else ahead


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A kernel goes by its name, as a plain function does."""
        is_kernel = isinstance(value, sys.modules["triton"].JITFunction)
        return value.fn.__qualname__ if is_kernel else NotImplemented


def _work(caller: Connection) -> None:
    while call := caller.recv_bytes():  # it raises if the caller dies
        with suppress(Exception):
            function, args = pickle.loads(call)
            function(*args)
        caller.send_bytes(b"")


def main() -> None:
    """Imports once what every worker needs, while Triton hashes its library, and forks them."""
    starting, *callers = (Connection(int(word)) for word in sys.argv[2:])
    gc.disable()
    with ThreadPoolExecutor(1) as beside:
        beside.submit(import_module("triton.runtime.cache").triton_key)
        import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    starting.close()
    children = []
    while callers:
        with callers.pop() as caller:
            if child := os.fork():
                children.append(child)
                continue
            try:
                for other in callers:  # or a worker's death would go unseen
                    other.close()
                _work(caller)
            finally:
                os._exit(0)
    for child in children:
        os.waitpid(child, 0)
    os._exit(0)  # the caller waits, and PyTorch takes long to shut down


if __name__ == "__main__":
    main()
