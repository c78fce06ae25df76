"""A thread on each rank that trades heartbeats, and names the rank that has died or hung."""

import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from tokenjet.engine.ranks.layout import TIMEOUT, rank_timeout_s
from tokenjet.engine.ranks.links import Link
from tokenjet.engine.ranks.messages import Beat, Failure, Sign
from tokenjet.engine.wire import FrameReader, frame

_TICK_S = 0.25
# While starting, an import can hold a process's lock for long, and a slow disk its loading.
_STARTING_SILENCE, _STARTING_STALL = 10, 60


class Watch:
    """Calls `on_failure` on its own thread, once. Rank 0 watches all workers, and they watch it.

    It counts its own ticks and not the time, so a job that is suspended whole can be resumed.
    """

    def __init__(
        self, links: list[Link], progress: Callable[[], int], on_failure: Callable[[Failure], None]
    ) -> None:
        self.starting = True
        self.busy = False  # rank 0 is in a step, so some rank should be getting on
        self.closing = False  # workers are expected to hang up
        self._links, self._own_progress, self._on_failure = links, progress, on_failure
        self._timeout_s = rank_timeout_s()
        self._readers = {link.rank: FrameReader[Sign](Sign) for link in links}
        self._progress = dict.fromkeys((0, *self._readers), 0)
        self._silent_ticks = dict.fromkeys(self._readers, 0)
        self._still_ticks = 0
        self._stopped = False
        self._selector = selectors.DefaultSelector()
        for link in links:
            link.health.setblocking(False)
            self._selector.register(link.health, selectors.EVENT_READ, link)
        self._thread = threading.Thread(target=self._run, name="tokenjet-watch", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def tell(self, sign: Sign) -> None:
        for link in self._links:
            with suppress(OSError):  # a rank that has stopped reading is noticed by its silence
                link.health.send(frame(sign))

    def stop(self) -> None:
        self._stopped = True
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        failure, next_tick = None, 0.0
        with self._selector:
            while failure is None and not self._stopped:
                for key, _ in self._selector.select(max(next_tick - time.monotonic(), 0)):
                    failure = failure or self._read(key.data)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + _TICK_S
                    failure = failure or self._tick()
        if failure is not None and not self._stopped:
            self._on_failure(failure)

    def _read(self, link: Link) -> Failure | None:
        try:
            data = link.health.recv(1 << 16)
            signs = self._readers[link.rank].feed(data)
        except BlockingIOError:
            return None
        except (OSError, msgspec.DecodeError):
            data, signs = b"", []
        if not data:
            self._selector.unregister(link.health)
            del self._silent_ticks[link.rank]
            return None if self.closing else Failure(_describe_end(link))
        self._silent_ticks[link.rank] = 0
        for sign in signs:
            if isinstance(sign, Failure):
                return sign
            self._note(link.rank, sign.progress)
        return None

    def _note(self, rank: int, progress: int) -> None:
        if self._progress[rank] != progress:
            self._progress[rank], self._still_ticks = progress, 0

    def _tick(self) -> Failure | None:
        self.tell(Beat(own := self._own_progress()))
        remedy = f"If that can be normal on this machine, raise {TIMEOUT}."
        limit_s = self._timeout_s * (_STARTING_SILENCE if self.starting else 1)
        for rank in self._silent_ticks:
            self._silent_ticks[rank] += 1
            if self._silent_ticks[rank] * _TICK_S > limit_s:
                return Failure(f"Rank {rank} hung: it sent nothing for {limit_s:g} s. {remedy}")

        self._still_ticks = self._still_ticks + 1 if self.busy else 0
        if self.busy:
            self._note(0, own)
        # A little longer than silence may last, because a stopped process is the surer sign.
        limit_s = self._timeout_s * (_STARTING_STALL if self.starting else 1)
        if self._still_ticks * _TICK_S <= limit_s + 1:
            return None
        least = min(self._progress.values())
        last = [str(rank) for rank, progress in self._progress.items() if progress == least]
        who = f"Rank {last[0]}" if len(last) == 1 else f"One of the ranks {', '.join(last)}"
        return Failure(f"{who} hung: it got no further for {limit_s:g} s. {remedy}")


def _describe_end(link: Link) -> str:
    status = None
    if link.process is not None:
        with suppress(subprocess.TimeoutExpired):
            status = link.process.wait(2)
    if status is None:
        return f"Rank {link.rank} died, or its connection was lost."
    if status >= 0:
        return f"Rank {link.rank} died with exit status {status}."
    hint = " The machine may have run out of memory." * (status == -signal.SIGKILL)
    return f"Rank {link.rank} died of signal {-status} ({signal.strsignal(-status)}).{hint}"
