"""Connects rank 0 to its workers: by starting them, or by finding those that torchrun started."""

from __future__ import annotations

import hmac
import ipaddress
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from tokenjet.core.errors import EngineError
from tokenjet.core.host import spawn_module
from tokenjet.engine.ranks.layout import Torchrun

WORKER_MODULE = "tokenjet.engine.ranks.worker"

_LOOPBACK = "127.0.0.1"
_HELLO = struct.Struct("!16sIB")  # a token from the store, the rank, and which of its two sockets
_MEETING_S = 600
_SYMMETRIC_MEMORY_S = 120  # a rank that could not set it up leaves the others waiting this long


@dataclass(frozen=True, slots=True)
class Link:
    """To one other rank. Heartbeats have their own socket, so that no command can hold them up."""

    rank: int
    commands: socket.socket
    health: socket.socket
    process: subprocess.Popen[bytes] | None = None  # if this process started it


@dataclass(frozen=True, slots=True)
class StoreFile:
    """Where the ranks of one host meet. Unlike a TCP store, it needs no port.

    On Linux it has no name on any disk, so nothing is left even if all ranks are killed at once.
    """

    path: str
    # Never closed: PyTorch writes to `path` whenever it lets go of the store, and by then the
    # number could be that of another file.
    descriptors: tuple[int, ...] = ()

    @staticmethod
    def create() -> StoreFile:
        if sys.platform == "linux":
            with suppress(AttributeError, OSError):  # no memfd, or no /proc
                descriptor = os.memfd_create("tokenjet-store")
                with open(path := f"/proc/self/fd/{descriptor}", "r+b"):
                    return StoreFile(path, (descriptor,))
        descriptor, path = tempfile.mkstemp(prefix="tokenjet-")
        os.close(descriptor)
        return StoreFile(path)

    def open(self) -> Any:
        import torch.distributed as dist

        store = dist.FileStore(self.path, -1)
        store.set_timeout(timedelta(seconds=_SYMMETRIC_MEMORY_S))
        return store

    def remove(self) -> None:
        if not self.descriptors:
            with suppress(OSError):
                os.remove(self.path)


def spawn(rank: int, size: int, store: StoreFile) -> Link:
    """A fresh interpreter that imports from where this one does. Nothing listens for it."""
    (commands, their_commands), (health, their_health) = socket.socketpair(), socket.socketpair()
    with their_commands, their_health:
        descriptors = their_commands.fileno(), their_health.fileno()
        arguments = rank, size, *descriptors, store.path
        process = spawn_module(WORKER_MODULE, arguments, descriptors + store.descriptors)
    return Link(rank, commands, health, process)


def torchrun_store(place: Torchrun) -> Any:
    """The application's store, or else torchrun's, or else one that rank 0 hosts."""
    import torch.distributed as dist

    timeout, host = timedelta(seconds=_MEETING_S), _host(place)
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
    elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(place.host, place.port, timeout=timeout)
    elif place.rank == 0:
        listener = _listen(place, place.port).detach()
        store = dist.TCPStore(
            host, place.port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener
        )
    else:
        store = dist.TCPStore(host, place.port, timeout=timeout)
    return dist.PrefixStore(f"tokenjet-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def accept(place: Torchrun, store: Any) -> list[Link]:
    """Rank 0 listens until each worker has made its two connections, and no longer."""
    token, deadline = secrets.token_bytes(16), time.monotonic() + _MEETING_S
    if store.check(["door"]):
        raise EngineError("Under torchrun the workers end with the first engine. Start only one.")
    wanted = {(rank, channel) for rank in range(1, place.size) for channel in (0, 1)}
    found: dict[tuple[int, int], socket.socket] = {}
    with _listen(place, 0) as door:
        store.set("door", f"{door.getsockname()[1]} {token.hex()}")
        door.settimeout(1)
        while missing := wanted - found.keys():
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Rank {min(missing)[0]} did not connect within {_MEETING_S} s. Every process "
                    "must start the engine, and be able to reach MASTER_ADDR."
                )
            with suppress(TimeoutError):
                connection = door.accept()[0]
                if (who := _greet(connection, token)) in missing:
                    found[who] = _tuned(connection)
                else:
                    connection.close()
    return [Link(rank, found[rank, 0], found[rank, 1]) for rank in range(1, place.size)]


def dial(place: Torchrun, store: Any) -> Link:
    """A worker's link to rank 0."""
    try:
        port, token = store.get("door").decode().split()
        ends = [socket.create_connection((_host(place), int(port)), 60) for _ in range(2)]
        for channel, end in enumerate(ends):
            end.sendall(_HELLO.pack(bytes.fromhex(token), place.rank, channel))
    except (RuntimeError, OSError) as error:
        raise EngineError(
            f"Rank {place.rank} could not reach rank 0 at {_host(place)}: {error}. Every process "
            "must start the engine, and be able to reach MASTER_ADDR."
        ) from None
    return Link(0, _tuned(ends[0]), _tuned(ends[1]))


def own_address(links: list[Link]) -> str | None:
    """This host's address, as a link to another host shows it."""
    addresses = [link.commands.getsockname()[0].removeprefix("::ffff:") for link in links]
    return next((address for address in addresses if not _is_loopback(address)), None)


def _host(place: Torchrun) -> str:
    return _LOOPBACK if place.one_host or _is_loopback(place.host) else place.host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(place: Torchrun, port: int) -> socket.socket:
    if _host(place) == _LOOPBACK:
        return socket.create_server((_LOOPBACK, port))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _greet(connection: socket.socket, token: bytes) -> tuple[int, int]:
    """The caller's rank and channel. A stranger gets rank 0, which is never wanted."""
    connection.settimeout(10)
    with suppress(OSError, struct.error), connection.makefile("rb", buffering=0) as stream:
        hello = b""
        while len(hello) < _HELLO.size and (data := stream.read(_HELLO.size - len(hello))):
            hello += data
        shown, rank, channel = _HELLO.unpack(hello)
        if hmac.compare_digest(shown, token):
            return rank, channel
    return 0, 0


def _tuned(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
