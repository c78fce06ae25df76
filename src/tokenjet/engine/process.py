"""The step loop's own process. `RemoteEngine` starts it, as the leader of a process group."""

import gc
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from queue import SimpleQueue

from tokenjet.core.errors import TokenjetError
from tokenjet.core.messages import StepUpdate
from tokenjet.core.settings import EngineSettings
from tokenjet.engine.inbox import Command, serve
from tokenjet.engine.start import start
from tokenjet.engine.wire import Failed, FrameReader, Ready, Report, Stepped, frame


class _Parent:
    """The other end of the socket. Once it is gone, so are this process and its workers."""

    def __init__(self, descriptor: int) -> None:
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        self.commands_read = 0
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
                    self.commands_read += 1
        except ConnectionError:
            pass
        except Exception:
            traceback.print_exc()
        os.killpg(os.getpid(), signal.SIGKILL)


def _run(parent: _Parent, settings: EngineSettings) -> None:
    _, loop = start(settings, on_failure=parent.fail)
    loop.warm_up()

    def post(update: StepUpdate) -> None:
        commands_read = parent.commands_read  # first, so that none is counted and then missed
        busy = loop.busy or not parent.inbox.empty()
        parent.send(Stepped(update, time.monotonic(), commands_read, busy))

    gc.freeze()  # a full collection over torch's objects would hold the steps up
    try:
        parent.send(Ready(loop.limits))
        serve(loop, parent.inbox, post)
    finally:
        gc.unfreeze()  # at exit, Triton's bindings report whatever is still frozen as a leak
    loop.close()


def main() -> None:
    """The arguments are the socket's descriptor, and the settings as JSON."""
    # A service manager signals every process at once, but requests are the parent's to finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    parent = _Parent(int(sys.argv[1]))
    try:
        _run(parent, EngineSettings(**json.loads(sys.argv[2])))
        return
    except (TokenjetError, OSError) as error:
        message = str(error)
    except Exception as error:
        traceback.print_exc()
        message = f"The engine stopped on {error!r}."
    parent.fail(message)
    sys.exit(1)


if __name__ == "__main__":
    main()
