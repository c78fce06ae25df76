"""Stream stored tensors to the device on threads, through small buffers."""

import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import Tensor

from tokenjet.checkpoint.files import StoredTensor, TensorFiles, read_together
from tokenjet.kernels.launch import cdiv
from tokenjet.quant.format import Part, WeightFormat
from tokenjet.quant.stored import Share, Stored, Write
from tokenjet.source import ModelSource

T = TypeVar("T")

_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank among `ranks`. With a single rank every share is None, which means all.

    Every rank's share has the same size. One that runs past a tensor's end is filled with zeros,
    which add nothing to a sum. So all ranks have the same shapes, kernels and tuned tactics.
    """

    rank: int = 0
    ranks: int = 1

    def heads(self, count: int) -> Share | None:
        """Where there are fewer heads than ranks, neighbouring ranks repeat one."""
        if self.ranks == 1:
            return None
        return Share(self.rank * count // self.ranks, max(count // self.ranks, 1))

    def split(self, total: int, unit: int) -> Share | None:
        """An equal share, rounded up to whole units."""
        size = cdiv(total, self.ranks * unit) * unit
        return None if self.ranks == 1 else Share(self.rank * size, size)

    def once(self, total: int) -> Share | None:
        """All for rank 0 and zeros for the rest: a bias that the all-reduce must count once."""
        return None if self.rank == 0 else Share(total, total)


class Loader(TensorFiles):
    """Hands out tensors at once and fills them behind the caller, who can compile meanwhile.

    They hold their values once the `with` block has ended.
    """

    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        device: torch.device,
        to_fp8: bool = False,
        shard: Shard | None = None,
        adapted: bool = False,  # all that a LoRA adapter may target must stay a `Linear`
        tensors: Iterable[Path | StoredTensor] | None = None,  # in place of the source's
    ) -> None:
        super().__init__(source.weight_files() if tensors is None else tensors)
        self.placed: dict[Hashable, object] = {}
        self._layer_numbers = itertools.count()
        self.shard, self.adapted = shard or Shard(), adapted
        self.spec, self.dtype, self.device, self.to_fp8 = source.spec, dtype, device, to_fp8
        self._pool = ThreadPoolExecutor(6 if device.type == "cuda" else 2)
        self._jobs: list[Future[None]] = []
        self._local = threading.local()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            while self._jobs and error is None:
                self._jobs.pop().result()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def tensor(self, name: str, *shape: int, share: Share | None = None) -> Tensor:
        """A plain tensor, or a share of its rows, in the model's dtype."""
        stored = self.find_plain(name, *shape).cut(0, share)
        self.copy(stored, out := self.place(name, self.empty(*stored.shape)))
        return out

    def place(self, name: str, room: T) -> T:
        """Where to load a tensor or a layer. An update gives the present one in place of `room`."""
        self.placed[self._key(name, room)] = room
        return room

    def _key(self, name: str, room: object) -> Hashable:
        """Layers go by their order, since experts have other names in memory than in files."""
        by_name = isinstance(room, Tensor) or name == self.spec.head_name
        return name if by_name else next(self._layer_numbers)

    def load(self, weight: WeightFormat, parts: Sequence[Part]) -> None:
        weight.load(self, parts)

    def copy(self, stored: Stored, out: Tensor) -> None:
        self.stream(stored, lambda rows, values: out[rows].copy_(values))

    def copy_all(self, tensors: Sequence[Stored], out: Tensor) -> None:
        """`copy`, for tensors that go one under another. Small ones travel together.

        Experts have thousands, and with a job for each the threads would mostly wait for the GIL.
        """
        groups = [*_groups(tensors)]
        sizes = [sum(stored.shape[0] for stored in group) for group in groups]
        for group, rows in zip(groups, out.split(sizes), strict=True):
            if len(group) == 1:
                self.copy(group[0], rows)
            else:
                self.later(partial(self._copy_together, group, rows))

    def stream(self, stored: Stored, write: Write) -> None:
        """Call `write(rows, values)` for each run of rows, with the values on the host."""
        step = max(_CHUNK_BYTES // (math.prod(stored.shape[1:]) * stored.dtype.itemsize), 1)
        for first in range(0, stored.shape[0], step):
            rows = range(first, min(first + step, stored.shape[0]))
            self.later(partial(self._read, stored, rows, write))

    def later(self, job: Callable[[], object]) -> None:
        """Run `job`, which reads for itself, on one of the threads."""
        self._jobs.append(self._pool.submit(self._run, job))

    @torch.inference_mode()
    def _run(self, job: Callable[[], object]) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        job()

    def _read(self, stored: Stored, rows: range, write: Write) -> None:
        write(slice(rows.start, rows.stop), stored.read(rows, self._buffer()))

    def _copy_together(self, tensors: Sequence[StoredTensor], out: Tensor) -> None:
        out.copy_(read_together(tensors, self._buffer()))

    def _buffer(self) -> Tensor:
        """This thread's own."""
        if not hasattr(self._local, "buffer"):
            on_gpu = self.device.type == "cuda"
            self._local.buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=on_gpu)
        buffer: Tensor = self._local.buffer
        return buffer


def _groups(tensors: Sequence[Stored]) -> Iterator[list[Any]]:
    """Neighbours that lie whole in one file, are alike and fit in a buffer. Others come alone."""

    def kind(stored: Stored) -> tuple[object, int]:
        """What neighbours must share, and how many of them fit."""
        if type(stored) is not StoredTensor:
            return None, 1
        return (stored.path, stored.dtype, stored.shape), max(_CHUNK_BYTES // stored.size_bytes, 1)

    for (_, count), alike in itertools.groupby(tensors, kind):
        while group := [*itertools.islice(alike, count)]:
            yield group
