"""Times a run of launches: in a CUDA graph on a GPU, and by the clock elsewhere."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from tokenjet.ops.capture import Recorder

Launch = Callable[[], object]

MAX_LAUNCHES = 32


class Timer:
    """Times launches by the host's clock."""

    # The last-level cache that one process can expect of a server CPU.
    cache_bytes = 32 << 20

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._launches: Sequence[Launch] = ()
        self._filler = torch.zeros(2 * self.cache_bytes // 4, dtype=torch.float32, device=device)

    def estimate_us(self, launch: Launch) -> float:
        """Times one launch roughly, with its cost on the host."""
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        start = time.perf_counter()
        launch()
        synchronize()
        return (time.perf_counter() - start) * 1e6

    def load(self, launches: Sequence[Launch]) -> None:
        """Sets the launches that `median_us` times."""
        self._launches = launches

    def median_us(self, samples: int) -> float:
        """Returns the median time of all the loaded launches together, each from a cold cache."""
        times_us = []
        for _ in range(samples):
            self._evict()
            times_us.append(self.estimate_us(self._launch_all))
        self._launches = ()
        return statistics.median(times_us)

    def close(self) -> None:
        """Frees what the timer holds outside Python's reach."""

    def _launch_all(self) -> None:
        for launch in self._launches:
            launch()

    def _evict(self) -> None:
        # By reading: lines that were written would cost the next kernel their write-back.
        self._filler.sum()


class CudaTimer(Timer):
    """Times replays of a CUDA graph, which leaves out the host as serving does."""

    def __init__(self, device: torch.device) -> None:
        self.cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        super().__init__(device)
        self._recorder = Recorder(device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def estimate_us(self, launch: Launch) -> float:
        with torch.cuda.device(self._device):
            return super().estimate_us(launch)

    def load(self, launches: Sequence[Launch]) -> None:
        super().load(launches)
        with self._recorder.session():
            self._recorder.begin()
            self._launch_all()
            self._graph = self._recorder.end()

    def median_us(self, samples: int) -> float:
        self._launches = ()
        if self._graph is None:
            return 0.0
        with torch.cuda.device(self._device):
            self._graph.replay()  # The first replay uploads the graph.
            events = []
            for _ in range(samples):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                self._evict()  # Also keeps the GPU busy while the host launches the graph.
                start.record()
                self._graph.replay()
                end.record()
                events.append((start, end))
            torch.cuda.current_stream().synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3

    def close(self) -> None:
        self._graph = None
        self._recorder.close()


class Timers:
    """A session's timer for each device."""

    def __init__(self) -> None:
        self._timers: dict[torch.device, Timer] = {}

    def on(self, device: torch.device) -> Timer:
        if device not in self._timers:
            self._timers[device] = CudaTimer(device) if device.type == "cuda" else Timer(device)
        return self._timers[device]

    def close(self) -> None:
        while self._timers:
            self._timers.popitem()[1].close()
