"""A step loop in a child process, as an event loop sees it. This side needs no torch."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, cast

from tokenjet.core.errors import EngineError
from tokenjet.core.settings import EngineSettings
from tokenjet.core.step import Limits
from tokenjet.engine.wire import Failed, FrameReader, Ready, Report, Stepped, frame

MAIN_MODULE = "tokenjet.engine.process"

_TICK_SECONDS = 0.1
_CLOSE_SECONDS = 10.0


class RemoteEngine(asyncio.Protocol):
    """Starts loading at once. Await `ready`, set `on_steps`, and in the end await `close`.

    `failure` gets a result if the process dies, or owes a step for `step_timeout` seconds.
    """

    def __init__(self, settings: EngineSettings, step_timeout: float) -> None:
        event_loop = asyncio.get_running_loop()
        # Gets several steps at once when the event loop has fallen behind.
        self.on_steps: Callable[[list[Stepped]], None] = lambda steps: None
        self.failure: asyncio.Future[str] = event_loop.create_future()
        self._limits: asyncio.Future[Limits] = event_loop.create_future()
        self._step_timeout = step_timeout
        self._reader: FrameReader[Report] = FrameReader(Report)
        self._transport: asyncio.Transport | None = None
        self._commands_sent = 0
        self._owes_step = False
        self._silent_ticks = 0
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = _spawn(theirs.fileno(), settings)
        self._watcher = event_loop.create_task(self._watch())

    async def ready(self) -> Limits:
        outcomes: list[asyncio.Future[Any]] = [self._limits, self.failure]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.failure.done():
            raise EngineError(self.failure.result())
        return self._limits.result()

    def send(self, frames: Sequence[bytes]) -> None:
        """Each is the `frame` of a command."""
        if self._transport is not None and not self._transport.is_closing():
            self._commands_sent += len(frames)
            self._owes_step = True
            self._transport.write(b"".join(frames))

    def abort(self, request_id: int) -> None:
        self.send([frame(request_id)])

    async def close(self) -> None:
        """Lets a sound engine free what it holds, then ends whatever is left of its group."""
        self._watcher.cancel()
        if self._limits.done() and not self.failure.done():
            self.send([frame(None)])
            for _ in range(int(_CLOSE_SECONDS / _TICK_SECONDS)):
                if self._process.poll() is not None:
                    break
                await asyncio.sleep(_TICK_SECONDS)
        self._fail("The engine is closed.")
        (self._transport or self._socket).close()
        await asyncio.to_thread(self._process.wait)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        reports = self._reader.feed(data)
        if steps := [report for report in reports if isinstance(report, Stepped)]:
            self._owes_step = steps[-1].busy or steps[-1].commands_read < self._commands_sent
            self.on_steps(steps)
        for report in reports:
            if isinstance(report, Ready):
                self._limits.set_result(report.limits)
            elif isinstance(report, Failed):
                self._fail(report.message)

    def connection_lost(self, error: Exception | None) -> None:
        if error is not None and not isinstance(error, ConnectionError):  # `on_steps` raised
            self._fail(f"The server stopped on {error!r}.")

    async def _watch(self) -> None:
        """Counts ticks and not time, so that a pause of this process is not held against it."""
        connect = asyncio.get_running_loop().create_unix_connection
        await connect(lambda: self, sock=self._socket)
        while (status := self._process.poll()) is None:
            await asyncio.sleep(_TICK_SECONDS)
            self._silent_ticks = self._silent_ticks + 1 if self._owes_step else 0
            if self._silent_ticks * _TICK_SECONDS > self._step_timeout:
                self._fail(
                    f"The engine finished no step in {self._step_timeout:g} s. If steps can take "
                    "that long on this machine, raise --step-timeout."
                )
        await asyncio.sleep(_TICK_SECONDS)  # its own account of why may still be in the socket
        self._fail(_describe_exit(status))

    def _fail(self, message: str) -> None:
        if not self.failure.done():
            self.failure.set_result(message)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _spawn(descriptor: int, settings: EngineSettings) -> "subprocess.Popen[bytes]":
    """A fresh interpreter that imports from where this one does, and not from the directory."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", MAIN_MODULE, str(descriptor), json.dumps(asdict(settings))],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        process_group=0,
    )


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"The engine's process exited with status {status}."
    hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
    return f"The engine's process died of signal {-status} ({signal.strsignal(-status)}).{hint}"
