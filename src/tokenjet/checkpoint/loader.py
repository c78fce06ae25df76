"""Stream stored tensors to the device on threads, through small buffers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType

import torch
from torch import Tensor

from tokenjet.checkpoint.files import Stored, TensorFiles
from tokenjet.checkpoint.shares import Shard, Share, cut
from tokenjet.core.errors import CheckpointError
from tokenjet.source import ModelSource

_CHUNK_BYTES = 16 << 20

Write = Callable[[slice, Tensor], object]


class Loader:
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
    ) -> None:
        self.shard = shard or Shard()
        self.files = TensorFiles(source.weight_files())
        self.shape, self.dtype, self.device, self.to_fp8 = source.shape, dtype, device, to_fp8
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

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def find_plain(self, name: str, *shape: int) -> Stored:
        """A tensor that must not be quantized."""
        stored = self.files.find(name, shape)
        if stored.dtype.itemsize == 1:
            raise CheckpointError(
                f"Tensor {name} is stored as {stored.type_name}, in a quantization that is not "
                "supported for it. Use a checkpoint that keeps it in 16 or 32 bits."
            )
        return stored

    def tensor(self, name: str, *shape: int, share: Share | None = None) -> Tensor:
        """A plain tensor, or a share of its rows, in the model's dtype."""
        stored = cut(self.find_plain(name, *shape), 0, share)
        self.copy(stored, out := self.empty(*stored.shape))
        return out

    def copy(self, stored: Stored, out: Tensor) -> None:
        self.stream(stored, lambda rows, values: out[rows].copy_(values))

    def stream(self, stored: Stored, write: Write) -> None:
        """Call `write(rows, values)` for each run of rows, with the values on the host."""
        step = max(_CHUNK_BYTES // stored.row_bytes, 1)
        for first in range(0, stored.shape[0], step):
            rows = range(first, min(first + step, stored.shape[0]))
            self._jobs.append(self._pool.submit(self._read, stored, rows, write))

    @torch.inference_mode()
    def _read(self, stored: Stored, rows: range, write: Write) -> None:
        if not hasattr(self._local, "buffer"):
            if on_gpu := self.device.type == "cuda":
                torch.cuda.set_device(self.device)
            self._local.buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, pin_memory=on_gpu)
        write(slice(rows.start, rows.stop), stored.read(rows, self._local.buffer))
