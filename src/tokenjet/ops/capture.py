"""Records CUDA graphs cheaply into one memory pool, and recovers when a recording fails.

`torch.cuda.graph` synchronizes and empties the allocator's cache for each graph, and leaves
the allocator and the random generator broken after an error.
"""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

# torch 2.11's pinned-memory allocator keeps a raw pointer to a graph whose capture failed.
_NEVER_FREED: list[torch.cuda.CUDAGraph] = []
# The memory pool that each stream last captured into.
_LAST_POOL: dict[torch.cuda.Stream, tuple[int, int]] = {}


class Recorder:
    """A capture stream and a memory pool. It owns every graph that it records, until `close`."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self.device = self._stream.device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._open: torch.cuda.CUDAGraph | None = None

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def session(self) -> Iterator[None]:
        """Surrounds pairs of `begin` and `end`. Between them, the caller's stream is current."""
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("A CUDA graph is being captured already. Finish that one first.")
        # A collection could destroy some other graph, which CUDA forbids during a capture.
        collecting = gc.isenabled()
        gc.disable()
        with torch.cuda.device(self.device):
            self._caller = torch.cuda.current_stream()
            try:
                self._stream.wait_stream(self._caller)
                if _LAST_POOL.get(self._stream) != self._pool:
                    self._clean_stream()
                yield
            finally:
                try:
                    if self._open is not None:
                        # The error that is on its way out says more than this one would.
                        with suppress(RuntimeError):
                            self.end()
                    self._caller.wait_stream(self._stream)
                finally:
                    if collecting:
                        gc.enable()

    def begin(self) -> None:
        """Starts a graph: from here, this thread's launches are recorded and not run."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.set_stream(self._stream)
        try:
            _begin(graph, self._pool)
        except BaseException:
            torch.cuda.set_stream(self._caller)
            raise
        self._open = graph

    def end(self) -> torch.cuda.CUDAGraph | None:
        """Finishes the graph, and returns it unless nothing was launched."""
        graph, self._open = self._open, None
        if graph is None:
            raise RuntimeError("No capture is under way. Call begin() first.")
        try:
            torch.cuda.set_stream(self._stream)
            launched = _end(graph)
        except RuntimeError:
            self._recover(graph)
            raise
        finally:
            torch.cuda.set_stream(self._caller)
        self._graphs.append(graph)  # Even an empty one: the pool dies with its last graph.
        return graph if launched else None

    def trim(self) -> None:
        """Hands cached memory back to CUDA. The pool cannot take it from the cache."""
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    def close(self) -> None:
        """Destroys the graphs and frees the pool."""
        graphs, self._graphs = self._graphs, []
        self._pool = torch.cuda.graph_pool_handle()
        if graphs:
            torch.cuda.synchronize(self.device)
            for graph in graphs:
                graph.reset()
            self.trim()

    def _recover(self, failed: torch.cuda.CUDAGraph) -> None:
        try:
            torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
        except RuntimeError:
            self._graphs.append(failed)  # This version of torch cleaned up by itself.
        else:
            torch._C._cuda_releasePool(self.device.index, self._pool)
            _NEVER_FREED.append(failed)
        # The pinned-memory allocator may refuse the old pool for good. Its graphs stay valid.
        self._pool = torch.cuda.graph_pool_handle()
        self._clean_stream()

    def _clean_stream(self) -> None:
        """Captures an empty graph and destroys it, for two side effects.

        A capture that ends takes the random generator out of capture mode. And a graph that is
        destroyed drops its stream's cuBLAS workspace, which may lie in a pool that dies first.
        """
        with torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            _begin(graph, torch.cuda.graph_pool_handle())
            _end(graph)
            graph.reset()
        _LAST_POOL[self._stream] = self._pool


def _begin(graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> None:
    # The process's first graph allocates the generator's state, and each later one writes it.
    # Made in inference mode, that state would be unwritable outside it.
    try:
        with torch.inference_mode(False):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    except RuntimeError as error:
        if "inference tensor" not in str(error):
            raise
        with torch.inference_mode():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")


def _end(graph: torch.cuda.CUDAGraph) -> bool:
    """Returns whether the graph holds any work, which torch tells only through a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph.capture_end()
    others = [warning for warning in caught if "Graph is empty" not in str(warning.message)]
    for warning in others:
        warnings.warn(warning.message, stacklevel=2)
    return len(others) == len(caught)
