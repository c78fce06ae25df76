"""The step loop in a child process: the parent's client, which needs no torch, then the child."""

import asyncio
import gc
import json
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from queue import SimpleQueue
from typing import cast

import msgspec

from tokenjet.core.errors import EngineError, TokenjetError
from tokenjet.core.host import spawn_module
from tokenjet.core.log import log_to_stderr
from tokenjet.core.settings import EngineSettings
from tokenjet.core.step import Limits
from tokenjet.engine.client import EngineClient, serve
from tokenjet.engine.launch import launch
from tokenjet.engine.wire import Command, Failed, FrameReader, Report, Returned, Stepped, frame

logger = logging.getLogger("tokenjet")

MAIN_MODULE = "tokenjet.engine.process"

_TICK_SECONDS = 0.1
_CLOSE_SECONDS = 10.0


class ProcessClient(EngineClient, asyncio.Protocol):
    """Starts loading at once. Await `ready`, and in the end `close`, on one event loop.

    The engine fails if its process dies, or owes a step for `step_timeout` seconds.
    """

    def __init__(self, settings: EngineSettings, step_timeout: float) -> None:
        super().__init__()
        event_loop = asyncio.get_running_loop()
        self._step_timeout = step_timeout
        self._reader: FrameReader[Report] = FrameReader(Report)
        self._transport: asyncio.Transport | None = None
        self._commands_sent = 0
        self._is_ready = self._owes_step = False
        self._silent_ticks = 0
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = theirs.fileno(), json.dumps(asdict(settings))
            self._process = spawn_module(MAIN_MODULE, arguments, [theirs.fileno()], process_group=0)
        connect = event_loop.create_unix_connection(lambda: self, sock=self._socket)
        self._connected = event_loop.create_task(connect)
        self._watcher = event_loop.create_task(self._watch())

    async def ready(self) -> Limits:
        await self._connected
        limits = await asyncio.wrap_future(self.call("warm_up"))
        self._is_ready = True
        return msgspec.convert(limits, Limits)

    def submit_frames(self, frames: Sequence[bytes]) -> None:
        """`submit`, for requests that another thread has already put through `frame`."""
        if self._transport is not None and not self._transport.is_closing():
            self._commands_sent += len(frames)
            self._owes_step = True
            self._transport.write(b"".join(frames))

    async def close(self) -> None:
        """Lets a sound engine free what it holds, then ends whatever is left of its group."""
        self._connected.cancel()
        self._watcher.cancel()
        if self._is_ready and not self.failure.done():
            self._send([None])
            for _ in range(int(_CLOSE_SECONDS / _TICK_SECONDS)):
                if self._process.poll() is not None:
                    break
                await asyncio.sleep(_TICK_SECONDS)
        self._kill("The engine is closed.")
        (self._transport or self._socket).close()
        await asyncio.to_thread(self._process.wait)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        reports = self._reader.feed(data)
        if steps := [report for report in reports if isinstance(report, Stepped)]:
            self._owes_step = steps[-1].busy or steps[-1].commands_done < self._commands_sent
            self._publish(steps)
        for report in reports:
            if isinstance(report, Returned) and not self.failure.done():
                self._returned(report)
            elif isinstance(report, Failed):
                self._kill(report.message)

    def connection_lost(self, error: Exception | None) -> None:
        if error is not None and not isinstance(error, ConnectionError):  # a subscriber raised
            self._kill(f"The server stopped on {error!r}.")

    def _send(self, commands: Sequence[Command]) -> None:
        self.submit_frames([frame(command) for command in commands])

    async def _watch(self) -> None:
        """Counts ticks and not time, so that a pause of this process is not held against it."""
        while (status := self._process.poll()) is None:
            await asyncio.sleep(_TICK_SECONDS)
            late = self._owes_step and not self._calls  # a call takes as long as it needs
            self._silent_ticks = self._silent_ticks + 1 if late else 0
            if self._silent_ticks * _TICK_SECONDS > self._step_timeout:
                self._kill(
                    f"The engine finished no step in {self._step_timeout:g} s. If steps can take "
                    "that long on this machine, raise --step-timeout."
                )
        await asyncio.sleep(_TICK_SECONDS)  # its own account of why may still be in the socket
        self._kill(_describe_exit(status))

    def _kill(self, message: str) -> None:
        if not self.failure.done():
            self._fail(EngineError(message))
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"The engine's process exited with status {status}."
    hint = " The machine may have run out of memory." if status == -signal.SIGKILL else ""
    return f"The engine's process died of signal {-status} ({signal.strsignal(-status)}).{hint}"


class _Parent:
    """The other end of the socket. Once it is gone, so are this process and its workers."""

    def __init__(self, descriptor: int) -> None:
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, name="tokenjet-commands", daemon=True).start()

    def send(self, report: Report) -> None:
        with self._sending, suppress(ConnectionError):  # `_listen` deals with that
            self._socket.sendall(frame(report))

    def fail(self, message: str) -> None:
        """From any thread. The parent answers by ending the process group."""
        self.send(Failed(message.encode(errors="replace").decode()))

    def _listen(self) -> None:
        reader: FrameReader[Command] = FrameReader(Command)
        try:
            while data := self._socket.recv(1 << 18):
                for command in reader.feed(data):
                    self.inbox.put(command)
        except ConnectionError:
            pass
        except Exception:
            logger.exception("The engine could not read a command.")
        os.killpg(os.getpid(), signal.SIGKILL)


def _run(parent: _Parent, settings: EngineSettings) -> None:
    core = launch(settings, on_failure=parent.fail)[0]
    gc.freeze()  # a full collection over torch's objects would hold the steps up
    try:
        serve(core, parent.inbox, parent.send)
    finally:
        gc.unfreeze()  # at exit, Triton's bindings report whatever is still frozen as a leak
    core.close()


def main() -> None:
    """The child, which leads a process group. It takes the socket's descriptor and the settings."""
    # A service manager signals every process at once, but requests are the parent's to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    log_to_stderr()
    parent = _Parent(int(sys.argv[1]))
    try:
        _run(parent, EngineSettings(**json.loads(sys.argv[2])))
        return
    except (TokenjetError, OSError) as error:
        message = str(error)
    except Exception as error:
        logger.exception("The engine failed.")
        message = f"The engine stopped on {error!r}."
    parent.fail(message)
    sys.exit(1)


if __name__ == "__main__":
    main()
