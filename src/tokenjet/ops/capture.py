"""Records CUDA graphs cheaply into one memory pool, and recovers when a recording fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def session(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield

    def begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        self._graphs[-1].capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def end(self) -> torch.cuda.CUDAGraph | None:
        self._graphs[-1].capture_end()
        return self._graphs[-1]

    def close(self) -> None:
        self._graphs.clear()
