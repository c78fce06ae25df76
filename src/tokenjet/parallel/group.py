"""The ranks that share a model, and their collectives: NCCL between GPUs, and gloo otherwise.

The group is private to one engine. It leaves PyTorch's default group to the application.
"""

import ctypes
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from tokenjet.graphs import eager
from tokenjet.parallel.nccl import CollectiveError, Communicator

_POLL_S = 0.2
# Whoever owns the group notices a hang, and can name the rank. This only backs that up.
_TIMEOUT = timedelta(hours=6)


class Group:
    """Call `join` first. All ranks must then call the same collectives, in the same order."""

    process_group: dist.ProcessGroup

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.collectives = 0  # entered so far: a rank that hangs falls behind the others
        self.failure: str | None = None
        self.device = torch.device("cpu")
        self.one_host, self.sharers = True, 1  # the ranks on this one's GPU
        self.fingerprint = ""  # the same for the same hosts, cards and PyTorch
        self._gloo: Any = None
        self._nccl: Any = None
        self._direct: Communicator | None = None
        self._waiting: Any = None

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold the collectives. If not, a piecewise one steps around."""
        return self._nccl is not None

    def join(self, store: dist.Store, device: torch.device, address: str | None = None) -> None:
        """Connects the ranks. `address` is this host's; with None, all stay on loopback."""
        self.device, self.one_host = device, address is None
        self._gloo = self._interruptibly(lambda: self._connect_gloo(store, address))
        self.process_group = group = dist.ProcessGroup(store, self.rank, self.size)
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, self._gloo)
        group._set_default_backend(group.BackendType.GLOO)

        on_gpu = device.type == "cuda"
        card = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else "cpu"
        places = self.gather(place := f"{socket.gethostname()} {card}")
        self.fingerprint = uuid.uuid5(uuid.NAMESPACE_OID, str([torch.__version__, places])).hex[:12]
        self.sharers = places.count(place) if on_gpu else 1
        if on_gpu and len(set(places)) == self.size:  # NCCL refuses two ranks on one GPU
            with _nccl_on_loopback(self.one_host):
                self._nccl = self._interruptibly(lambda: self._connect_nccl(store))
                group._register_backend(torch.device("cuda"), group.BackendType.NCCL, self._nccl)
                self._direct = Communicator.of(group, device)
        group._set_group_name(dist.distributed_c10d.GroupName(f"tokenjet-{uuid.uuid4().hex}"))

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        """Writes the sum of the ranks' contiguous `x` to `out`."""
        if self._nccl is None:
            self._all_reduce_on_host(x, out)
            return
        self._enter()
        if self._direct is not None:
            self._direct.all_reduce(x, out)
        else:
            self._nccl.allreduce([out.copy_(x)]).wait()

    def all_gather(self, x: Tensor) -> Tensor:
        """The ranks' contiguous `x`, stacked."""
        out = x.new_empty((self.size, *x.shape))
        if self._nccl is None:
            self._all_gather_on_host(x, out)
            return out
        self._enter()
        if self._direct is not None:
            self._direct.all_gather(x, out)
        else:
            self._nccl._allgather_base(out, x).wait()
        return out

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`, which is plain data. It travels as MessagePack."""
        data = msgspec.msgpack.encode(value)
        sizes = torch.empty((self.size, 1), dtype=torch.int64)
        self._all_gather_on_host(torch.tensor([len(data)]), sizes)
        longest = int(sizes.max())
        padded = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        self._all_gather_on_host(padded, rows := padded.new_empty((self.size, longest)))
        pairs = zip(rows.numpy(), sizes.view(-1).tolist(), strict=True)
        return [msgspec.msgpack.decode(row[:size].tobytes()) for row, size in pairs]

    def maximum(self, value: float) -> float:
        """The largest of the ranks' values: the `agree` that `ops.tuning` takes."""
        return float(max(self.gather(value)))

    def abort(self, reason: str) -> None:
        """Makes every collective fail, one that is waiting included. Any thread may call it."""
        first, self.failure = self.failure is None, self.failure or reason
        if first and self._nccl is not None:
            # NCCL stops its kernels at once, but returns only when their graphs are destroyed.
            threading.Thread(target=_abort_nccl, args=(self._nccl,), daemon=True).start()

    def close(self) -> None:
        gloo, nccl = self._gloo, self._nccl
        self._gloo = self._nccl = self._direct = None
        if nccl is not None and self.failure is None:
            nccl.shutdown()
        if self._waiting is not None and not self._waiting.is_completed():
            # Its destructor would wait for the rank that hung.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))
        self.failure = self.failure or "The group is closed."
        with suppress(AttributeError):
            del self.process_group

    def _connect_gloo(self, store: dist.Store, address: str | None) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        interface = address and os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": address or "127.0.0.1"}
        options._devices, options._timeout = [gloo.create_device(**where)], _TIMEOUT
        return gloo(dist.PrefixStore("gloo", store), self.rank, self.size, options)

    def _connect_nccl(self, store: dist.Store) -> Any:
        torch.cuda.set_device(self.device)
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _TIMEOUT
        options.config.blocking = 1  # or direct calls would return before they are enqueued
        backend = nccl(dist.PrefixStore("nccl", store), self.rank, self.size, options)
        backend.eager_connect_single_device(self.device)
        return backend

    def _interruptibly(self, connect: Callable[[], Any]) -> Any:
        """Connecting waits for all ranks, and nothing can wake it if one of them has died."""
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(connect())
            except Exception as error:
                result.set_exception(CollectiveError(f"The ranks could not connect: {error}"))

        threading.Thread(target=run, daemon=True).start()
        while True:
            with suppress(TimeoutError):
                return result.result(_POLL_S)
            self._check()

    @eager
    def _all_reduce_on_host(self, x: Tensor, out: Tensor) -> None:
        self._enter()
        total = x.to("cpu", torch.float32, copy=True)
        self._wait(self._gloo.allreduce([total]))
        out.copy_(total)

    @eager
    def _all_gather_on_host(self, x: Tensor, out: Tensor) -> None:
        self._enter()
        mine = x.cpu().view(-1).view(torch.uint8)
        rows = mine.new_empty((self.size, len(mine)))
        self._wait(self._gloo.allgather([list(rows)], [mine]))
        out.copy_(rows.view(x.dtype).view(out.shape))

    def _wait(self, work: Any) -> None:
        """Waits in slices, because gloo cannot be interrupted."""
        self._waiting = work
        while not work.is_completed():
            with suppress(RuntimeError):  # the slice is over, or the wait below raises it again
                work.wait(timedelta(seconds=_POLL_S))
            self._check()
        try:
            work.wait()
        except RuntimeError as error:
            raise CollectiveError(f"A collective failed: {error}") from None
        self._waiting = None

    def _enter(self) -> None:
        self._check()
        self.collectives += 1

    def _check(self) -> None:
        if self.failure is not None:
            raise CollectiveError(self.failure)


def _abort_nccl(backend: Any) -> None:
    time.sleep(0.5)  # lets a call that began before the failure leave the communicator
    backend.abort()


@contextmanager
def _nccl_on_loopback(wanted: bool) -> Iterator[None]:
    """NCCL chooses the interface that it listens on from the environment, when it first starts."""
    name = "NCCL_SOCKET_IFNAME"
    before = os.environ.get(name)
    if wanted:
        os.environ[name] = "=lo"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
